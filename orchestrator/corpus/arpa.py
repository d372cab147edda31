"""N-gram language models in ARPA format, checked as they are read."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from orchestrator.corpus.lines import read_lines
from orchestrator.corpus.text import compose
from orchestrator.errors import InputError

SENTENCE_START = "<s>"
SENTENCE_END = "</s>"

_END = "\\end\\"
_LOG10_OF_ZERO = -99.0
# Toolkits round, so a certain event may have a log probability just above 0.
_ROUNDING = 1e-3
_COUNT = re.compile(r"ngram\s+(\d{1,3})\s*=\s*(\d{1,15})")
_KENLM_MAGIC = b"mmap lm "


class Ngram(NamedTuple):
    words: list[str]
    log10_probability: float
    log10_backoff: float


def check_arpa(path: Path) -> set[str]:
    """The vocabulary, with `<s>` and `</s>`. Reads no further than the unigrams."""
    return set(ranked_words(path))


def ranked_words(path: Path) -> list[str]:
    """The vocabulary, with the likeliest words first."""
    unigrams = sorted((-each.log10_probability, each.words[0]) for each in ArpaReader(path).section(1))
    return [word for _, word in unigrams]


class ArpaReader:
    """Reads the header at once. Then take `section(1)`, `section(2)` and so on, each to its end."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.vocabulary: set[str] = set()
        self.counts: list[int] = []
        """How many n-grams there are of each order, unigrams first."""
        _refuse_kenlm_binary(path)
        self._lines = ((number, compose(line)) for number, line in read_lines(path))
        self._number, self._line = 0, ""
        self._read_header()

    def section(self, order: int) -> Iterator[Ngram]:
        promised, found = self.counts[order - 1], 0
        heading = f"\\{order}-grams:"
        # Some toolkits leave out the heading of an empty section.
        if promised or self._line == heading:
            self._expect(heading)
            while not self._advance().startswith("\\"):
                found += 1
                yield self._ngram(order)
        if order == 1:
            self._check_sentence_marks()
        if found != promised:
            raise self._error(
                f"the header promises {promised:,} {order}-grams, but {found:,} end here. "
                f"If the file was edited, write 'ngram {order}={found}' in the header; if not, copy it again."
            )
        if order == len(self.counts):
            self._expect(_END)
            # gzip verifies its checksum only at the end of the file.
            for _ in self._lines:
                pass

    def _read_header(self) -> None:
        # A preamble may mention the mark, so it counts only on a line of its own.
        if not any(line == "\\data\\" for _, line in self._lines):
            raise InputError(
                self.path, None, "there is no \\data\\ line. Give a language model in ARPA format."
            )
        while (count := _COUNT.fullmatch(self._advance())) and int(count[1]) == len(self.counts) + 1:
            self.counts.append(int(count[2]))
        if not self.counts or not self._line.startswith("\\"):
            raise self._error(
                f"expected 'ngram {len(self.counts) + 1}=COUNT', not {self._line[:60]!r}. Correct the header."
            )

    def _advance(self) -> str:
        try:
            self._number, self._line = next(self._lines)
        except StopIteration:
            raise self._cut_short() from None
        return self._line

    def _expect(self, mark: str) -> None:
        if self._line != mark:
            raise self._error(f"expected {mark}, not {self._line[:60]}. Make the sections match the header.")

    def _ngram(self, order: int) -> Ngram:
        fields = self._line.split()
        if not order < len(fields) <= order + 2:
            raise self._error(
                f"expected a log probability, {order} word{'s' * (order > 1)} and perhaps a backoff weight, "
                f"not {self._line[:60]!r}. Correct the line."
            )
        words = fields[1 : order + 1]
        probability = self._log10(fields[0])
        backoff = self._log10(fields[-1]) if len(fields) == order + 2 else 0.0
        if probability > _ROUNDING:
            raise self._error(f"{fields[0]} is above 0. Write the base-10 logarithm of the probability.")
        if order == 1:
            if words[0] in self.vocabulary:
                raise self._error(f"{words[0]!r} is listed twice. Remove one of the lines.")
            self.vocabulary.add(words[0])
        elif not self.vocabulary.issuperset(words):
            unknown = next(word for word in words if word not in self.vocabulary)
            raise self._error(f"{unknown[:60]!r} is not among the 1-grams. Add it, or remove this line.")
        return Ngram(words, probability, backoff)

    def _log10(self, field: str) -> float:
        try:
            value = float(field)
        except ValueError:
            value = math.nan
        if not value <= -_LOG10_OF_ZERO:
            raise self._error(
                f"{field[:60]!r} is not a base-10 logarithm. Write a number such as -1.25 there."
            )
        return value if value > _LOG10_OF_ZERO else _LOG10_OF_ZERO

    def _check_sentence_marks(self) -> None:
        for mark in (SENTENCE_END, SENTENCE_START):
            if mark not in self.vocabulary:
                raise InputError(
                    self.path,
                    None,
                    f"{mark} is not among the 1-grams. Estimate the model with the sentence marks "
                    f"{SENTENCE_START} and {SENTENCE_END}, in lower case.",
                )

    def _error(self, problem: str) -> InputError:
        # A broken last line is where the file was cut.
        if self._line != _END and next(self._lines, None) is None:
            return self._cut_short()
        return InputError(self.path, self._number, problem)

    def _cut_short(self) -> InputError:
        return InputError(
            self.path,
            self._number or None,
            "the file ends before \\end\\, so it is cut short. Copy it again.",
        )


def _refuse_kenlm_binary(path: Path) -> None:
    try:
        with path.open("rb") as stream:
            start = stream.read(len(_KENLM_MAGIC))
    except OSError:
        return  # `read_lines` explains it.
    if start == _KENLM_MAGIC:
        raise InputError(path, None, "this is a KenLM binary. Give the ARPA file that it was built from.")
