"""The units that words are spelt in, and pronunciations for the words that a lexicon lacks."""

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from orchestrator.corpus.arpa import ranked_words
from orchestrator.corpus.text import Case, recased
from orchestrator.corpus.utterance import Corpus, Utterance
from orchestrator.options import Options, Part
from orchestrator.registry import UNITS

if TYPE_CHECKING:
    from orchestrator.units.lexicon import Lexicon

WORD_END = "<space>"
"""The unit that follows every word that is spelt from an alphabet. A longer unit may also end with it."""
SILENCE_NAME = "<sil>"


class TrainingText(NamedTuple):
    corpus: Corpus
    utterances: list[Utterance]
    words: set[str]
    held_out: set[str]
    """The words of a dev set that was taken from it."""
    inherited: Sequence[str] = ()
    """The units of the model that is fine-tuned."""


@dataclass(frozen=True)
class Spelling:
    """How words become units: by the lexicon in `path`, or else by an `alphabet` that spells any word.

    The driver settles it, and the jobs read it as JSON.
    """

    units: str = UNITS.default
    path: str | None = None
    alphabet: Sequence[str] = ()
    learnt: Any = None
    """What else its kind of units has taken from the text."""
    preferred: Sequence[str] = ()
    unstressed: bool = False
    case: Case | None = None
    """That of the transcripts, to which other words are matched. None: words must match exactly."""
    guesses: bool = False
    """Whether the words that the lexicon lacks are given pronunciations."""
    guessed: str | None = None
    """The file that has those, once it is written."""
    turkic: bool = False
    unspaced: bool = False
    """As in the transcripts' `TextForm`."""
    entries: Mapping[str, Sequence[Sequence[str]]] | None = None
    """The pronunciations, where `path` is a graph that they were read from."""

    def lexicon(self, words: Collection[str]) -> "Lexicon":
        """One that has as many of `words` as can be had."""
        return UNITS[self.units].lexicon(self, words)

    def words_of(
        self, lm: Path | None, trained: Container[str], *, whole: bool = False
    ) -> dict[str, list[str]]:
        """A model's words as the transcripts would write them, the likeliest first.

        Each has the model's own forms of it, of which the search uses the first.
        """
        return self.recased(ranked_words(lm, whole=whole) if lm else (), trained)

    def recased(self, words: Iterable[str], trained: Container[str]) -> dict[str, list[str]]:
        return recased(words, self.case or "keep", self.turkic, trained)


class Units(Part):
    def is_implied(self, options: Options, corpus: Corpus) -> bool:
        """Where `units` is unset, the last in the registry that says so is taken."""
        return any(getattr(options, name) != field.default for name, field in self.fields().items())

    def has_made(self, units: Sequence[str]) -> bool:
        """Whether a model's units are of this kind. Fine-tuning then keeps to it, if nothing is implied."""
        return False

    def listed_words(self, options: Options, corpus: Corpus) -> Container[str]:
        """Those that it knows before it has seen any text."""
        return ()

    def spelling(self, options: Options, text: TrainingText, base: Spelling) -> Spelling | None:
        """Completes `base`, the same way each time. None if there is no text, which is told elsewhere."""
        raise NotImplementedError

    def lexicon(self, spelling: Spelling, words: Collection[str]) -> "Lexicon":
        raise NotImplementedError


def implied_units(options: Options, corpus: Corpus) -> list[str]:
    return [name for name, units in UNITS.items() if units.is_implied(options, corpus)]


def choose_units(options: Options, corpus: Corpus, inherited: Sequence[str] = ()) -> str:
    kept = (name for name, units in UNITS.items() if units.has_made(inherited))
    return options.units or [UNITS.default, *kept, *implied_units(options, corpus)][-1]
