"""What a search tells beyond the best words: their times, their confidences, and other readings."""

from collections.abc import Iterable, Sequence
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np

from orchestrator.base.tensors import Array
from orchestrator.decode.confidence import Named, confidence, word_posteriors
from orchestrator.decode.lattice import Lattice
from orchestrator.decode.nbest import Alternative, cheapest_readings


class Span(NamedTuple):
    """A word or a unit, from its first output frame to the one after its last."""

    text: str
    first: int
    end: int


class Recognised(NamedTuple):
    """All but the words are empty unless they were asked for."""

    words: list[str]
    spans: list[Span]
    confidences: list[float]
    nbest: list[Alternative]


def word_spans(words: Sequence[str], begins_word: Array, is_spoken: Array) -> list[Span]:
    """From what each frame of a path does."""
    # A path that stops short of a sentence's end can have named a word that it has not begun.
    starts = [*np.flatnonzero(begins_word).tolist(), *[len(begins_word)] * (len(words) + 1)]
    return [
        Span(word, first, first + int(np.flatnonzero(is_spoken[first:following]).max(initial=-1)) + 1)
        for word, (first, following) in zip(words, pairwise(starts), strict=False)
    ]


def judged(path: Array, spans: Sequence[Span], named: Iterable[Named], costs: Array) -> Recognised:
    """The path's words that are not empty, with their confidences. `costs` are [frame, input label]."""
    words, frames = [span.text for span in spans], path[path["input"] > 0]
    posteriors = word_posteriors(words, path["frame"][path["is_word"]].tolist(), named)
    misfits = frames["acoustic"] - costs[: len(frames), 1:].min(1)
    confidences = [
        confidence(posterior, misfits[span.first : span.end])
        for span, posterior in zip(spans, posteriors, strict=True)
    ]
    return Recognised(
        list(filter(None, words)), list(compress(spans, words)), list(compress(confidences, words)), []
    )


def readings(
    lattice: Lattice, link_costs: Array, additions: Sequence[str], count: int
) -> list[Iterable[Alternative]]:
    """Of each utterance. `additions` has what each output label adds to a reading."""
    if count < 2:
        return [()] * lattice.utterances
    links, detours = lattice.links, lattice.detours(link_costs)
    masks = ((links["utterance"] == number) & (detours < np.inf) for number in range(lattice.utterances))
    return [
        cheapest_readings(number, links[own], detours[own], additions, count)
        for number, own in enumerate(masks)
    ]
