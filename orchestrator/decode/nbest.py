"""The likeliest readings of an utterance, and of several in a row."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from orchestrator.base.tensors import Array
from orchestrator.decode.lattice import SENTENCE_END_LABEL

MOST_ALTERNATIVES = 1000


class Alternative(NamedTuple):
    words: list[str]
    cost: float
    """How far it trails the best, in nats."""


def cheapest_readings(
    start: int, links: Array, detours: Array, texts: Sequence[str], count: int
) -> Iterator[Alternative]:
    """Different ones from one utterance's `links`, the cheapest first.

    A link's detour is what a path loses by taking it, and then the best way on. `texts` has what each output
    label adds to a reading. No more than `count` beginnings need go on from a node, as they share their ends.
    """
    order = np.argsort(links["source"], kind="stable")
    sources, targets, outputs = (links[name][order] for name in ("source", "target", "output"))
    detours = detours[order]
    reached: dict[int, set[str]] = defaultdict(set)
    waiting = [(0.0, start, "")]
    while waiting:
        cost, node, text = heapq.heappop(waiting)
        if text in reached[node] or len(reached[node]) == count:
            continue
        reached[node].add(text)
        if node == SENTENCE_END_LABEL:
            yield Alternative(text.split(), cost)
            continue
        own = slice(*sources.searchsorted([node, node + 1]))
        for target, output, detour in zip(
            *(each[own].tolist() for each in (targets, outputs, detours)), strict=True
        ):
            if output == SENTENCE_END_LABEL:
                heapq.heappush(waiting, (cost + detour, output, " ".join(text.split())))
            else:
                heapq.heappush(waiting, (cost + detour, target, text + texts[output]))


def different(readings: Iterable[Alternative], count: int) -> list[Alternative]:
    """The first so many that have other words than those before them."""
    found: dict[tuple[str, ...], Alternative] = {}
    for reading in readings:
        found.setdefault(tuple(reading.words), reading)
        if len(found) == count:
            break
    return list(found.values())


def in_a_row(lists: Sequence[Sequence[Alternative]], count: int) -> list[Alternative]:
    """The cheapest ways to take one reading from each list. Each list is in order, and begins at no cost."""

    def choices() -> Iterator[Alternative]:
        # A choice names the lists in which it departs from the best, and the reading that it takes there.
        waiting: list[tuple[float, tuple[tuple[int, int], ...]]] = [(0.0, ())]
        while waiting:
            cost, departures = heapq.heappop(waiting)
            ranks = dict(departures)
            parts = (each[ranks.get(place, 0)].words for place, each in enumerate(lists))
            yield Alternative(list(chain.from_iterable(parts)), cost)
            for place in range(max(ranks, default=0), len(lists)):
                if (rank := ranks.get(place, 0) + 1) < len(lists[place]):
                    more = lists[place][rank].cost - lists[place][rank - 1].cost
                    heapq.heappush(waiting, (cost + more, tuple((ranks | {place: rank}).items())))

    # Two choices read alike only if words move from one list's reading to the next's, which is rare.
    return different(islice(choices(), 2 * count), count)
