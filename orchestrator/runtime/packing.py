"""Graphs of units or of pdfs, and the arrays in which the forward-backward kernel reads them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from orchestrator.base.tensors import Array

PDFS_PER_UNIT = 2
START = -1
INITIAL, FINAL, LOOP, LEAK = range(4)
"""The rows of `state_weights`. Only a denominator has the last."""
BUNDLE = 8
"""The arcs of a denominator that one thread adds up."""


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


class Graph(NamedTuple):
    """All arcs into a state read one pdf, and its self-loop another, so a sum takes one look-up for each arc.

    Weights are probabilities, and an initial one is that of being in the state before the first frame.
    """

    pdfs: Array
    """[entering or looping, state]"""
    state_weights: Array
    arcs: Array
    """[target or source, arc], without the self-loops."""
    arc_weights: Array

    @classmethod
    def of_arcs(
        cls,
        sources: Array,
        targets: Array,
        pdfs: Array,
        weights: Array,
        initial: Array,
        final: Array,
        leak: Array | None = None,
    ) -> Self:
        """Any graph with a pdf on each arc. A state gets a copy for each pdf that enters it.

        A den.fst of Kaldi's needs few copies, since a state there nearly always follows from one pdf.
        """
        states, span = len(initial), int(pdfs.max(initial=0)) + 1
        circles = np.flatnonzero(sources == targets)
        loops = circles[_ranks(sources[circles]) == 0]
        loop_pdfs, loop_weights = np.zeros(states, np.int64), np.zeros(states)
        loop_pdfs[sources[loops]], loop_weights[sources[loops]] = pdfs[loops], weights[loops]
        others = np.delete(np.arange(len(pdfs)), loops)

        unentered = np.flatnonzero(np.bincount(targets[others], minlength=states) == 0)
        entries = np.concatenate([targets[others].astype(np.int64) * span + pdfs[others], unentered * span])
        entries, entered = np.unique(entries, return_inverse=True)
        originals, entry_pdfs = np.divmod(entries, span)
        copies = np.bincount(originals)
        firsts = copies.cumsum() - copies

        # An arc leaves from every copy. A path starts in, or leaks to, the first alone.
        arcs = np.repeat(np.arange(len(others)), copies[sources[others]])
        is_first = _ranks(originals) == 0
        state_weights = [initial[originals] * is_first, final[originals], loop_weights[originals]]
        if leak is not None:
            state_weights.append(leak[originals] * is_first)
        return cls(
            np.array([entry_pdfs, loop_pdfs[originals]]),
            np.array(state_weights),
            np.array([entered[arcs], firsts[sources[others[arcs]]] + _ranks(arcs)]),
            weights[others[arcs]],
        )

    @classmethod
    def of_units(cls, graph: UnitGraph, leak: Array | None = None) -> Self:
        """It gains a last state, in which all paths start."""
        states, starts = np.arange(len(graph.units)), np.flatnonzero(graph.initial > -np.inf)
        targets = np.concatenate([states, starts, graph.targets])
        pdfs = PDFS_PER_UNIT * graph.units[targets]
        pdfs[states] += 1
        return cls.of_arcs(
            np.concatenate([states, np.full(len(starts), len(states)), graph.sources]),
            targets,
            pdfs,
            np.exp(np.concatenate([np.zeros(len(states)), graph.initial[starts], graph.weights])),
            np.append(np.zeros(len(states)), 1.0),
            np.append(np.exp(graph.final), 0.0),
            None if leak is None else np.append(leak, 0.0),
        )


def pack_numerators(graphs: Sequence[Graph], dtype: type = np.float32) -> tuple[Array, Array, Array, Array]:
    """The fields of `Numerators`."""
    states = max(graph.pdfs.shape[1] for graph in graphs)
    pdfs = np.zeros((len(graphs), 2, states), np.int32)
    state_weights: Array = np.zeros((len(graphs), LEAK, states), dtype)
    for row, graph in enumerate(graphs):
        pdfs[row, :, : graph.pdfs.shape[1]] = graph.pdfs
        state_weights[row, :, : graph.pdfs.shape[1]] = graph.state_weights
    arcs = np.concatenate([graph.arcs for graph in graphs], 1, dtype=np.int64)
    rows = np.repeat(np.arange(len(graphs)), [len(graph.arc_weights) for graph in graphs])
    tables = np.array([2 * rows, 2 * rows + 1])
    ranks = _ranks((tables * states + arcs).ravel()).reshape(arcs.shape)
    depth = ranks.max(initial=0) + 1
    neighbours = np.zeros((len(graphs), 2, depth, states), np.int32)
    arc_weights: Array = np.zeros(neighbours.shape, dtype)
    places = (tables * depth + ranks) * states + arcs
    neighbours.ravel()[places] = arcs[::-1]
    arc_weights.ravel()[places] = np.concatenate([graph.arc_weights for graph in graphs])
    return pdfs, state_weights, neighbours, arc_weights


def pack_denominator(graph: Graph) -> tuple[Array, Array, Array, Array, Array]:
    """The fields of `PackedDenominator`."""
    states = graph.pdfs.shape[1]
    sides = [_bundle(graph.arcs[side], graph.arcs[1 - side], graph.arc_weights, states) for side in (0, 1)]
    height = max(len(bounds) for *_, bounds in sides)
    levels = np.array([np.pad(bounds, (0, height - len(bounds)), "edge") for *_, bounds in sides], np.int32)
    # Whole cache lines, so that a warp's read takes one.
    rows = -(-int(levels.max()) // 64) * 64
    neighbours = np.zeros((2, BUNDLE, rows), np.int16 if rows <= 2**15 else np.int32)
    arc_weights = np.zeros(neighbours.shape, np.float32)
    for direction, (owners, others, weights, _) in enumerate(sides):
        places = direction, _ranks(owners), owners
        neighbours[places], arc_weights[places] = others, weights
    return (
        graph.pdfs.astype(np.int32),
        graph.state_weights.astype(np.float32),
        neighbours,
        arc_weights,
        levels,
    )


def _bundle(
    owners: Array, others: Array, weights: Array, states: int
) -> tuple[Array, Array, Array, list[int]]:
    """Arcs of which no row owns more than `BUNDLE`, and the bounds of each level of the rows that it adds.

    A state hands its excess to new rows, and takes an arc from each. Otherwise all threads would wait for the
    few states that have ten times the usual number of arcs.
    """
    bounds = [states]
    while (degrees := np.bincount(owners, minlength=bounds[-1])).max() > BUNDLE:
        enough = -(-np.maximum(degrees - BUNDLE, 0) // (BUNDLE - 1))
        added = np.minimum(enough, -(-degrees // BUNDLE))
        bundles, firsts = _ranks(owners) // BUNDLE, bounds[-1] + added.cumsum() - added
        moved = np.where(bundles < added[owners], firsts[owners] + bundles, owners)
        bounds.append(bounds[-1] + int(added.sum()))
        owners = np.concatenate([moved, np.repeat(np.arange(len(added)), added)])
        others = np.concatenate([others, np.arange(*bounds[-2:])])
        weights = np.concatenate([weights, np.ones(added.sum())])
    return owners, others, weights, bounds


def _ranks(keys: Array) -> Array:
    """How many equal keys come before each."""
    counts = np.bincount(keys)
    # numpy sorts up to 16 bits by radix, which is several times as fast.
    order = keys.astype(np.min_scalar_type(len(counts))).argsort(kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(keys)) - (counts.cumsum() - counts)[keys[order]]
    return ranks
