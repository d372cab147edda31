"""Which words get a pronunciation that the lexicon does not give, and the file that holds those."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse, islice
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.base.files import read_record_or_empty, write_record, write_text
from orchestrator.corpus.text import is_marker
from orchestrator.units import Spelling
from orchestrator.units.lexicon import Lexicon
from orchestrator.units.lm_words import with_text

if TYPE_CHECKING:
    from orchestrator.units.g2p import G2p

FORMAT_VERSION = 1

SPOKEN_NOISE = "<spn>"
FEWEST_ENTRIES = 200
MOST_LM_WORDS = 50_000

Phones = tuple[str, ...]

_UNKNOWN_WORDS = ("<unk>", "[unk]", "<oov>", "<spoken_noise>")
_MOST_ENTRIES = 250_000
_MOST_LETTERS = 50
# The rest are abbreviations, such as `mr`, which teach nothing about letters.
_SHARE_ALIGNED = 0.98


class Guesser:
    """Tells quickly which words it can pronounce, and trains only when it is asked to."""

    def __init__(self, lexicon: Lexicon, any_case: bool, *, stays_trained: bool = False) -> None:
        self._lexicon, self._any_case, self._stays_trained = lexicon, any_case, stays_trained
        self._model: G2p | None = None

    def can_guess(self, word: str) -> bool:
        return _is_spoken(word) and self._letters.issuperset(self._folded(word))

    def guess(self, words: Sequence[str]) -> dict[str, Phones]:
        if not words:
            return {}
        # Imported late, since it needs numpy.
        from orchestrator.units.g2p import G2p

        entries, span = self._examples
        model = self._model or G2p(entries, span)
        self._model = model if self._stays_trained else None
        found = model.pronounce([self._folded(word) for word in words])
        # A word has to take up a frame, even if none of its letters was ever heard.
        return {word: phones or entries[0][1][:1] for word, phones in zip(words, found, strict=True)}

    def longest(self, words: Sequence[str]) -> dict[str, Phones]:
        """Stand-ins that need as many frames as any guess can."""
        entries, span = self._examples
        return {word: entries[0][1][:1] * span * len(self._folded(word)) for word in words}

    def _folded(self, word: str) -> str:
        return word.lower() if self._any_case else word

    @cached_property
    def _letters(self) -> set[str]:
        return set("".join(word for word, _ in self._examples[0]))

    @cached_property
    def _examples(self) -> tuple[list[tuple[str, Phones]], int]:
        """The entries to learn from, and the most phones that a letter stands for."""
        listed = self._lexicon.pronunciations
        entries = [
            (self._folded(word), way) for word in sorted(filter(_is_spoken, listed)) for way in listed[word]
        ]
        if len(entries) < FEWEST_ENTRIES:
            return [], 0
        entries = entries[:: math.ceil(len(entries) / _MOST_ENTRIES)]
        needs = sorted(len(way) / len(word) for word, way in entries)
        span = max(2, math.ceil(needs[int(_SHARE_ALIGNED * len(needs))]))
        return [(word, way) for word, way in entries if len(way) <= span * len(word)], span


def _is_spoken(word: str) -> bool:
    is_sign = word.startswith(("!", "+", "#")) or word.lower() == "-pau-"
    return len(word) <= _MOST_LETTERS and not (is_sign or is_marker(word)) and any(map(str.isalpha, word))


@dataclass(frozen=True)
class Gaps:
    """What a lexicon lacks and a run fills in. Finding that takes no training."""

    guessed: Sequence[str] = ()
    noises: Sequence[str] = ()
    """Words of the transcripts that cannot be guessed. They are pronounced as `noise`."""
    noise: Phones = (SPOKEN_NOISE,)

    def __bool__(self) -> bool:
        return bool(self.guessed or self.noises)

    def entries(self, guesses: Mapping[str, Phones]) -> dict[str, Phones]:
        return {word: guesses[word] for word in self.guessed} | dict.fromkeys(self.noises, self.noise)

    def roughly_filled(self, lexicon: Lexicon, words: Collection[str]) -> Lexicon:
        """It has the final units and, of `words`, the final words. One phone stands in for each guess."""
        if not self:
            return lexicon
        return lexicon.adding(self.entries(dict.fromkeys(self.guessed, (lexicon.units[0],))), words)


@dataclass(frozen=True)
class Words:
    """How the words of the training set, the dev set and the language model meet the lexicon."""

    lexicon: Lexicon
    """Without the guesses."""
    of_model: dict[str, list[str]]
    """As `Spelling.words_of` gives them, with those of `lm_text`."""
    guesser: Guesser
    gaps: Gaps
    of_text: Mapping[str, int]
    """How often `lm_text` has each of its words."""


def match_words(
    spelling: Spelling,
    train: set[str],
    dev: set[str],
    lm: Path | None,
    of_text: Mapping[str, int] | None = None,
) -> Words:
    of_model = with_text(spelling.words_of(lm, train), of_text or {})
    lexicon = spelling.lexicon(train | dev | of_model.keys())
    guesser = Guesser(lexicon, any_case=spelling.case is not None)
    gaps = _find_gaps(lexicon, guesser, train, dev, of_model) if spelling.guesses else Gaps()
    return Words(lexicon, of_model, guesser, gaps, of_text or {})


def _find_gaps(lexicon: Lexicon, guesser: Guesser, train: set[str], dev: set[str], lm: Iterable[str]) -> Gaps:
    """`lm` has the likeliest words first."""
    has = lexicon.pronunciations.__contains__
    spoken = sorted(filterfalse(has, train | dev))
    written = islice(filter(guesser.can_guess, filterfalse(has, lm)), MOST_LM_WORDS)
    guessed = sorted({*filter(guesser.can_guess, spoken), *written})
    noises = list(filterfalse(guesser.can_guess, spoken))
    if not noises:
        return Gaps(guessed)
    markers = {word.lower(): ways[0] for word, ways in lexicon.pronunciations.items() if is_marker(word)}
    if own := next(filter(None, map(markers.get, _UNKNOWN_WORDS)), None):
        return Gaps(guessed, noises, own)
    # The dev set adds no unit to the network, which could not learn it.
    return Gaps(guessed, () if train.isdisjoint(noises) else noises)


def write_guesses(path: Path, entries: Mapping[str, Phones]) -> None:
    write_text(path, "".join(f"{word} {' '.join(entries[word])}\n" for word in sorted(entries)))


def recall_guesses(record: Path, conditions: str) -> dict[str, Phones]:
    """Those that were trained on. Another word in the lexicon could change them, and so outdate the model."""
    fields = read_record_or_empty(record, FORMAT_VERSION)
    guesses = fields["guesses"] if fields.get("conditions") == conditions else {}
    return {word: tuple(phones) for word, phones in guesses.items()}


def remember_guesses(record: Path, conditions: str, guesses: Mapping[str, Phones]) -> None:
    write_record(record, FORMAT_VERSION, {"conditions": conditions, "guesses": guesses})
