"""The paths that a search has kept, and the best of them under any weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from orchestrator.base.tensors import Array

SENTENCE_END_LABEL = -1
LINK = np.dtype(
    [
        ("source", "<i4"),
        ("target", "<i4"),
        ("layer", "<i4"),
        ("arc", "<u4"),
        ("input", "<i4"),
        ("output", "<i4"),
        ("is_word", "?"),
        ("utterance", "u1"),
        ("frame", "<i4"),
        ("acoustic", "<f4"),
        ("trailing", "<f4"),
        ("graph", "<f8"),
    ],
    align=True,
)
"""An arc of the graph as it was taken in one frame. Its costs are in nats, before any weight.

`trailing` is how far the best path through it was behind the best of all, as the search weighed them.
"""


@dataclass(frozen=True)
class Lattice:
    """Of several utterances. Each starts in one of the first nodes, and ends in one of the last.

    The links are in the order of their layers. All links into a node are in one layer, and those out of it
    are in later ones. The link into an utterance's end has the output `SENTENCE_END_LABEL`.
    """

    utterances: int
    nodes: int
    links: Array

    def layers(self) -> list[Array]:
        return [self.links[rows] for rows in self._layer_rows()]

    def best_paths(self, lm_weights: Sequence[float], penalties: Sequence[float]) -> list[list[Array]]:
        """For each utterance, and each weight with its penalty: the links of the cheapest path."""
        settings, columns = np.array([lm_weights, penalties], float), np.arange(len(lm_weights))
        costs = np.full((self.nodes, len(columns)), np.inf)
        costs[: self.utterances] = 0
        for layer in self.layers():
            arriving = costs.take(layer["source"], 0) + weighed(layer[:, None], *settings)
            cells = layer["target"][:, None] * np.int64(len(columns)) + columns
            np.minimum.at(costs.reshape(-1), cells.reshape(-1), arriving.reshape(-1))
        by_setting = (
            self._traced(costs[:, column], weighed(self.links, *settings[:, column])) for column in columns
        )
        return [list(paths) for paths in zip(*by_setting, strict=True)]

    def posteriors(self, costs: Array) -> Array:
        """For each link, the share of its utterance's paths that take it, given the links' `costs`."""
        before, after = self._totals(-costs, np.logaddexp), self._totals(-costs, np.logaddexp, backwards=True)
        sources, targets, owners = (self.links[name] for name in ("source", "target", "utterance"))
        return np.asarray(np.exp(before[sources] - costs + after[targets] - after[owners]))

    def detours(self, costs: Array) -> Array:
        """For each link, how much more the best way on through it costs than the best from its source."""
        after = self._totals(-costs, np.maximum, backwards=True)
        with np.errstate(invalid="ignore"):
            detours = after[self.links["source"]] - (after[self.links["target"]] - costs)
        return np.where(np.isnan(detours), np.inf, detours)

    def _totals(self, scores: Array, combine: np.ufunc, *, backwards: bool = False) -> Array:
        """For each node, over the ways to it from the start, or from it to the end."""
        step = -1 if backwards else 1
        known, new = (self.links[name].astype(np.intp) for name in ("source", "target")[::step])
        totals = np.full(self.nodes, -np.inf)
        totals[::step][: self.utterances] = 0
        for rows in self._layer_rows()[::step]:
            combine.at(totals, new[rows], totals[known[rows]] + scores[rows])
        return totals

    def _layer_rows(self) -> list[slice]:
        edges = np.flatnonzero(np.diff(self.links["layer"], prepend=-1, append=-1)).tolist()
        return [slice(start, end) for start, end in pairwise(edges)]

    def _traced(self, node_costs: Array, link_costs: Array) -> list[Array]:
        sources, targets = self.links["source"], self.links["target"]
        best = np.flatnonzero(node_costs[sources] + link_costs == node_costs[targets])
        into = np.full(self.nodes, -1)
        np.maximum.at(into, targets[best], best)
        paths = []
        for node in range(self.nodes - self.utterances, self.nodes):
            path = []
            while (link := into.item(node)) >= 0:
                path.append(link)
                node = sources.item(link)
            paths.append(self.links.take(path[::-1]))
        return paths


def weighed(links: Array, lm_weight: Array | np.float64, penalty: Array | np.float64) -> Array:
    """In double precision, which keeps the cost that settles a tie of homophones in an utterance of hours."""
    return np.asarray(links["acoustic"] + lm_weight * links["graph"] + penalty * links["is_word"])
