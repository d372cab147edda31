"""Follows a text through a recording of any length, a window at a time.

A window's path counts up to an anchor: a run of words that goes on from the window before, or that fits
too well for chance. Where the path has gaps, the units that were heard are also looked up in the whole text.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np

from orchestrator.base.tensors import Array
from orchestrator.inference.alignment.frames import PAUSE, Frames, Outputs, joined
from orchestrator.inference.alignment.viterbi import (
    EXTRA_SPEECH_COST,
    MISSING_UNIT_COST,
    Found,
    Ways,
    best_path,
    fewest_frames,
)

_WINDOW_SECONDS, _UNSETTLED_SECONDS = 30, 3
# Fast speech has about 20 phones in a second.
_WINDOW_UNITS = 30 * _WINDOW_SECONDS
_ANCHOR_NATS, _SKIP_COST = 40.0, 20.0
_WINDOWS_KEPT = 2
_LONGEST_NGRAM, _MOST_HITS = 12, 100
_DRIFT_UNITS = 50
_HASH_FACTOR = np.uint64(1_000_003)


class Tracker:
    def __init__(self, words: Sequence[Ways], outputs: Outputs, step: float) -> None:
        self._words, self._outputs = words, outputs
        self._window, self._unsettled = round(_WINDOW_SECONDS / step), round(_UNSETTLED_SECONDS / step)
        self._places = np.cumsum([0, *(len(ways[0]) for ways in words)])
        """Where each word begins, counted in units."""

    def follow(self, pieces: Iterable[Frames]) -> tuple[list[Found], Frames]:
        """The words that were found, in order; and all the frames, without their scores."""
        found: list[Found] = []
        passed: list[Frames] = []
        source = iter(pieces)
        # They begin at frame `offset`. The window begins at `done`, and those before it may yet get words.
        frames, offset, done, is_on_track = self._outputs.no_frames(), 0, 0, True
        while True:
            while offset + len(frames.units) <= done + self._window and (piece := next(source, None)):
                frames = joined([frames, piece])
                passed.append(piece.without_scores())
            if not (left := offset + len(frames.units) - done):
                found += self._between(found, len(self._words), done, frames, offset)
                return _longest_in_order(found), joined(passed or [frames])
            window = frames.cut(slice(done - offset, done - offset + self._window))
            following, is_last = found[-1].word + 1 if found else 0, left <= self._window
            settled = self._settled(window, following, is_on_track, is_last)
            is_whole = settled and all(each.follows for each in settled)
            if not is_whole and (place := self._look_up(window, following)) is not None:
                settled = _better(settled, self._settled(window, place, False, is_last))
            for each in settled:
                found += self._between(found, each.word, done + each.first, frames, offset)
                found.append(each.later_by(done))
            if settled:
                is_on_track, done = True, found[-1].end
            else:
                cut = left if is_last else self._window // 2
                is_on_track &= bool(window.unexplained[:cut].sum() < EXTRA_SPEECH_COST)
                done += cut
            kept = max(found[-1].end if found else 0, done - _WINDOWS_KEPT * self._window, offset)
            frames, offset = frames.cut(slice(kept - offset, None)), kept

    def _between(self, found: list[Found], word: int, end: int, frames: Frames, offset: int) -> list[Found]:
        """The words from the last one found up to `word`. In noise, only their neighbours speak for them."""
        first, start = (found[-1].word + 1, found[-1].end) if found else (0, 0)
        if start < offset or not 0 < word - first <= end - start:
            return []
        words, outputs = self._words[first:word], self._outputs
        if sum(fewest_frames(each, outputs) for each in words) > end - start:
            return []
        path = best_path(words, frames.cut(slice(start - offset, end - offset)), outputs)
        units = sum(len(each.units) for each in path)
        if outputs.unit_cost - sum(each.gain for each in path) / units > MISSING_UNIT_COST:
            return []
        return [each.later_by(start)._replace(word=first + each.word) for each in path]

    def _settled(self, window: Frames, first: int, is_on_track: bool, is_last: bool) -> list[Found]:
        """From the word `first` on."""
        end = bisect_left(self._places, self._places[first] + _WINDOW_UNITS)
        ends_both = is_last and end >= len(self._words)
        path = best_path(
            self._words[first:end], window, self._outputs, skip_cost=_SKIP_COST, is_open=not ends_both
        )
        path = [each._replace(word=first + each.word) for each in path]
        if not is_last:
            path = [each for each in path if each.end <= self._window - self._unsettled]
        breaks = [place for place, each in enumerate(path) if not (place and each.follows)]
        anchors = [
            (start, stop)
            for start, stop in pairwise([*breaks, len(path)])
            if sum(each.gain for each in path[start:stop]) >= _ANCHOR_NATS
            or (is_on_track and path[start].word == first and (path[start].follows or ends_both))
            or (ends_both and path[stop - 1].word == len(self._words) - 1)
        ]
        if not anchors:
            return []
        # What follows a late gap is better judged in the next window, where more of it shows.
        stops = (stop for _, stop in anchors if 3 * path[stop - 1].end >= self._window)
        return path[0 if is_on_track else anchors[0][0] : next(stops, anchors[-1][1])]

    def _look_up(self, window: Frames, near: int) -> int | None:
        """A word that comes shortly before what the window's free path has most in common with."""
        order, hashes, places = self._index
        heard = _hashed(window.units[window.entries & (window.units != PAUSE)], order)
        bounds = zip(*(np.searchsorted(hashes, heard, side) for side in ("left", "right")), strict=True)
        hits = [
            places[low:high] - at for at, (low, high) in enumerate(bounds) if 0 < high - low <= _MOST_HITS
        ]
        if not hits:
            return None
        starts = np.sort(np.concatenate(hits))
        votes = np.searchsorted(starts, starts + _DRIFT_UNITS) - np.arange(len(starts))
        best = starts[votes == votes.max()]
        start = best[abs(best - self._places[near]).argmin()]
        return min(bisect_left(self._places, start - 2 * _DRIFT_UNITS), len(self._words) - 1)

    @cached_property
    def _index(self) -> tuple[int, Array, Array]:
        """The shortest n-grams of units that mostly occur once: their order, sorted hashes and places."""
        units = np.array([unit for ways in self._words for unit in ways[0]], int)
        for order in range(2, _LONGEST_NGRAM + 1):
            if 2 * len(np.unique(hashes := _hashed(units, order))) > len(hashes):
                break
        places = np.argsort(hashes, kind="stable")
        return order, hashes[places], places


def _better(near: list[Found], far: list[Found]) -> list[Found]:
    """A few words nearby may fit by chance, when the audio has gone on elsewhere in the text."""
    before = [each for each in near if far and each.end <= far[0].first]
    margin = sum(each.gain for each in far) - sum(each.gain for each in near[len(before) :])
    return before + far if far and (not near or margin >= _ANCHOR_NATS) else near


def _hashed(units: Array, order: int) -> Array:
    hashes = np.zeros(max(len(units) - order + 1, 0), np.uint64)
    for shift in range(order):
        hashes = hashes * _HASH_FACTOR + units[shift:][: len(hashes)].astype(np.uint64)
    return hashes


def _longest_in_order(found: Sequence[Found]) -> list[Found]:
    """A passage may be found twice, or too early, as when a preview quotes it. The later find wins a tie."""
    last_words: list[int] = []
    lengths = []
    for each in found:
        lengths.append(length := bisect_left(last_words, each.word))
        last_words[length : length + 1] = [each.word]
    kept: list[Found] = []
    for each, length in zip(reversed(found), reversed(lengths), strict=True):
        if length == len(last_words) - len(kept) - 1:
            kept.append(each)
    return kept[::-1]
