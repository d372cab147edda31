"""N-gram language models in ARPA format, checked as they are read."""

import math
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from orchestrator.corpus.lines import encoding_fault, read_whole_lines
from orchestrator.corpus.problems import Problems
from orchestrator.corpus.text import compose
from orchestrator.errors import InputError

SENTENCE_START = "<s>"
SENTENCE_END = "</s>"
LOG10_OF_ZERO = -99.0

_END = "\\end\\"
# Toolkits round, so a certain event may have a log probability just above 0.
_ROUNDING = 1e-3
_COUNT = re.compile(r"ngram\s+(\d{1,3})\s*=\s*(\d{1,15})")
_KENLM_MAGIC = b"mmap lm "


class Ngram(NamedTuple):
    words: list[str]
    log10_probability: float
    log10_backoff: float


def check_arpa(path: Path, problems: Problems) -> None:
    """Reads all of it."""
    reader = ArpaReader(path)
    deque(reader.ngrams(), maxlen=0)
    for line, problem, times in reader.oddities.values():
        others = f" So it is with {times - 1:,} more." if times > 1 else ""
        problems.warn("odd-ngram", path, line, problem + others)


def ranked_words(path: Path, *, whole: bool = False) -> list[str]:
    """The unigrams, with `<s>` and `</s>` and the likeliest first.

    Reading the `whole` file adds the words that only longer n-grams have.
    """
    reader = ArpaReader(path)
    unigrams = sorted((-each.log10_probability, each.words[0]) for each in reader.section(1))
    for order in range(2, len(reader.counts) + 1) if whole else ():
        deque(reader.section(order), maxlen=0)
    return list(dict.fromkeys([*(word for _, word in unigrams), *sorted(reader.vocabulary)]))


class ArpaReader:
    """Reads the header at once. Then take `section(1)`, `section(2)` and so on, each to its end.

    It takes what Kaldi's `arpa2fst` takes, where only a space or a tab parts the fields.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.vocabulary: set[str] = set()
        self.counts: list[int] = []
        """The most n-grams that there are of each order, unigrams first."""
        self.oddities: dict[str, tuple[int, str, int]] = {}
        """For each kind: its first line, what is odd there, and how often it comes."""
        self._odd_words: set[str] = set()
        _refuse_kenlm_binary(path)
        lines = (compose(line).replace("\t", " ").strip(" ") for line in read_whole_lines(path, strict=False))
        self._lines = filter(itemgetter(1), enumerate(lines, 1))
        self._number, self._line = 0, ""
        self._read_header()

    def ngrams(self) -> Iterator[Ngram]:
        """All the sections."""
        return chain.from_iterable(map(self.section, range(1, len(self.counts) + 1)))

    def section(self, order: int) -> Iterator[Ngram]:
        promised, found = self.counts[order - 1], 0
        heading = f"\\{order}-grams:"
        # Some toolkits leave out the heading of an empty section.
        if promised or self._line == heading:
            self._expect(heading)
            while not self._advance().startswith("\\"):
                found += 1
                if ngram := self._ngram(order):
                    yield ngram
        if order == 1:
            self._require(SENTENCE_START, "1-grams")
        if found != promised:
            problem = (
                f"the header promises {promised:,} {order}-grams, but {found:,} end here. "
                f"If the file was edited, write 'ngram {order}={found}' in the header; if not, copy it again."
            )
            if found > promised:
                raise self._error(problem)
            self._note(heading, problem)
        if order == len(self.counts):
            self._expect(_END)
            self._require(SENTENCE_END, "n-grams")
            # gzip verifies its checksum only at the end of the file.
            deque(self._lines, maxlen=0)

    def _read_header(self) -> None:
        # A preamble may mention the mark, so it counts only on a line of its own.
        if not any(line == "\\data\\" for _, line in self._lines):
            raise InputError(
                self.path, None, "there is no \\data\\ line. Give a language model in ARPA format."
            )
        counts = {}
        while not self._advance().startswith("\\"):
            if count := _COUNT.fullmatch(self._line):
                counts[int(count[1])] = int(count[2])
        if not counts.get(1):
            raise self._error(f"expected 'ngram 1=COUNT' before {self._line[:60]}. Correct the header.")
        self.counts = [counts.get(order, 0) for order in range(1, max(counts) + 1)]

    def _advance(self) -> str:
        try:
            self._number, self._line = next(self._lines)
        except StopIteration:
            raise self._cut_short() from None
        return self._line

    def _expect(self, mark: str) -> None:
        if self._line != mark:
            raise self._error(f"expected {mark}, not {self._line[:60]}. Make the sections match the header.")

    def _ngram(self, order: int) -> Ngram | None:
        """None if it is left out."""
        fields = self._line.split(" ")
        if "" in fields:
            fields = list(filter(None, fields))
        if not order < len(fields) <= order + 2:
            raise self._error(
                f"expected a log probability, {order} word{'s' * (order > 1)} and perhaps a backoff weight, "
                f"not {self._line[:60]!r}. Correct the line."
            )
        words = fields[1 : order + 1]
        probability = self._log10(fields[0])
        backoff = self._log10(fields[-1]) if len(fields) == order + 2 else 0.0
        if probability > _ROUNDING:
            self._note("positive", f"{fields[0]} is above 0, so it is not the logarithm of a probability.")
        if order == 1:
            return Ngram(words, probability, backoff) if self._admits(words[0]) else None
        for word in () if self.vocabulary.issuperset(words) else words:
            if word not in self.vocabulary:
                if word in self._odd_words or not self._admits(word):
                    return None
                self._note("unknown", f"{word[:60]!r} is not among the 1-grams, so nothing backs off to it.")
        return Ngram(words, probability, backoff)

    def _admits(self, word: str) -> bool:
        if fault := encoding_fault(word) or (word.split() != [word] and "it holds a kind of space"):
            self._odd_words.add(word)
            self._note("word", f"{word[:60]!a} is left out with its n-grams, since {fault}.")
            return False
        if word in self.vocabulary:
            self._note("twice", f"{word[:60]!r} is listed twice, and the likelier entry counts.")
        self.vocabulary.add(word)
        return True

    def _log10(self, field: str) -> float:
        try:
            value = float(field)
        except ValueError:
            # As C on Windows prints the logarithm of 0.
            value = -math.inf if field.upper() == "-1.#INF" else math.nan
        if not value <= -LOG10_OF_ZERO:
            raise self._error(
                f"{field[:60]!r} is not a base-10 logarithm. Write a number such as -1.25 there."
            )
        return value if value > LOG10_OF_ZERO else LOG10_OF_ZERO

    def _note(self, kind: str, problem: str) -> None:
        line, first, times = self.oddities.get(kind, (self._number, problem, 0))
        self.oddities[kind] = line, first, times + 1

    def _require(self, mark: str, among: str) -> None:
        if mark not in self.vocabulary:
            raise InputError(
                self.path,
                None,
                f"{mark} is not among the {among}. Estimate the model with the sentence marks "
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
        return  # `read_whole_lines` explains it.
    if start == _KENLM_MAGIC:
        raise InputError(path, None, "this is a KenLM binary. Give the ARPA file that it was built from.")
