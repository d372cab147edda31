"""`units=endings`: characters, and as subwords the commonest last two letters of a word."""

from collections import Counter
from dataclasses import replace

from orchestrator.options import Section, option
from orchestrator.units import WORD_END, Units
from orchestrator.units.alphabet import alphabet_of, spell


class EndingOptions(Section):
    num_endings: int = option(5, "input", "How many endings become units.", ge=1)


class Endings(Units):
    sections = (EndingOptions,)

    def spelling(self, options, text, base):
        counts = Counter(word[-2:] for word in sorted(text.words) if len(word) > 2)
        endings = [ending for ending, _ in counts.most_common(EndingOptions.of(options).num_endings)]
        return replace(base, alphabet=alphabet_of(text.words), learnt=endings)

    def lexicon(self, spelling, words):
        plain = spell(words, [*spelling.alphabet, *(ending + WORD_END for ending in spelling.learnt)])
        ended = [word for word in plain.pronunciations if word[-2:] in spelling.learnt]
        shorter = {word: [(*word[:-2], word[-2:] + WORD_END)] for word in ended}
        return replace(plain, pronunciations=plain.pronunciations | shorter)
