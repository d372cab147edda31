"""Cuts timed words into cues that are easy to read."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import regex
from rich.cells import cell_len

from orchestrator.inference.transcript import TimedWord

LINE_WIDTH = 42
SHORTEST_SECONDS, LONGEST_SECONDS = 1.0, 7.0

# No cue stays up through so long a pause. One of half that length is worth a cue more.
_PAUSE_SECONDS = 0.8
_LINGER_SECONDS = 0.3
_COLUMNS_PER_SECOND = 17
_CLAUSE_END = regex.compile(r"\p{Terminal_Punctuation}\W*$")
# Brackets, stops and small kana keep to their neighbours, as do the vowels of Thai and Lao.
_HOLDS_NEXT = regex.compile(r"[\p{lb=OP}\p{Logical_Order_Exception}]$")
_HOLDS_LAST = regex.compile(r"[\p{lb=CL}\p{lb=CP}\p{lb=EX}\p{lb=NS}\p{lb=CJ}\u0e30\u0e32\u0e46\u0eb0\u0eb2]")

Join = Callable[[Sequence[str]], str]


class Cue(NamedTuple):
    start_ms: int
    end_ms: int
    lines: list[str]


def cues(words: Sequence[TimedWord], join: Join = " ".join) -> Iterator[Cue]:
    """They never overlap. A word is never cut, so one that is wider than a line has a line to itself."""
    layout, free = _Layout(words, join), 0
    for first, end in pairwise(layout.cuts()):
        start, said = words[first].start, words[end - 1].end
        reading = max(SHORTEST_SECONDS, layout.width(first, end) / _COLUMNS_PER_SECOND)
        until = min(max(said + _LINGER_SECONDS, start + reading), start + LONGEST_SECONDS)
        if end < len(words):
            until = min(until, words[end].start)
        start_ms = max(round(1000 * start), free)
        free = max(round(1000 * until), start_ms + 1)
        yield Cue(start_ms, free, layout.lines(first, end))


def _width(text: str) -> int:
    """A Chinese character takes two columns."""
    return max(cell_len(text), len(text))


class _Layout:
    """A place is the number of the words before it."""

    def __init__(self, words: Sequence[TimedWord], join: Join) -> None:
        self._words, self._join = words, join
        self._texts = texts = [word.text for word in words]
        self._spaces = [0, *(len(join(pair)) - len("".join(pair)) for pair in pairwise(texts))][: len(texts)]
        self._edges = [0, *accumulate(map(int.__add__, self._spaces, map(_width, texts)))]
        self._pauses = [0.0, *(other.start - one.end for one, other in pairwise(words)), 0.0]
        self._merits = [0.0, *map(self._merit, range(1, len(words))), 0.0]

    def width(self, first: int, end: int) -> int:
        return self._edges[end] - self._edges[first] - self._spaces[first]

    def cuts(self) -> list[int]:
        """The cheapest way. A cue costs 1, and more if it is crowded or flashes by."""
        words = self._words
        best = [(0.0, 0), *[(float("inf"), 0)] * len(words)]
        for first, word in enumerate(words):
            for end in range(first + 1, self._line_end(self._line_end(first)) + 1):
                is_long = words[end - 1].end - word.start > LONGEST_SECONDS
                if end > first + 1 and (is_long or self._pauses[end - 1] >= _PAUSE_SECONDS):
                    break
                room = words[end].start - word.start if end < len(words) else SHORTEST_SECONDS
                haste, fill = max(1 - room / SHORTEST_SECONDS, 0), self.width(first, end) / (2 * LINE_WIDTH)
                cost = best[first][0] + 1 + fill**2 + 2 * (haste > 0) + 4 * haste - self._merits[end]
                best[end] = min(best[end], (cost, first))
        cuts = [len(words)]
        while cuts[-1]:
            cuts.append(best[cuts[-1]][1])
        return cuts[::-1]

    def lines(self, first: int, end: int) -> list[str]:
        """One, or two of like width."""
        if end <= self._line_end(first):
            return [self._join(self._texts[first:end])]

        def cost(place: int) -> float:
            return abs(self.width(first, place) - self.width(place, end)) / LINE_WIDTH - self._merits[place]

        places = range(first + 1, self._line_end(first) + 1)
        place = min((place for place in places if end <= self._line_end(place)), key=cost)
        return [self._join(self._texts[first:place]), self._join(self._texts[place:end])]

    def _line_end(self, first: int) -> int:
        if first == len(self._words):
            return first
        limit = self._edges[first] + self._spaces[first] + LINE_WIDTH
        return max(bisect_right(self._edges, limit) - 1, first + 1)

    def _merit(self, place: int) -> float:
        """Of a break there."""
        before, after = self._texts[place - 1 : place + 1]
        if _HOLDS_NEXT.search(before) or _HOLDS_LAST.match(after):
            return -4.0
        return 2 * min(self._pauses[place] / _PAUSE_SECONDS, 1) + 0.7 * bool(_CLAUSE_END.search(before))
