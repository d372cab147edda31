"""The network's scores by unit, and the best path through them that ignores the text.

That free path is the yardstick for how well a word fits, and what stands in for speech that has no text.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from orchestrator.base.tensors import Array
from orchestrator.decode.symbols import phone_of
from orchestrator.runtime.packing import PDFS_PER_UNIT
from orchestrator.units import SILENCE_NAME, WORD_END

PAUSE = 0
"""The unit of CTC's blank, and of a chain model's silence."""

_SCORE_FLOOR = -50.0
# A unit of running text takes about this share of the nats that a uniform choice would.
_ENTROPY_SHARE = 0.6


class Frames(NamedTuple):
    """Each field has a row for each output frame."""

    scores: Array
    """[frame, unit, first frame or later one]. After the model's units comes one that reads the free path."""
    units: Array
    """Of the free path."""
    entries: Array
    """Where that begins a unit."""
    unexplained: Array
    """By how many nats it beats a pause."""
    seconds: Array
    """When the frame begins."""

    @property
    def free(self) -> Array:
        return self.scores[:, -1, 0]

    def without_scores(self) -> "Frames":
        """Small enough to keep for a whole recording."""
        return self._replace(scores=np.empty((len(self.units), 0, 0), np.float32))

    def cut(self, rows: slice) -> "Frames":
        return Frames(*(field[rows] for field in self))


def joined(parts: Sequence[Frames]) -> Frames:
    return Frames(*map(np.concatenate, zip(*parts, strict=True)))


class Outputs:
    """What the columns of a network's scores stand for."""

    def __init__(self, units: Sequence[str], pdfs: Sequence[str] = ()) -> None:
        """A chain model names its `pdfs`. A unit then has the best score of its biphones."""
        self.names = [SILENCE_NAME, *units]
        self.has_blank = not pdfs
        self.columns = len(pdfs or self.names)
        self.any_speech = len(self.names)
        """The unit that reads the free path."""
        self.unit_cost = _ENTROPY_SHARE * math.log(len(self.names))
        self.soundless = np.isin([*self.names, ""], [SILENCE_NAME, WORD_END])
        numbers = {name: unit for unit, name in enumerate(self.names)}
        owners = np.array([numbers[phone_of(pdf)] for pdf in pdfs[::PDFS_PER_UNIT]], int)
        self._order = np.argsort(owners, kind="stable")
        self._firsts = np.searchsorted(owners[self._order], np.arange(len(self.names)))

    def frames(self, outputs: Array, seconds: Array) -> Frames:
        scores = np.empty((len(outputs), len(self.names) + 1, PDFS_PER_UNIT), np.float32)
        if self.has_blank:
            scores[:, :-1] = np.maximum(outputs, _SCORE_FLOOR)[:, :, None]
        else:
            biphones = outputs.reshape(len(outputs), len(self._order), PDFS_PER_UNIT)[:, self._order]
            scores[:, :-1] = np.maximum.reduceat(biphones, self._firsts, 1)
        units, entries = self._free_path(scores[:, :-1])
        free = scores[np.arange(len(scores)), units, 1 - entries]
        scores[:, -1] = (free - self.unit_cost * (entries & (units != PAUSE)))[:, None]
        return Frames(scores, units, entries, scores[:, -1, 0] - scores[:, PAUSE].max(1), seconds)

    def no_frames(self) -> Frames:
        return self.frames(np.zeros((0, self.columns)), np.zeros(0))

    def _free_path(self, scores: Array) -> tuple[Array, Array]:
        first, later = scores[:, :, 0] - self.unit_cost, scores[:, :, 1]
        first[:, PAUSE] += self.unit_cost
        entered, leaders = np.empty(first.shape, bool), []
        totals, best = np.full(len(self.names), -np.inf), np.float64(0)
        for frame in range(len(scores)):
            entering, staying = first[frame] + best, totals + later[frame]
            np.greater(entering, staying, out=entered[frame])
            totals = np.maximum(entering, staying)
            leaders.append(totals.argmax())
            best = totals[leaders[-1]]
        units, entries = np.array(leaders, np.int16), np.ones(len(scores) + 1, bool)
        for frame in reversed(range(len(scores))):
            if not entries[frame + 1]:
                units[frame] = units[frame + 1]
            entries[frame] = entered[frame, units[frame]]
        return units, entries[:-1]
