"""The lexicon and the language model that a graph was built from. They stay beside it, for fine-tuning."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.base.files import atomic_writer, read_record, write_text
from orchestrator.corpus.arpa import ArpaReader, Ngram
from orchestrator.decode.symbols import (
    ESTIMATED_LM_FILE,
    GRAPH_FILE,
    SPELLINGS_FILE,
    TOKENS_FILE,
    WORDS_FILE,
    read_symbols,
)
from orchestrator.units.lexicon import Lexicon

if TYPE_CHECKING:
    from orchestrator.experiment.migrate.graph import OldGraph

_LEXICON_FILE, _GIVEN_LM_FILE = "used_lexicon.txt", "used.lm"


@dataclass(frozen=True)
class KeptWords:
    graph: Path
    """The directory."""

    def write(self, lexicon: Lexicon, given_lm: Path | None) -> Iterator[Path]:
        if not lexicon.alphabet:
            lines = (
                f"{word} {' '.join(way)}\n" for word, ways in lexicon.pronunciations.items() for way in ways
            )
            write_text(self.graph / _LEXICON_FILE, "".join(lines))
            yield self.graph / _LEXICON_FILE
        if given_lm:
            with given_lm.open("rb") as source, atomic_writer(self.graph / _GIVEN_LM_FILE) as stream:
                shutil.copyfileobj(source, stream)
            yield self.graph / _GIVEN_LM_FILE

    @property
    def lexicon(self) -> Path | None:
        """The file that tells the pronunciations."""
        return self._first_of(_LEXICON_FILE, GRAPH_FILE, SPELLINGS_FILE)

    @property
    def lm(self) -> Path | None:
        """The file that tells the n-grams. A greedy search has none."""
        return (
            self._first_of(_GIVEN_LM_FILE, ESTIMATED_LM_FILE, GRAPH_FILE)
            if self._first_of(GRAPH_FILE)
            else None
        )

    def entries(self) -> dict[str, list[tuple[str, ...]]]:
        """The pronunciations, unless `lexicon` can be read as one."""
        if self.lexicon == self.graph / GRAPH_FILE:
            return self.old().pronunciations()
        found: dict[str, list[tuple[str, ...]]] = {}
        if self.lexicon == self.graph / SPELLINGS_FILE:
            for phones, word in read_record(self.graph / SPELLINGS_FILE, 1)["words"].items():
                found.setdefault(word, []).append(tuple(phones.split()))
        return found

    def words(self) -> list[str]:
        """Those of the language model that could be recognised."""
        return read_symbols(self.graph / WORDS_FILE)[1:]

    def ngrams(self) -> Iterator[Ngram]:
        assert self.lm
        if self.lm.name == GRAPH_FILE:
            return self.old().ngrams()
        return ArpaReader(self.lm).ngrams()

    def _first_of(self, *names: str) -> Path | None:
        return next(filter(Path.is_file, map(self.graph.joinpath, names)), None)

    def old(self) -> "OldGraph":
        from orchestrator.experiment.migrate.graph import OldGraph

        tokens, words = (read_symbols(self.graph / name) for name in (TOKENS_FILE, WORDS_FILE))
        return OldGraph(self.graph / GRAPH_FILE, tokens, words)
