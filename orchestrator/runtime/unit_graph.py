"""A graph of sequences of units, whose paths the forward-backward pass sums."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from orchestrator.base.tensors import Array

PDFS_PER_UNIT = 2
START = -1


@dataclass(frozen=True)
class UnitGraph:
    """Each state is a unit: a path reads its first pdf on entering, and its second for each frame it stays.

    Staying and leaving are equally likely, which gives all paths the same factor, so that is left out.
    Weights are log-probabilities.
    """

    units: Array
    initial: Array
    final: Array
    sources: Array
    targets: Array
    weights: Array

    @classmethod
    def of(
        cls, units: Sequence[int], arcs: Sequence[tuple[int, int, float]], final: dict[int, float]
    ) -> Self:
        """An arc is a source, a target and a weight. Paths begin with those whose source is -1."""
        table = np.array(arcs, np.float64)
        sources, targets = table[:, :2].astype(np.int64).T
        inner = sources != START
        ends = np.full((2, len(units)), -np.inf)
        np.logaddexp.at(ends[0], targets[~inner], table[~inner, 2])
        ends[1, list(final)] = list(final.values())
        return cls(np.array(units), ends[0], ends[1], sources[inner], targets[inner], table[inner, 2])
