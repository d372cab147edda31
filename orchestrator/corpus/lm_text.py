"""Text that a language model is estimated from, as the numbers of its words."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from orchestrator.base.tensors import Array
from orchestrator.corpus.arpa import SENTENCE_END, SENTENCE_START
from orchestrator.corpus.lines import read_lines
from orchestrator.errors import InputError

MAX_TEXT_WORDS = 1_000_000_000

_MARKS = SENTENCE_START, SENTENCE_END
# In a script without spaces, nearly every run of letters is new.
_MOST_REMEMBERED = 1_000_000

Forms = Callable[[str], Iterable[str]]
"""From what stands between two spaces to its words."""


class NumberedText(NamedTuple):
    words: list[str]
    """`<s>` and `</s>` come first."""
    numbers: Array
    """Places in `words`: all the sentences end to end, each between its marks."""

    @classmethod
    def of(cls, sentences: Iterable[Sequence[str]]) -> Self:
        numbering = _Numbering(lambda word: [word])
        return cls(*numbering.joined(map(numbering.sentence, sentences)))

    @classmethod
    def read(cls, paths: Iterable[Path], forms: Forms) -> Self:
        """A line is a sentence, unless it has no words."""
        numbering = _Numbering(forms)
        return cls(*numbering.joined(chain.from_iterable(_sentences(path, numbering) for path in paths)))

    def counts(self) -> dict[str, int]:
        """The most frequent word first."""
        counts = np.zeros(len(self.words), np.int64)
        np.add.at(counts, self.numbers, 1)
        pairs = list(zip(self.words, counts.tolist(), strict=True))[len(_MARKS) :]
        return dict(sorted(pairs, key=lambda pair: (-pair[1], pair[0])))


class _Numbering(dict[str, bytes]):
    """As a dictionary, it lets a sentence be numbered with no Python for each word."""

    def __init__(self, forms: Forms) -> None:
        self._forms, self._numbers = forms, {mark: number for number, mark in enumerate(_MARKS)}
        self.total = 0

    def __missing__(self, written: str) -> bytes:
        if len(self) == _MOST_REMEMBERED:
            self.clear()
        words = (word for word in self._forms(written) if word not in _MARKS)
        numbers = array("i", [self._numbers.setdefault(word, len(self._numbers)) for word in words])
        return self.setdefault(written, numbers.tobytes())

    def sentence(self, written: Sequence[str]) -> bytes:
        self.total += len(written)
        return b"".join(map(self.__getitem__, written))

    def joined(self, sentences: Iterable[bytes]) -> tuple[list[str], Array]:
        start, end = (array("i", [number]).tobytes() for number in range(len(_MARKS)))
        whole = bytearray()
        for sentence in sentences:
            whole += start + sentence + end
        return list(self._numbers), np.frombuffer(whole, np.int32)


def _sentences(path: Path, numbering: _Numbering) -> Iterator[bytes]:
    if path.is_dir() or path.is_fifo():
        raise InputError(
            path, None, "lm_text takes files, not a folder or a pipe. Join their names by commas."
        )
    is_empty = True
    for number, line in read_lines(path):
        if line == "\\data\\":
            raise InputError(path, number, "this is a language model in ARPA format. Give it as lm=.")
        if sentence := numbering.sentence(line.split()):
            is_empty = False
            yield sentence
        if numbering.total > MAX_TEXT_WORDS:
            raise InputError(
                path, number, f"the text passes {MAX_TEXT_WORDS:,} words here. Give a part of it."
            )
    if is_empty:
        raise InputError(path, None, "it has no words. Write a sentence on each line.")
