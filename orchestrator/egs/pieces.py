"""Cuts each epoch into minibatches of like length, and deals them out into job-sized pieces.

An epoch is shuffled a section at a time, so that a worker's memory does not grow with the corpus.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from orchestrator.base.tensors import Array

# Lengths are blurred by this share before sorting, so that minibatches differ between epochs.
_LENGTH_JITTER = 0.1
# About 90 hours of 5 s utterances. A corpus of up to this many is one section.
MOST_EXAMPLES = 1 << 16


@dataclass(frozen=True)
class Section:
    """A run of an epoch's pieces, and the examples that they are dealt from."""

    corpus: int
    per_epoch: int
    seed: int
    epoch: int
    number: int

    @classmethod
    def holding(cls, piece: int, corpus: int, per_epoch: int, seed: int) -> tuple[Self, int]:
        """Also the piece's number if the section were the whole corpus. `corpus` counts the examples."""
        epoch, place = divmod(piece, per_epoch)
        pieces, longer = divmod(per_epoch, _count_sections(corpus, per_epoch))
        # The first `longer` sections have one piece more.
        number = max(place // (pieces + 1), (place - longer) // pieces)
        section = cls(corpus, per_epoch, seed, epoch, number)
        return section, epoch * section.pieces + place - number * pieces - min(number, longer)

    @property
    def pieces(self) -> int:
        return len(self._places)

    def examples(self) -> Array:
        """In rising order. Each run of `per_epoch` examples gives as many as there are pieces."""
        starts = np.arange(0, self.corpus, self.per_epoch)[:, None]
        turns = np.random.default_rng([self.seed, self.epoch, 5]).integers(self.per_epoch, size=starts.shape)
        chosen = (starts + (turns + self._places) % self.per_epoch).ravel()
        return np.sort(chosen[chosen < self.corpus])

    @property
    def _places(self) -> range:
        return range(self.number, self.per_epoch, _count_sections(self.corpus, self.per_epoch))


def _count_sections(corpus: int, per_epoch: int) -> int:
    return min(per_epoch, -(-corpus // MOST_EXAMPLES))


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
