"""Words and phrases that are added to a finished graph, or made likelier in it.

Composing the graph again could take minutes. So they get a small graph of their own, which is entered from
the states where the language model has backed off to its unigrams, and leads back to those.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import kaldifst
import numpy as np

from orchestrator.base.files import read_record_or_empty, write_record
from orchestrator.base.tensors import Array
from orchestrator.decode.beam import fan_out, joined
from orchestrator.decode.graph import Topology, compose, write_fst
from orchestrator.decode.symbols import (
    EPSILON,
    FAVOURED_FILE,
    GRAPH_FILE,
    PIECES_FILE,
    WORDS_FILE,
    read_symbols,
    word_start_label,
)
from orchestrator.kaldi.hclg import Graph, map_graph

FORMAT_VERSION = 1

# Before its boost, an entry is as likely as one word in so many. A long list has to share.
_USUAL_RARITY, _RARITY_PER_ENTRY = 10_000, 50
MOST_WAYS = 32
# Between words, these come before the arcs that begin one: back-off, a pause, and the loop of the last unit.
_LEADING_ARCS = 5
# Above any label of a unit. The first two have a state of the topology added.
_ENTER, _LEAVE, _END = 1 << 28, 1 << 29, 1 << 30

Ways = Sequence[Sequence[int]]
"""The pronunciations of a word, in units that are counted from 1."""


def write_favouring(
    source: Path,
    directory: Path,
    phrases: Sequence[Sequence[str]],
    boost: float,
    ways: Mapping[str, Ways],
    units: int,
    topology: Topology | None,
) -> None:
    """Makes `directory` a graph directory like `source`, in which the phrases are `boost` times as likely.

    With no `topology`, it only favours the single words that the graph has.
    """
    words, graph = read_symbols(source / WORDS_FILE), map_graph(source / GRAPH_FILE)
    single = {phrase[0] for phrase in phrases if len(phrase) == 1}
    labels, bonus = [label for label, word in enumerate(words) if word in single], math.log(boost)
    graph = replace(graph, arcs=graph.arcs.copy())
    graph.arcs["cost"][np.isin(graph.arcs["output"], labels)] -= bonus
    added = sorted({word for phrase in phrases for word in phrase}) if topology else []
    more: list[Array] = []
    if topology:
        graph, _ = graph.sorted()
        np.add(outputs := graph.arcs["output"], len(added), out=outputs, where=outputs >= len(words))
        tree = _tree(phrases, ways, {word: label for label, word in enumerate(added, len(words))}, units)
        side, loops = _with_topology(tree, topology, directory / GRAPH_FILE)
        rarity = min(len(words) - 1 + len(phrases), _USUAL_RARITY + _RARITY_PER_ENTRY * len(phrases))
        # Rescoring leaves a piece its cost, so the way in has the empty one.
        empty_piece = len(words) + len(added) + 2 * units * (source / PIECES_FILE).exists()
        entry = empty_piece, math.log(rarity) - bonus
        states, more = _attached(graph, side, loops, len(topology.columns), entry)
        graph = replace(graph, states=states)
    with (directory / GRAPH_FILE).open("wb") as stream:
        stream.writelines(graph.encode(more))
    write_record(
        directory / FAVOURED_FILE, FORMAT_VERSION, {"added": added, "labels": labels, "bonus": bonus}
    )
    for path in source.iterdir():
        if not (directory / path.name).exists():
            (directory / path.name).symlink_to(path.absolute())


@dataclass(frozen=True)
class Favoured:
    added: Sequence[str] = ()
    """The words of the small graph. Their labels come between the graph's words and its pieces."""
    labels: Sequence[int] = ()
    """Of the graph's own words that get the `bonus`, in nats."""
    bonus: float = 0

    @staticmethod
    def read(directory: Path) -> "Favoured":
        return Favoured(**read_record_or_empty(directory / FAVOURED_FILE, FORMAT_VERSION))


def _tree(
    phrases: Iterable[Sequence[str]], ways: Mapping[str, Ways], labels: Mapping[str, int], units: int
) -> kaldifst.StdVectorFst:
    """From units to words. A word is named on the arc after its last, so that like beginnings share arcs."""
    fst = kaldifst.StdVectorFst()
    fst.start = fst.add_state()
    children: dict[tuple[int, int, int], int] = {}

    def child(state: int, token: int, output: int, target: int | None = None) -> int:
        if (state, token, output) not in children:
            children[state, token, output] = target = fst.add_state() if target is None else target
            fst.add_arc(state, kaldifst.StdArc(token, output, 0.0, target))
        return children[state, token, output]

    def spell(state: int, way: Sequence[int], output: int) -> int:
        state = child(state, word_start_label(way[0] + 1, units + 1), output)
        for unit in way[1:]:
            state = child(state, unit + 1, EPSILON)
        return state

    fst.set_final(final := fst.add_state(), 0.0)
    for phrase in phrases:
        states, output = [fst.start], EPSILON
        for word in phrase:
            states = [spell(state, way, output) for state in states for way in ways[word]][:MOST_WAYS]
            output = labels[word]
        for state in states:
            child(state, _END, output, final)
    return fst


def _with_topology(tree: kaldifst.StdVectorFst, topology: Topology, scratch: Path) -> tuple[Graph, list[int]]:
    """A graph that is entered and left in any state of the topology, and the label of each one's loop."""
    fst = topology.fst([])
    write_fst(scratch, fst)
    plain = map_graph(scratch)
    sources = np.arange(len(plain.states)).repeat(plain.states["arcs"])
    is_loop = (plain.arcs["target"] == sources) & (plain.arcs["output"] == EPSILON)
    loops = np.zeros(len(plain.states), int)
    loops[sources[is_loop]] = plain.arcs["input"][is_loop]
    fst.start, final = fst.add_state(), fst.add_state()
    fst.set_final(final, 0.0)
    for state in range(len(loops)):
        fst.add_arc(fst.start, kaldifst.StdArc(_ENTER + state, EPSILON, 0.0, state))
        fst.add_arc(state, kaldifst.StdArc(_LEAVE + state, _END, 0.0, final))
    write_fst(scratch, compose(fst, tree))
    side = map_graph(scratch)
    scratch.unlink()
    return side, loops.tolist()


def _attached(
    graph: Graph, side: Graph, loops: list[int], columns: int, entry: tuple[int, float]
) -> tuple[Array, list[Array]]:
    """The states of both, and the arcs that follow the graph's own. `entry` is an output label and a cost."""
    hubs, first_hub = _states_of_unigrams(graph, columns)
    arcs = side.arcs.copy()
    arcs["target"] += len(graph.states)
    entries = arcs[(arcs["input"] >= _ENTER) & (arcs["input"] < _LEAVE)]
    leaving = arcs["input"] >= _LEAVE
    arcs["target"][leaving] = np.take(
        [hubs.get(loop, first_hub) for loop in loops], arcs["input"][leaving] - _LEAVE
    )
    arcs["input"][arcs["input"] >= _ENTER] = EPSILON
    side = Graph.of(0, np.inf, side.states["arcs"], arcs).sorted()[0]
    states, more = side.states, [side.arcs]
    states["first_arc"] += len(graph.arcs)
    states, place = joined([graph.states, states]).copy(), len(graph.arcs) + len(arcs)
    # A state's arcs lie together, so those of each that gets one more move to the end.
    for label, target in entries[["input", "target"]].tolist():
        loop = loops[label - _ENTER]
        if (hub := hubs.pop(loop, None)) is not None:
            state = states[hub]
            more.append(np.array([(EPSILON, *entry, target)], arcs.dtype))
            more.append(graph.arcs[state["first_arc"] :][: state["arcs"]])
            state["first_arc"], state["arcs"] = place, state["arcs"] + 1
            state["epsilons"][0] += 1
            place += int(state["arcs"])
    return states, more


def _states_of_unigrams(graph: Graph, columns: int) -> tuple[dict[int, int], int]:
    """By the label of its loop, which tells the topology's state; and the one that a sentence begins with.

    A sentence can end in such a state, and no epsilon arc leads from it to another with the same loop.
    """

    def leading(states: Array) -> tuple[Array, Array, Array]:
        own = graph.states.take(states)
        rows, places = fan_out(own["first_arc"], np.minimum(own["arcs"], _LEADING_ARCS))
        arcs, loops = graph.arcs.take(places), np.zeros(len(states), int)
        is_loop = (arcs["target"] == states[rows]) & (arcs["input"] <= columns)
        loops[rows[is_loop]] = arcs["input"][is_loop]
        return loops, rows[arcs["input"] == EPSILON], arcs["target"][arcs["input"] == EPSILON]

    finals = np.flatnonzero(graph.states["final"] < np.inf)
    loops, rows, targets = leading(finals)
    backing_off = rows[leading(targets)[0] == loops[rows]]
    finals, loops = np.delete(finals, backing_off), np.delete(loops, backing_off)
    # In some states of a topology, such as a chain model's silence, no history backs off.
    is_alone = np.bincount(loops)[loops] == 1
    first = graph.start
    while len(shorter := leading(np.array([first]))[2]):
        first = int(shorter[0])
    hubs = dict(zip(loops[is_alone].tolist(), finals[is_alone].tolist(), strict=True))
    return hubs | {int(leading(np.array([first]))[0][0]): first}, first
