"""How likely each word of a best path is to be right.

The lattice tells how it fares against other words. That says nothing of a sound that no word of the graph
fits, so the word also has to explain its frames nearly as well as the network's own favourites do.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from orchestrator.base.tensors import Array
from orchestrator.decode.lattice import SENTENCE_END_LABEL

# More makes a model of a large vocabulary rank its words worse, as its lattice already has their rivals.
_MISFIT_WEIGHT = 0.03
_NEGLIGIBLE = 1e-6


class Named(NamedTuple):
    """A word on some of a lattice's paths."""

    text: str
    frame: int
    posterior: float


def named_words(links: Array, posteriors: Array, texts: Sequence[str], first_piece: int) -> Iterator[Named]:
    """Of one utterance. `texts` are by output label."""
    kept = posteriors > _NEGLIGIBLE
    links, posteriors = links[kept], posteriors[kept]
    is_spelt = links["is_word"] & (links["output"] >= first_piece)
    whole = links["is_word"] & ~is_spelt
    words = map(texts.__getitem__, links["output"][whole].tolist())
    yield from map(Named, words, links["frame"][whole].tolist(), posteriors[whole].tolist())
    if not is_spelt.any():
        return
    _, sources = np.unique(links["source"], return_inverse=True)
    shares = posteriors / np.bincount(sources, posteriors)[sources]
    # By node: the words that are being spelt there, each with its first frame.
    spelling: dict[int, dict[tuple[str, int], float]] = defaultdict(lambda: defaultdict(float))
    rows = links[["source", "target", "output", "is_word", "frame"]].tolist()
    for row, posterior, share in zip(rows, posteriors.tolist(), shares.tolist(), strict=True):
        source, target, output, is_word, frame = row
        for (text, first), mass in spelling.get(source, {}).items():
            if is_word or output == SENTENCE_END_LABEL:
                yield Named(text, first, mass * share)
            elif mass * share > _NEGLIGIBLE:
                spelling[target][text + texts[output] if output else text, first] += mass * share
        if is_word and output >= first_piece:
            spelling[target][texts[output], frame] += posterior


def word_posteriors(words: Sequence[str], frames: Sequence[int], named: Iterable[Named]) -> list[float]:
    """Of the best path's `words`, which it names in those `frames`.

    A graph names a word at any place within it. So a word of the lattice supports the nearest of the same
    text, if that is no further off than the neighbouring words.
    """
    places = defaultdict(list)
    for place, word in enumerate(words):
        places[word].append(place)
    edges, support = [-math.inf, *frames, math.inf], [0.0] * len(words)
    for text, frame, posterior in named:
        if text in places:
            _, place = min((abs(frames[place] - frame), place) for place in places[text])
            support[place] += posterior * (edges[place] <= frame <= edges[place + 2])
    return [min(each, 1.0) for each in support]


def confidence(posterior: float, misfits: Array) -> float:
    """`misfits` says for each of the word's frames by how many nats its unit trails the best one."""
    return float(posterior * np.exp(-_MISFIT_WEIGHT * misfits.sum() / max(len(misfits), 1)))


def greedy_confidence(log_posteriors: Array) -> float:
    """Of a word that has the likeliest unit in each of these frames: the chance of the least sure one."""
    return min(float(np.exp(log_posteriors.max(1).min())), 1.0)
