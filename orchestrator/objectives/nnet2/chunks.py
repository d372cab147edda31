"""Cuts aligned utterances into chunks, and deals those out into job-sized pieces.

A chunk has `width` labels that are `stride` frames apart, so `stride` chunks interleave.
"""

from collections.abc import Callable, Iterable

import numpy as np

from orchestrator.base.tensors import Array
from orchestrator.egs.index import Egs
from orchestrator.features.store import FeatureSet

NO_LABEL = -1

# A piece is drawn from utterances with about this many frames, which a job holds in memory.
_POOL_FRAMES = 500_000
# Its multiples, modulo 1, are all different, and as evenly spread as any number's.
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def chunk_width(shared_labels: int, minibatch_size: int) -> int:
    """The widest that fills a minibatch exactly."""
    return next(width for width in range(shared_labels, 0, -1) if minibatch_size % width == 0)


def deal_piece(
    frames: Array, width: int, per_epoch: int, seed: int, piece: int, stride: int = 1
) -> tuple[Array, Array]:
    """The utterances that a piece is drawn from, and its chunks in random order, as rows of (example, time).

    The pieces of an epoch hold each label once. Large ones have utterances of their own, so that features
    are read once in an epoch. Small ones share a pool, so that each still has many voices.
    """
    epoch, place = divmod(piece, per_epoch)
    order = np.random.default_rng([seed, epoch]).permutation(len(frames))
    spans, rest = np.divmod(frames[order].astype(np.int64), width * stride)
    sizes = spans * stride + np.minimum(rest, stride)
    ends = np.cumsum(sizes)
    sharing = max(1, _POOL_FRAMES * per_epoch // int(frames.sum(dtype=np.int64)))
    first = place - place % sharing
    start, own_start, own_end, end = (
        int(ends[-1]) * bound // per_epoch
        for bound in (first, place, place + 1, min(first + sharing, per_epoch))
    )
    shuffled = start + np.random.default_rng([seed, epoch, 4, first]).permutation(end - start)
    chunks = shuffled[own_start - start : own_end - start]
    owners = np.searchsorted(ends, chunks, side="right")
    lowest, highest = np.searchsorted(ends, [start, end - 1], side="right")
    span, offset = np.divmod(chunks - (ends - sizes)[owners], stride)
    times = span * width * stride + offset
    return np.sort(order[lowest : highest + 1]), np.column_stack([order[owners], times])


def spread_evenly(egs: Egs, chunks: Array) -> Array:
    """The chunks in an order in which any run of them has each first label about as often as the whole has.

    Labels of one pdf pull the same way, so a chance excess of them is much of a minibatch's noise.
    """
    examples, times = chunks.T
    by_label = np.argsort(egs.labels[egs.label_ends[examples] - egs.frames[examples] + times], kind="stable")
    return chunks[by_label[np.argsort(np.arange(len(chunks)) * _GOLDEN_RATIO % 1)]]


def count_labels(frames: Array, chunks: Array, width: int, stride: int) -> int:
    return int(np.minimum(-((chunks[:, 1] - frames[chunks[:, 0]]) // stride), width).sum())


def chunk_frames(width: int, stride: int, margins: tuple[int, int]) -> int:
    return (width - 1) * stride + 1 + sum(margins)


def all_chunks(frames: Array, examples: Array, width: int) -> Array:
    return np.array([(each, time) for each in examples for time in range(0, frames[each], width)], np.int64)


class FramePool:
    """The features of some examples, end to end, from which chunks are cut by indexing alone."""

    def __init__(
        self, egs: Egs, examples: Array, features: FeatureSet, mapper: Callable[..., Iterable[None]] = map
    ) -> None:
        """`mapper` is `map`, or that of some threads."""
        self._egs = egs
        self._examples = examples
        ends = np.cumsum(egs.frames[examples], dtype=np.int64)
        self._starts = ends - egs.frames[examples]
        self._features = np.empty((ends[-1], features.dim), np.float32)
        list(mapper(features.read_into, egs.rows[examples].tolist(), np.split(self._features, ends[:-1])))

    def cut(
        self, chunks: Array, width: int, margins: tuple[int, int], stride: int = 1, out: Array | None = None
    ) -> tuple[Array, Array]:
        """Features [chunk, frame, dim], which repeat an utterance's ends, and labels [chunk, label]."""
        examples, left = chunks[:, :1], margins[0]
        frames = self._egs.frames[examples]
        times = chunks[:, 1:] + np.arange(chunk_frames(width, stride, margins)) - left
        labelled = slice(left, left + (width - 1) * stride + 1, stride)
        inside = np.clip(times, 0, frames - 1)
        places = self._starts[np.searchsorted(self._examples, examples)] + inside
        # In its default mode, `take` would fill a buffer first.
        features = self._features.take(places, axis=0, out=out, mode="clip")
        labels = self._egs.labels[self._egs.label_ends[examples] - frames + inside[:, labelled]]
        return features, np.where(times[:, labelled] < frames, labels.astype(np.int64), NO_LABEL)
