"""An epoch is shuffled a section at a time, so that a worker's memory does not grow with the corpus."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from orchestrator.base.tensors import Array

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
