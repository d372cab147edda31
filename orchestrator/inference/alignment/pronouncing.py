"""From words as the user writes them to the units of a model."""

import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice, product
from pathlib import Path

import regex

from orchestrator.corpus.text import TextForm, is_marker, recase, split_unspaced
from orchestrator.decode.kept_words import KeptWords
from orchestrator.errors import InputError, KorchError
from orchestrator.inference.alignment.frames import Outputs
from orchestrator.inference.alignment.viterbi import Ways
from orchestrator.units import WORD_END, Spelling
from orchestrator.units.bpe import Bpe
from orchestrator.units.guesses import Guesser
from orchestrator.units.lexicon import Lexicon, read_lexicon

_MOST_WAYS = 12
_SPOKEN = regex.compile(r"[\p{L}\p{N}\p{Sc}&%#@§\u2030+=\u00b0\u00d7]")
_DIGIT = regex.compile(r"\p{N}")
_JOINT = regex.compile(r"\p{Pd}")
_NOT_OF_A_WORD = regex.compile(r"[^\p{L}\p{M}\p{N}]")
_ACCENT = regex.compile(r"\p{Mn}")

_Spellings = list[tuple[str, ...]]


class Pronouncer:
    def __init__(self, graph: Path, outputs: Outputs, unspaced: bool, lexicon: Path | None = None) -> None:
        """`lexicon` takes the place of the model's own, for the words that it has."""
        self._outputs, self._unspaced, units = outputs, unspaced, outputs.names[1:]
        self._numbers = {name: unit for unit, name in enumerate(units, 1)}
        if WORD_END in units:
            if lexicon:
                raise KorchError(f"the model spells its words, and has no use for {lexicon}. Leave it out.")
            self._turkic = not {"\u0130", "\u0131"}.isdisjoint(units)
            # Subwords are cut by the list of units alone, and characters are subwords with no longer pieces.
            self._spelling: Spelling | None = Spelling(alphabet=units, learnt=units, unspaced=unspaced)
            return
        kept, self._spelling = KeptWords(graph), None
        if not kept.lexicon:
            raise KorchError(f"{graph} has lost its lexicon. Run the experiment again, or export it again.")
        self._lexicon = Lexicon(kept.entries() or read_lexicon(kept.lexicon).pronunciations)
        self._given = self._checked(lexicon) if lexicon else Lexicon({})
        self._turkic = TextForm.of([[word] for word in self._lexicon.pronunciations], "keep", "keep").turkic
        self._guesser = Guesser(self._lexicon, any_case=True, stays_trained=True)

    def words(self, tokens: Iterable[str]) -> list[str]:
        """Punctuation that stands alone is no word."""
        pieces = split_unspaced(" ".join(tokens)) if self._unspaced else tokens
        return [each for each in pieces if each.isalnum() or _SPOKEN.search(each)]

    def ways(self, words: Collection[str]) -> dict[str, Ways]:
        """A word that can be neither looked up, spelt nor guessed is any speech."""
        readings = {word: list(self._readings(word)) for word in words}
        known = self._look_up({part for each in readings.values() for parts in each for part in parts})
        lacking = [
            each for each in readings.values() if not any(known.keys() >= set(parts) for parts in each)
        ]
        known |= self._guess(
            {part for each in lacking for parts in each[1:] for part in parts} - known.keys()
        )
        ways: dict[str, Ways] = {}
        for word, each in readings.items():
            parts = next((parts for parts in each if known.keys() >= set(parts)), None)
            spellings = islice(product(*map(known.__getitem__, parts)), _MOST_WAYS) if parts else ()
            numbered = [tuple(map(self._numbers.__getitem__, chain(*way))) for way in spellings]
            ways[word] = numbered or [(self._outputs.any_speech,)]
        return ways

    def _readings(self, word: str) -> Iterator[Sequence[str]]:
        """The words that the model may know it as, from the most literal."""
        yield TextForm().words(word)
        bare = TextForm(punctuation="remove").words(word)
        if not bare or any(map(is_marker, bare)):
            yield from filter(None, [bare])
            return
        yield bare
        letters = [_NOT_OF_A_WORD.sub("", part) for each in bare for part in _JOINT.split(each)]
        if letters := list(filter(None, letters)):
            yield letters
            yield [_ACCENT.sub("", unicodedata.normalize("NFKD", part)) for part in letters]

    def _look_up(self, words: Collection[str]) -> dict[str, _Spellings]:
        """In any case."""
        if not self._spelling:
            own, given = (
                each.matching("keep", words, self._turkic).pronunciations
                for each in (self._lexicon, self._given)
            )
            return {word: ways for word in words if (ways := given.get(word) or own.get(word))}
        forms = {
            word: dict.fromkeys(recase(word, case, self._turkic) for case in ("keep", "lower", "upper"))
            for word in words
            # A marker that is no unit names a sound, which its letters do not spell.
            if not is_marker(word) or word in self._numbers
        }
        spelt = Bpe().lexicon(self._spelling, set(chain(*forms.values()))).pronunciations
        found = {word: [spelt[form][0] for form in own if form in spelt] for word, own in forms.items()}
        return {word: ways for word, ways in found.items() if ways}

    def _guess(self, words: Collection[str]) -> dict[str, _Spellings]:
        if self._spelling:
            return {}
        spoken = [word for word in sorted(words) if not _DIGIT.search(word) and self._guesser.can_guess(word)]
        return {word: [phones] for word, phones in self._guesser.guess(spoken).items()}

    def _checked(self, path: Path) -> Lexicon:
        lexicon = read_lexicon(path)
        if not self._numbers.keys() >= set(lexicon.units):
            lexicon = lexicon.unstressed()
        for word, ways in lexicon.pronunciations.items():
            if strange := set(chain(*ways)) - self._numbers.keys():
                problem = f"{word} has the phone {min(strange)}, which the model lacks"
                raise InputError(path, None, f"{problem}. Use these: {' '.join(self._numbers)}")
        return lexicon
