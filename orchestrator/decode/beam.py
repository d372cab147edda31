"""Viterbi beam search, which gives a lattice. Each step is a few array operations on all of a frame's paths.

A token is a state of the graph that an utterance has reached in a frame. A frame's tokens come in layers:
those that arcs with a label lead to, then those that one epsilon arc leads on to, and so on.
Several utterances go side by side, which spreads numpy's overhead. They have no effect on each other.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from orchestrator.base.tensors import Array
from orchestrator.decode.lattice import LINK, SENTENCE_END_LABEL, Lattice
from orchestrator.errors import KorchError
from orchestrator.kaldi.hclg import Graph

MOST_UTTERANCES = 64
# Kaldi's default: so many paths are kept even outside the beam.
_MIN_ACTIVE = 20
# An unsure network leaves thousands of links a frame within any useful lattice beam.
_MOST_LINKS_PER_FRAME = 300
# After so many more steps the dead ends are cleared away, so that a long utterance needs little memory.
_UNPRUNED_STEPS = 4_000_000
_LONGEST_EPSILON_RUN = 1000

_STEP = np.dtype([("source", "<i4"), ("target", "<i4"), ("arc", "<u4"), ("owner", "<i4"), ("slack", "<f4")])
"""From token to token, by their numbers in their frames. `slack` is its cost above the target's best step."""


class Limits(NamedTuple):
    """The costs are on the graph's scale."""

    beam: float
    max_active: int
    lattice_beam: float


class _Tokens(NamedTuple):
    owners: Array
    """The number of each one's utterance."""
    states: Array
    costs: Array


@dataclass
class _Frame:
    tokens: int = 0
    layers: list[Array] = field(default_factory=list)
    """The sources of the first are in the frame before."""
    endings: list[Array] = field(default_factory=list)
    """Steps out of the graph. Their `arc` holds the bits of the final cost."""


class BeamSearch:
    def __init__(
        self,
        graph: Graph,
        words: int,
        costs: Sequence[Array],
        lm_weight: float,
        penalty: float,
        limits: Limits,
    ) -> None:
        """`costs` are [frame, input label], for each utterance. Outputs up to `words` pay the `penalty`."""
        self._graph, self._words, self._limits = graph, words, limits
        self._penalty = np.float32(penalty / lm_weight)
        self._lengths = np.array([len(each) for each in costs])
        self._labels = costs[0].shape[1]
        self._offsets = (np.cumsum(self._lengths) - self._lengths) * self._labels
        self._acoustic = np.concatenate(costs).reshape(-1)
        # The graph's weights are fixed, so every other cost is divided by the LM weight.
        self._scaled = self._acoustic / np.float32(lm_weight)
        self._frames: list[_Frame] = []

    def run(self) -> Lattice:
        count, last = len(self._lengths), int(self._lengths.max())
        self._frames = [_Frame(count, [np.empty(0, _STEP)])]
        starts = self._graph.states.take([self._graph.start] * count)
        tokens = _Tokens(np.arange(count), starts, np.zeros(count, np.float32))
        cutoffs = np.full(count, self._limits.beam, np.float32)
        unpruned, settled, pruned = 0, 0, 0
        for time in range(last + 1):
            tokens = self._follow_epsilons(tokens, cutoffs)
            for owner in np.flatnonzero(self._lengths == time).tolist():
                self._end(tokens, owner)
            if time == last:
                break
            if (unpruned := unpruned + sum(map(len, self._frames[-1].layers))) > _UNPRUNED_STEPS:
                # The newest frames lose little, so each stretch gets a second turn.
                self._prune(settled, np.zeros(self._frames[-1].tokens, np.float32))
                unpruned, settled, pruned = 0, pruned, time
            tokens, cutoffs = self._read_frame(tokens, time)
        return self._lattice(self._prune(0, np.full(self._frames[-1].tokens, np.inf, np.float32)))

    def tokens_per_frame(self) -> float:
        return sum(frame.tokens for frame in self._frames) / int((self._lengths + 1).sum())

    def _read_frame(self, tokens: _Tokens, time: int) -> tuple[_Tokens, Array]:
        """Also gives each utterance's cutoff."""
        order = np.argsort(tokens.owners.astype(np.uint8), kind="stable")
        owners, states = tokens.owners.take(order), tokens.states.take(order)
        epsilons = states["epsilons"][:, 0]
        counts = (states["arcs"] - epsilons) * (self._lengths > time).take(owners)
        sources, places = fan_out(states["first_arc"] + epsilons, counts)
        arcs = self._graph.arcs.take(places)
        edges = sources.searchsorted(owners.searchsorted(np.arange(len(self._lengths) + 1)))
        sizes = edges[1:] - edges[:-1]
        cells = (self._offsets + time * self._labels).repeat(sizes)
        cells += arcs["input"]
        costs = tokens.costs.take(order).take(sources)
        costs += arcs["cost"]
        costs += self._scaled.take(cells)
        kept, cutoffs = self._within_limits(costs, edges.tolist())
        sources = sources.take(kept)
        self._frames.append(_Frame())
        steps = order.take(sources), places.take(kept), arcs.take(kept)
        return self._add_layer(owners.take(sources), *steps, costs.take(kept)), cutoffs

    def _within_limits(self, costs: Array, edges: list[int]) -> tuple[Array, Array]:
        """Which paths go on, and the cutoffs. `costs` are made relative to each utterance's best."""
        beam, most, _ = self._limits
        least = min(_MIN_ACTIVE, most)
        kept, cutoffs = [np.empty(0, int)], np.full(len(edges) - 1, beam, np.float32)
        for owner, (start, end) in enumerate(pairwise(edges)):
            if start == end:
                continue
            own = costs[start:end]
            own -= own[own.argmin()]
            inside = (own <= beam).nonzero()[0]
            if len(inside) > most:
                near = own.take(inside)
                cutoffs[owner] = cutoff = np.partition(near, most - 1)[most - 1]
                better, tied = (inside.compress(each) for each in (near < cutoff, near == cutoff))
                inside = np.concatenate([better, tied[: most - len(better)]])
            elif len(inside) < min(least, end - start):
                inside = own.argsort(kind="stable")[:least]
                cutoffs[owner] = own[inside[-1]]
            kept.append(inside + start)
        return np.concatenate(kept), cutoffs

    def _follow_epsilons(self, tokens: _Tokens, cutoffs: Array) -> _Tokens:
        """All of the frame's tokens, given its first layer."""
        layers, frame = [tokens], self._frames[-1]
        while len(leaving := tokens.states["epsilons"][:, 0].nonzero()[0]):
            if len(layers) > _LONGEST_EPSILON_RUN:
                raise KorchError("the graph has a loop of arcs that read no frame. Make it without one.")
            states = tokens.states.take(leaving)
            sources, places = fan_out(states["first_arc"], states["epsilons"][:, 0])
            sources, arcs = leaving.take(sources), self._graph.arcs.take(places)
            owners, costs = tokens.owners.take(sources), tokens.costs.take(sources) + arcs["cost"]
            if not len(kept := (costs <= cutoffs.take(owners)).nonzero()[0]):
                break
            sources += frame.tokens - len(tokens.costs)
            tokens = self._add_layer(*(each.take(kept) for each in (owners, sources, places, arcs, costs)))
            layers.append(tokens)
        if len(layers) == 1:
            return tokens
        return _Tokens(*map(joined, zip(*layers, strict=True)))

    def _add_layer(self, owners: Array, sources: Array, places: Array, arcs: Array, costs: Array) -> _Tokens:
        """Steps into the same state meet in one token."""
        frame, states = self._frames[-1], len(self._graph.states)
        if self._penalty:
            costs += self._penalty * self._is_word(arcs["output"])
        keys, targets = distinct(owners * states + arcs["target"])
        best = np.full(len(keys), np.inf, np.float32)
        np.minimum.at(best, targets, costs)
        steps = np.empty(len(costs), _STEP)
        steps["source"], steps["target"], steps["arc"] = sources, targets + frame.tokens, places
        steps["owner"], steps["slack"] = owners, costs - best.take(targets)
        frame.layers.append(steps)
        frame.tokens += len(keys)
        owners = keys // states
        return _Tokens(owners, self._graph.states.take(keys - owners * states), best)

    def _is_word(self, outputs: Array) -> Array:
        return (outputs > 0) & (outputs <= self._words)

    def _end(self, tokens: _Tokens, owner: int) -> None:
        """If no path has reached the end of a sentence, each may end where it is."""
        own = np.flatnonzero(tokens.owners == owner)
        finals = tokens.states["final"][own]
        if (is_final := finals < np.inf).any():
            own, finals = own[is_final], finals[is_final]
        else:
            finals[:] = 0
        costs = tokens.costs[own] + finals
        steps = np.zeros(len(own), _STEP)
        steps["source"], steps["arc"], steps["owner"] = own, finals.view(np.uint32), owner
        steps["slack"] = costs - costs.min(initial=np.inf)
        self._frames[-1].endings.append(steps)

    def _prune(self, first: int, behind: Array) -> list[Array]:
        """Drops the steps that trail the best path by more than the lattice beam, from frame `first` on.

        `behind` says how far the last frame's tokens trail. The result says so of the steps that stay.
        """
        trailing = []

        def keep(steps: Array, by: Array, of_sources: Array) -> Array:
            kept = (by <= self._limits.lattice_beam).nonzero()[0]
            steps, by = steps.take(kept), by.take(kept)
            np.minimum.at(of_sources, steps["source"], by)
            trailing.append(by)
            return steps

        for time in reversed(range(first, len(self._frames))):
            frame, before = self._frames[time], np.full(self._frames[time - 1].tokens, np.inf, np.float32)
            for place, steps in reversed(list(enumerate(frame.endings))):
                frame.endings[place] = keep(steps, steps["slack"], behind)
            for place, steps in reversed(list(enumerate(frame.layers))):
                by = behind.take(steps["target"]) + steps["slack"]
                frame.layers[place] = keep(steps, by, behind if place else before)
            behind = before
        return trailing[::-1]

    def _lattice(self, trailing: list[Array]) -> Lattice:
        count = len(self._lengths)
        layers = [steps for frame in self._frames for steps in (*frame.layers, *frame.endings)]
        kinds = [
            (time, place == 0, place >= len(frame.layers))
            for time, frame in enumerate(self._frames)
            for place in range(len(frame.layers) + len(frame.endings))
        ]
        steps, numbers = joined(layers), np.arange(len(layers)).repeat(list(map(len, layers)))
        behind = np.concatenate(trailing)
        kept = self._within_size(steps["owner"], behind)
        steps, numbers = steps.take(kept), numbers.take(kept)
        times, reads, ends = np.array(kinds).T[:, numbers]
        ends = ends.astype(bool)
        firsts = np.cumsum([0, *(frame.tokens for frame in self._frames)])
        sources = firsts[times - reads] + steps["source"]
        targets = np.where(ends, firsts[-1] + steps["owner"], firsts[times] + steps["target"])
        outer = np.concatenate([np.arange(count), firsts[-1] + np.arange(count)])
        nodes, renumbered = distinct(np.concatenate([sources, targets, outer]))

        links = np.zeros(len(steps), LINK)
        links["source"], links["target"] = renumbered[: 2 * len(steps)].reshape(2, -1)
        links["layer"], links["arc"] = numbers, np.where(ends, 0, steps["arc"])
        links["trailing"], links["utterance"], links["frame"] = behind.take(kept), steps["owner"], times
        arcs = self._graph.arcs.take(links["arc"])
        links["input"] = arcs["input"] * reads
        links["output"] = np.where(ends, SENTENCE_END_LABEL, arcs["output"])
        links["is_word"] = self._is_word(links["output"])
        links["graph"] = np.where(ends, steps["arc"].view(np.float32), arcs["cost"])
        cells = self._offsets[steps["owner"]] + (times - 1) * self._labels + arcs["input"]
        links["acoustic"][reads > 0] = self._acoustic[cells[reads > 0]]
        return Lattice(count, len(nodes), links)

    def _within_size(self, owners: Array, trailing: Array) -> Array:
        """Narrows the lattice beam of the utterances that have too many links."""
        allowed, beams = self._lengths * _MOST_LINKS_PER_FRAME, np.full(len(self._lengths), np.inf)
        for owner in np.flatnonzero(np.bincount(owners, minlength=len(beams)) > allowed):
            beams[owner] = np.partition(trailing[owners == owner], allowed[owner])[allowed[owner]]
        return np.flatnonzero(trailing <= beams[owners])


def fan_out(firsts: Array, counts: Array) -> tuple[Array, Array]:
    """For each item of these ranges: the number of its range, and the item."""
    counts = counts.astype(np.intp)
    ranges = np.arange(len(counts)).repeat(counts)
    items = (firsts + counts - counts.cumsum()).take(ranges)
    items += np.arange(len(items))
    return ranges, items


def distinct(keys: Array) -> tuple[Array, Array]:
    """As `np.unique` with its inverse. Sorting numbers is several times as fast as finding their order."""
    bits = len(keys).bit_length()
    packed = keys << bits
    packed |= np.arange(len(keys))
    packed.sort()
    keys = packed >> bits
    is_new = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=is_new[1:])
    inverse = np.empty(len(keys), np.intp)
    inverse[packed & ((1 << bits) - 1)] = is_new.cumsum() - 1
    return keys.compress(is_new), inverse


def joined(records: Sequence[Array]) -> Array:
    """`np.concatenate` copies records field by field."""
    return np.frombuffer(b"".join(each.view(np.uint8).data for each in records), records[0].dtype)
