"""The text of a graph's output labels, which `symbols.py` describes."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from orchestrator.base.tensors import Array
from orchestrator.decode.symbols import PIECES_FILE, WORDS_FILE, read_symbols
from orchestrator.units import WORD_END


class OutputLabels:
    def __init__(self, graph_directory: Path, added: Sequence[str]) -> None:
        """`added` are the words that the user's list has brought into the graph."""
        self.words = read_symbols(graph_directory / WORDS_FILE)
        pieces = graph_directory / PIECES_FILE
        units = [unit.removesuffix(WORD_END) for unit in read_symbols(pieces)[1:]] if pieces.exists() else []
        self.texts = [*self.words, *added, *units, *units, ""]
        self.first_piece = len(self.words) + len(added)
        self.last_word = self.first_piece + len(units) - 1
        """The labels up to this one begin a word."""

    @cached_property
    def additions(self) -> list[str]:
        """What each label adds to a sentence."""
        return [
            "",
            *(" " * (label <= self.last_word) + text for label, text in enumerate(self.texts) if label),
        ]

    def words_of(self, path: Array) -> list[str]:
        """A word is empty if the search has spelt nothing but its end."""
        words: list[str] = []
        for label in path["output"][path["output"] > 0].tolist():
            if label <= self.last_word:
                words.append(self.texts[label])
            elif self.texts[label]:
                words[-1] += self.texts[label]
        return words
