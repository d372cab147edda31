"""Where each unit begins and ends, to 10 ms.

A network marks a unit for a frame or two, anywhere near its sound, and gives the rest to blank or silence.
So Gaussians of the units are learnt from the very audio that is aligned, and each unit takes the frames
around its mark that suit it. They begin from the marks, or for a little audio as those of the model's
training speech. A unit that is seldom heard sounds like speech in general.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

import numpy as np

from orchestrator.base.tensors import Array
from orchestrator.inference.alignment.cepstra import DIM, SHIFT
from orchestrator.inference.alignment.frames import PAUSE

UNIT = np.dtype([("word", np.int32), ("unit", np.int32), ("start", float), ("end", float)])
"""With its word's place in the text, and its times in seconds."""
NO_WORD = -1

_MOST_STATES = 3
# At first the states of a unit share one Gaussian, or they would keep to wherever the marks have put them.
_TIED_PASSES, _PASSES = 4, 3
# In nats.
_PAUSE_COST = 5.0
# Of the way from the quietest frames to the marked ones. Below the first, a frame is at first taken for a
# pause. Below the second, a run of them always is.
_QUIET_SHARE, _SILENT_SHARE = 0.25, 0.1
_VARIANCE_FLOOR = 0.01
# The rest counts in frames.
_BATCH = 60_000
# With so much audio in hand, the training speech has lost half its weight.
_HALF_TRUST = 300
_PRIOR, _SLOPE = 20, 4
_SLACK, _SHORTEST_PAUSE, _LONGEST_CLOSURE = 6, 3, 15
_MARGIN, _LONG_PHRASE, _GOOD_CUT = 50, 1500, 30


class Refiner:
    """Gathers some minutes of speech at a time. `flush` changes the times in the arrays that were added."""

    def __init__(self, units: int, step: float, trained: Callable[[], Array | None] = lambda: None) -> None:
        """`step` is the network's frame, and so the least time that a unit may have.

        `trained` gives what another has `learnt` from the training speech. A full batch needs none.
        """
        self._states = int(np.clip(step / SHIFT + 1e-6, 1, _MOST_STATES))
        self._phrases: list[_Phrase] = []
        self._frames = 0
        self._trained = trained
        self.learnt = np.zeros((units * self._states, 4 * DIM + 1))
        """Models store it, so a change to its meaning needs a new format in `trained.py`."""

    @property
    def is_full(self) -> bool:
        return self._frames >= _BATCH

    def add(self, units: Array, cepstra: Iterable[Array]) -> None:
        blocks, held, offset = iter(cepstra), np.zeros((0, DIM), np.float32), 0
        _close_gaps(units)
        for rows, first, end in _phrases(units):
            while offset + len(held) < end and (block := next(blocks, None)) is not None:
                passed = int(np.clip(first - offset, 0, len(held)))
                held, offset = np.concatenate([held[passed:], block]), offset + passed
            if self.is_full:
                self.flush()
            if len(own := held[first - offset : end - offset]) > _SHORTEST_PAUSE:
                self._phrases.append(_Phrase(units[rows], own, first, self._states))
                self._frames += len(own)

    def flush(self) -> None:
        if not self._phrases:
            return
        if self.learnt.any():
            # What earlier batches have taught saves passes, and fades as the voices change.
            earlier = sums = self.learnt / 2
            opening = []
        elif not self.is_full and (trained := self._trained()) is not None:
            # It makes the first pass, and then gives way, since the voice or the microphone may be another.
            earlier, sums = trained * _HALF_TRUST / (_HALF_TRUST + self._frames), trained
            opening = [False]
        else:
            earlier, sums = self.learnt, self._statistics(self.learnt)
            opening = [True] * _TIED_PASSES
        for is_tied in opening + [False] * _PASSES:
            weights = self._gaussians(sums, is_tied)
            for phrase in self._phrases:
                phrase.realign(weights)
            sums = self._statistics(earlier)
        self.learnt, self._phrases, self._frames = sums, [], 0

    def _statistics(self, earlier: Array) -> Array:
        """For each state: the sums of the features, of their squares, and of 1."""
        sums = earlier.copy()
        for phrase in self._phrases:
            starts = np.flatnonzero(np.diff(phrase.labels, prepend=-2))
            labels = phrase.labels[starts]
            np.add.at(sums, labels[labels >= 0], np.add.reduceat(phrase.moments, starts)[labels >= 0])
        return sums

    def _gaussians(self, sums: Array, is_tied: bool) -> Array:
        """The weights that turn a frame's moments into each state's log-likelihood."""
        dim = sums.shape[1] // 2

        def mean(of: Array) -> Array:
            return np.asarray(of / np.maximum(of[..., -1:], 1e-9))

        speech = mean(sums[self._states :].sum(0))
        units = mean(sums.reshape(-1, self._states, sums.shape[1]).sum(1) + _PRIOR * speech)
        states = _PRIOR * np.repeat(units, self._states, 0) + (0 if is_tied else sums)
        states[PAUSE] = sums[PAUSE] + speech
        means, squares = np.split(mean(states)[:, :-1], 2, 1)
        floor = _VARIANCE_FLOOR * (speech[dim:-1] - speech[:dim] ** 2) + 1e-4
        variances = np.maximum(squares - means**2, floor)
        constant = -0.5 * (means**2 / variances + np.log(variances)).sum(1, keepdims=True)
        return np.hstack([means / variances, -0.5 / variances, constant]).astype(np.float32)


def _in_frames(units: Array) -> list[Array]:
    return [np.rint(units[name] / SHIFT).astype(int) for name in ("start", "end")]


def _begin_words(units: Array) -> Array:
    return np.asarray((np.diff(units["word"], prepend=NO_WORD) != 0) | (units["word"] == NO_WORD))


def _close_gaps(units: Array) -> None:
    """A network may mark a word's first or last unit on the far side of a pause. It rejoins the others."""
    gaps = units["start"] - np.roll(units["end"], 1)
    edges = np.append(np.flatnonzero(begins := _begin_words(units)), len(units))
    for row in np.flatnonzero(~begins & (gaps > _MARGIN * SHIFT)):
        first, end = edges[np.searchsorted(edges, row) - 1 :][:2]
        fewer, shift = (
            (units[first:row], gaps[row]) if row - first <= end - row else (units[row:end], -gaps[row])
        )
        fewer["start"] += shift
        fewer["end"] += shift


def _phrases(units: Array) -> Iterator[tuple[slice, int, int]]:
    """Runs of units that are aligned together, each with its first frame and the one after its last."""
    if not len(units):
        return
    (starts, ends), begins = _in_frames(units), _begin_words(units)
    gaps, cuts = np.concatenate([[2 * _MARGIN], starts[1:] - ends[:-1], [2 * _MARGIN]]), [0]
    for row in range(1, len(units)):
        length, gap = ends[row - 1] - starts[cuts[-1]], gaps[row]
        is_good = begins[row] and (length > 2 * _LONG_PHRASE or (length > _LONG_PHRASE and gap >= _GOOD_CUT))
        if gap > 2 * _MARGIN or is_good or length > 3 * _LONG_PHRASE:
            cuts.append(row)
    margins = np.minimum(gaps // 2, _MARGIN)
    for first, end in pairwise([*cuts, len(units)]):
        yield slice(first, end), max(starts[first] - margins[first], 0), ends[end - 1] + margins[end]


class _Phrase:
    def __init__(self, units: Array, cepstra: Array, offset: int, states: int) -> None:
        self._units, self._offset, count = units, offset, len(cepstra)
        starts, ends = (np.clip(each - offset, 0, count).tolist() for each in _in_frames(units))
        self.labels = np.full(count, -1)
        """The state of each frame, where it is known."""
        # Each state of the path, with the range of frames that it may take.
        self._steps: list[tuple[int, int, int]] = []
        around = zip(units["unit"].tolist(), starts, ends, [0, *ends], [*starts[1:], count], strict=False)
        for (unit, start, end, before, after), begins in zip(around, _begin_words(units), strict=True):
            self.labels[start:end] = states * unit + np.arange(end - start) * states // max(end - start, 1)
            reach = max(before - _SLACK, 0), min(after + _SLACK, count)
            if begins:
                self._steps.append((PAUSE, max(before - 2 * _SLACK, 0), reach[1]))
            self._steps += [(states * unit + state, *reach) for state in range(states)]
        self._steps.append((PAUSE, max(ends[-1] - 2 * _SLACK, 0), count))
        self._used, self._rows = np.unique([state for state, _, _ in self._steps], return_inverse=True)

        is_marked = self.labels >= 0
        centred = cepstra - cepstra[is_marked if is_marked.any() else slice(None)].mean(0)
        # The level runs from -1 in a pause to 0 in speech, whatever the gain and the noise.
        centred[:, 0] /= max(-np.percentile(centred[:, 0], 5), 1)
        self.labels[~is_marked & (centred[:, 0] < _QUIET_SHARE - 1)] = PAUSE
        is_low = ~is_marked & (centred[:, 0] < _SILENT_SHARE - 1)
        runs = np.cumsum(np.diff(is_low, prepend=False))
        self._is_silent = is_low & (np.bincount(runs)[runs] > _LONGEST_CLOSURE)
        padded = np.pad(centred, ((_SLOPE, _SLOPE), (0, 0)), "edge")
        slopes = sum(lag * padded[_SLOPE + lag :][:count] for lag in range(-_SLOPE, _SLOPE + 1))
        features = np.hstack([centred, slopes])
        self.moments = np.hstack([features, features**2, np.ones((count, 1), np.float32)])

    def realign(self, weights: Array) -> None:
        """Viterbi a state at a time, as each has few frames: `best` is the score of ending before a frame."""
        count = len(self.labels)
        sums = np.zeros((len(self._used), count + 1))
        scores = weights[self._used] @ self.moments.T
        # Or a stop's closure would learn one kind of silence better than the pause, which has them all.
        scores[PAUSE, self._is_silent] = scores[:, self._is_silent].max(0) + _PAUSE_COST
        np.cumsum(scores, 1, float, sums[:, 1:])
        nowhere = np.full(count + 1, -np.inf)
        best, trail = np.append(0, nowhere[1:]), []
        for (state, first, end), row in zip(self._steps, self._rows.tolist(), strict=True):
            own, least = sums[row, first : end + 1], 1 if state else _SHORTEST_PAUSE
            entering, before, best = best[first : end + 1] - own, best, nowhere.copy()
            best[first + least : end + 1] = np.maximum.accumulate(entering[:-least]) + own[least:]
            if state == PAUSE:
                best = np.maximum(best - _PAUSE_COST, before)
            trail.append((entering, least, (best == before)[first : end + 1].copy() if not state else None))
        if best[count] == -np.inf:
            return
        end, spans = count, []
        for (state, first, last), (entering, least, skipped) in zip(
            self._steps[::-1], trail[::-1], strict=True
        ):
            if skipped is None or (first <= end <= last and not skipped[end - first]):
                start = first + int(entering[: end - least - first + 1].argmax())
                self.labels[start:end] = state
                spans += [(start, end)] if state else []
                end = start
        seconds = (np.array(spans[::-1]).reshape(len(self._units), -1) + self._offset) * SHIFT
        self._units["start"], self._units["end"] = seconds[:, 0], seconds[:, -1]
