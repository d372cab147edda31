"""Cuts aligned utterances into chunks of neighbouring labels, and deals those out into job-sized pieces."""

from collections.abc import Callable

import numpy as np

from orchestrator.egs.index import Egs
from orchestrator.tensors import Array

NO_LABEL = -1

# A piece is drawn from utterances with about this many frames, which a job holds in memory.
_POOL_FRAMES = 500_000


def chunk_width(shared_labels: int, minibatch_size: int) -> int:
    """The widest that fills a minibatch exactly."""
    return next(width for width in range(shared_labels, 0, -1) if minibatch_size % width == 0)


def deal_piece(frames: Array, width: int, per_epoch: int, seed: int, piece: int) -> tuple[Array, Array]:
    """The utterances that a piece is drawn from, and its chunks in random order, as rows of (example, time).

    The pieces of an epoch hold each label once. Large ones have utterances of their own, so that features
    are read once in an epoch. Small ones share a pool, so that each still has many voices.
    """
    epoch, place = divmod(piece, per_epoch)
    order = np.random.default_rng([seed, epoch]).permutation(len(frames))
    sizes = -(-frames[order].astype(np.int64) // width)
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
    times = (chunks - (ends - sizes)[owners]) * width
    return np.sort(order[lowest : highest + 1]), np.column_stack([order[owners], times])


def all_chunks(frames: Array, examples: Array, width: int) -> Array:
    return np.array([(each, time) for each in examples for time in range(0, frames[each], width)], np.int64)


class FramePool:
    """The features of some examples, end to end, from which chunks are cut by indexing alone."""

    def __init__(self, egs: Egs, examples: Array, read: Callable[[int], Array]) -> None:
        self._egs = egs
        self._examples = examples
        self._starts = np.cumsum(egs.frames[examples], dtype=np.int64) - egs.frames[examples]
        self._features = np.concatenate([read(int(egs.rows[example])) for example in examples])

    def cut(self, chunks: Array, width: int, margins: tuple[int, int]) -> tuple[Array, Array]:
        """Features [chunk, frame, dim], which repeat an utterance's ends, and labels [chunk, frame]."""
        examples, left = chunks[:, :1], margins[0]
        frames = self._egs.frames[examples]
        times = chunks[:, 1:] + np.arange(-left, width + margins[1])
        inside = np.clip(times, 0, frames - 1)
        features = self._features[self._starts[np.searchsorted(self._examples, examples)] + inside]
        labels = self._egs.labels[self._egs.label_ends[examples] - frames + inside[:, left : left + width]]
        return features, np.where(times[:, left : left + width] < frames, labels.astype(np.int64), NO_LABEL)
