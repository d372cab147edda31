"""The best path of a row of words through the frames.

Before each word, and after the last, is a junction. It leads to the word's pronunciations, and to a pause and
to speech with no text, both of which lead back to it. Unlike the decoder's search this one prunes nothing, as
a wrong transcript trails far behind and still needs its path.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from orchestrator.base.tensors import Array
from orchestrator.inference.alignment.frames import PAUSE, Frames, Outputs

Ways = Sequence[tuple[int, ...]]
"""The units of each way to say a word."""

# In nats: to begin speech that has no text.
EXTRA_SPEECH_COST = 10.0
MISSING_UNIT_COST = 6.0
"""Words that trail the free path by more than this for each unit were hardly said."""
# These settle ties, in favour of a pause and of the nearer word.
_FREE_FRAME_COST, _SKIPPED_WORD_COST = 0.01, 0.001


class Found(NamedTuple):
    word: int
    """Its place in the text."""
    units: list[tuple[int, int, int]]
    """Each with its first frame and the one after its last."""
    gain: float
    """By how many nats it beats the free path."""
    follows: bool
    """Whether only a pause lies between it and the word before, or the start."""

    @property
    def first(self) -> int:
        return self.units[0][1]

    @property
    def end(self) -> int:
        return self.units[-1][2]

    def later_by(self, frames: int) -> "Found":
        return self._replace(units=[(unit, first + frames, end + frames) for unit, first, end in self.units])


class _Graph:
    """A row of scores has the states, then the junctions."""

    def __init__(self, words: Sequence[Ways], outputs: Outputs) -> None:
        # A state's unit, its word or -1, and two places that it is entered from. Junction j is ~j here.
        states: list[tuple[int, int, int, int]] = []
        exits: list[int] = []
        self.bounds = [0]
        """The states that lead to junction j are `exits[bounds[j] : bounds[j + 1]]`."""
        for word, ways in enumerate([*words, ()]):
            for unit in (PAUSE, outputs.any_speech):
                exits.append(len(states))
                states.append((unit, -1, ~word, ~word))
            self.bounds.append(len(exits))
            for way in ways:
                last, last_unit = ~word, None
                for unit in way:
                    sources = last, last
                    if outputs.has_blank and last >= 0:
                        states.append((PAUSE, word, last, last))
                        sources = last + 1, last + (unit == last_unit)
                    last, last_unit = len(states), unit
                    states.append((unit, word, *sources))
                exits.append(last)
        self.units, self.words, *both = np.array(states).T
        self.sources = [np.where(each < 0, len(states) + ~each, each) for each in both]
        self.exits = np.array(exits)
        self.is_extra = (self.units == outputs.any_speech) & (self.words < 0)


def best_path(
    words: Sequence[Ways],
    frames: Frames,
    outputs: Outputs,
    *,
    skip_cost: float | None = None,
    is_open: bool = False,
) -> list[Found]:
    """An open path may stop anywhere.

    `skip_cost` is for passing over any number of words. Without one, the frames must be enough for all.
    """
    graph = _Graph(words, outputs)
    first, later = (np.take(frames.scores[:, :, part], graph.units, 1) for part in (0, 1))
    first -= np.float32(EXTRA_SPEECH_COST) * graph.is_extra
    later[:, graph.units == outputs.any_speech] -= _FREE_FRAME_COST
    table = _forward(graph, first, later, skip_cost)
    states, entries = _trace(graph, table, first, later, is_open)
    scores = frames.scores[np.arange(len(states)), graph.units[states], 1 - entries]
    gains = np.append(0, np.cumsum(scores - frames.free, dtype=float)).tolist()
    starts = np.flatnonzero(entries).tolist()
    found: list[Found] = []
    expected = 0
    for start, end, state in zip(starts, [*starts[1:], len(states)], states[starts].tolist(), strict=True):
        word, unit = int(graph.words[state]), int(graph.units[state])
        if graph.is_extra[state]:
            expected = -1
        elif word >= 0:
            if not found or found[-1].word != word:
                found.append(Found(word, [], 0.0, word == expected))
            if unit != PAUSE:
                found[-1].units.append((unit, start, end))
            found[-1] = found[-1]._replace(gain=found[-1].gain + gains[end] - gains[start])
            expected = word + 1
    stops_within_word = len(states) and states[-1] not in graph.exits
    return found[:-1] if stops_within_word else found


def _forward(graph: _Graph, first: Array, later: Array, skip_cost: float | None) -> Array:
    """Row t has the best scores after t frames."""
    count, firsts = len(graph.units), np.array(graph.bounds[:-1])
    table = np.empty((len(first) + 1, count + len(firsts)), np.float32)
    slope = _SKIPPED_WORD_COST * np.arange(len(firsts), dtype=np.float32)
    table[0], table[0, count] = -np.inf, 0
    one, other = graph.sources
    for frame, row in enumerate(table):
        states, junctions = row[:count], row[count:]
        if frame:
            before = table[frame - 1]
            entering = np.maximum(before.take(one), before.take(other))
            np.maximum(entering + first[frame - 1], before[:count] + later[frame - 1], out=states)
            np.maximum.reduceat(states.take(graph.exits), firsts, out=junctions)
        if skip_cost:
            skipping = np.maximum.accumulate(junctions + slope) - slope - skip_cost
            np.maximum(junctions, skipping, out=junctions)
    return table


def _trace(graph: _Graph, table: Array, first: Array, later: Array, is_open: bool) -> tuple[Array, Array]:
    """The state of each frame, and whether the path enters it there."""
    count, (one, other) = len(graph.units), graph.sources
    states, entries = np.empty(len(first), int), np.empty(len(first), bool)
    slope = _SKIPPED_WORD_COST * np.arange(len(graph.bounds) - 1)

    def exit_into(junction: int, row: Array) -> int:
        exits = graph.exits[graph.bounds[junction] : graph.bounds[junction + 1]]
        state = int(exits[row[exits].argmax()])
        if row[state] == row[count + junction]:
            return state
        return exit_into(int((row[count:] + slope)[:junction].argmax()), row)

    place = int(table[-1, :count].argmax()) if is_open else table.shape[1] - 1
    for frame in reversed(range(len(first))):
        state = states[frame] = place if place < count else exit_into(place - count, table[frame + 1])
        row = table[frame]
        source = one[state] if row[one[state]] >= row[other[state]] else other[state]
        entries[frame] = row[source] + first[frame, state] > row[state] + later[frame, state]
        place = source if entries[frame] else state
    return states, entries


def fewest_frames(ways: Ways, outputs: Outputs) -> int:
    repeats = (sum(map(int.__eq__, way, way[1:])) if outputs.has_blank else 0 for way in ways)
    return min(len(way) + count for way, count in zip(ways, repeats, strict=True))
