"""Cuts each epoch into minibatches of like length, and deals them out into job-sized pieces."""

import numpy as np

from orchestrator.base.tensors import Array

# Lengths are blurred by this share before sorting, so that minibatches differ between epochs.
_LENGTH_JITTER = 0.1


class Pieces:
    """Every piece has the same number of minibatches, and every minibatch about the same frames.

    So the jobs of an iteration end together, and a minibatch of long utterances needs no more memory.
    """

    def __init__(self, frames: Array, per_epoch: int, minibatch_size: int, seed: int) -> None:
        self._frames = frames
        self._per_epoch = per_epoch
        self._minibatch_size = minibatch_size
        self._seed = seed
        self._steps = max(1, min(round(len(frames) / per_epoch / minibatch_size), len(frames) // per_epoch))
        self._epoch = -1

    def minibatches(self, piece: int, minibatch_size: int | None = None) -> list[Array]:
        """The examples of each minibatch of a piece. Pieces count on across epochs.

        A smaller `minibatch_size` divides the same examples further.
        """
        epoch, place = divmod(piece, self._per_epoch)
        if epoch != self._epoch:
            self._shuffle(epoch)
        whole = [self._order[self._bounds[k] : self._bounds[k + 1]] for k in self._deal[place]]
        parts = self._minibatch_size // (minibatch_size or self._minibatch_size)
        return [part for examples in whole for part in np.array_split(examples, min(parts, len(examples)))]

    def _shuffle(self, epoch: int) -> None:
        random = np.random.default_rng([self._seed, epoch])
        jitter = random.uniform(1 - _LENGTH_JITTER, 1 + _LENGTH_JITTER, len(self._frames))
        self._order = np.argsort(self._frames * jitter, kind="stable")
        self._bounds = cut_evenly(self._frames[self._order], self._per_epoch * self._steps)
        self._deal = random.permutation(self._per_epoch * self._steps).reshape(self._per_epoch, self._steps)
        self._epoch = epoch


def in_length_order(frames: Array, minibatch_size: int) -> list[Array]:
    """Minibatches that hold each example once, for a pass that does not train."""
    order = np.argsort(frames, kind="stable")
    return np.split(order, cut_evenly(frames[order], -(-len(order) // minibatch_size))[1:-1])


def evenly_spaced(count: int, most: int) -> Array:
    """At most `most` places below `count`. In a set that is sorted by id, they cover its speakers."""
    return np.arange(min(count, most)) * count // min(count, most)


def cut_evenly(sizes: Array, parts: int) -> Array:
    """The `parts + 1` bounds of runs that have about equal sums, none of them empty."""
    ends = np.cumsum(sizes, dtype=np.int64)
    steps = np.arange(parts + 1)
    bounds = np.searchsorted(ends - sizes / 2, ends[-1] * steps / parts)
    bounds[0], bounds[-1] = 0, len(sizes)
    # Bounds rise strictly exactly when this slack never falls.
    slack = np.minimum(np.maximum.accumulate(bounds - steps), len(sizes) - parts)
    return np.asarray(slack + steps)
