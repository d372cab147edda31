"""Where a recording of any length has speech.

Speech is what rises above the floor for a moment. Whatever stays level for longer is the floor, however loud,
so no threshold depends on the recording's gain or its noise.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from orchestrator.base.tensors import Array
from orchestrator.corpus.audio import Audio

# A vowel shows in the low bands, and a quiet consonant only in the high ones.
_BAND_EDGES_HZ = (100, 700, 1600, 3400, 8000)
_FRAME_SECONDS = 0.02
_RISE_DB = 8
# The rest counts in frames.
_SMOOTHED, _STEADY = 3, 75
_DROPOUT, _PHRASE_GAP, _PAUSE, _MARGIN = 4, 8, 25, 5
# Clips for training have this much silence within them, and at their ends.
_CLIP_PAUSE, _CLIP_EDGE = 50, 75
_CLIP_PHRASE = 50
_SHORTEST_CUT, _LONGEST_PIECE, _CUT_WIDTH = 750, 1500, 15
# A click is shorter than a word. A breath is as long as one, and rises less.
_CLICK, _BREATH, _BREATH_DB = 12, 30, 25


class Phrase(NamedTuple):
    start_seconds: float
    """Within its stretch. It lasts until the next begins."""
    seconds: float
    """Of sound above the floor."""
    levels: Array
    """[band]: the mean of that sound, in dB."""
    faint: bool
    """Whether its stretch has too little speech to tell a voice by, as a click or a breath has."""


class Stretch(NamedTuple):
    start_seconds: float
    audio: Audio
    phrases: list[Phrase]


def find_speech(blocks: Iterable[Audio]) -> Iterator[Stretch]:
    """Stretches of up to 30 s, without the pauses between them. A clip with no long one stays whole."""
    samples, rate, done = np.zeros(0, np.float32), 1.0, 0
    for block in blocks:
        samples, rate = np.concatenate([samples, block.samples]), block.rate
        while len(samples) > (_LONGEST_PIECE + 2 * _STEADY) * _frame_size(rate):
            window = _Window(Audio(samples, rate), done)
            spans, rest = window.settled_spans()
            yield from map(window.stretch, spans)
            samples, done = samples[rest * window.size :], done + rest * window.size
    if len(samples):
        window = _Window(Audio(samples, rate), done)
        yield from map(window.stretch, window.last_spans())


def is_clip(blocks: Iterable[Audio]) -> bool:
    """Whether `find_speech` leaves it whole. It reads no more than it takes to tell."""
    samples, rate = np.zeros(0, np.float32), 1.0
    for block in blocks:
        samples, rate = np.concatenate([samples, block.samples]), block.rate
        if len(samples) > _LONGEST_PIECE * _frame_size(rate):
            return False
    return bool(len(samples)) and _Window(Audio(samples, rate), 0).is_clip()


_Span = tuple[int, int]


class _Window:
    """The part of a recording that begins `offset` samples into it. A span is a range of its frames."""

    def __init__(self, audio: Audio, offset: int) -> None:
        self._audio, self._offset, self.size = audio, offset, _frame_size(audio.rate)
        frames = np.pad(audio.samples, (0, -len(audio.samples) % self.size), "symmetric")
        frames = frames.reshape(-1, self.size)
        self._dead = np.ptp(frames, axis=1) == 0
        self._powers = _band_powers(frames, audio.rate)
        self._levels = 10 * np.log10(_windows(self._powers, _SMOOTHED).mean(-1))
        self._rise = (self._levels - _floor(self._levels)).max(1)
        self._active = self._rise > _RISE_DB

    def settled_spans(self) -> tuple[list[_Span], int]:
        """Those that later audio cannot change, and the frame to go on from."""
        horizon, spans = len(self._active) - _STEADY, self._spans()
        settled = [span for span in spans if span[1] <= horizon]
        rest = spans[len(settled)][0] if len(settled) < len(spans) else horizon
        # Some of the pause stays, to show the floor.
        return settled, max(rest - _PAUSE, settled[-1][1] if settled else 0)

    def is_clip(self) -> bool:
        runs, count = _runs(self._active, _CLIP_PAUSE), len(self._active)
        first, end = runs[0] if runs else (0, 0)
        is_short = not self._offset and count <= _LONGEST_PIECE
        return is_short and len(runs) <= 1 and max(first, count - end) <= _CLIP_EDGE

    def last_spans(self) -> list[_Span]:
        return [(0, len(self._active))] if self.is_clip() else self._spans()

    def stretch(self, span: _Span) -> Stretch:
        first, end = span
        runs = [(first + start, first + stop) for start, stop in _runs(self._active[first:end], _PHRASE_GAP)]
        clear = [run for run in runs if not self._is_faint(slice(*run))]
        if not self._offset and span == (0, len(self._active)):
            # A clip is most likely of one voice, and a word or two are too little to show another.
            clear = [run for run in clear if self._active[slice(*run)].sum() >= _CLIP_PHRASE]
        starts = [first, *((one[1] + other[0]) // 2 for one, other in pairwise(clear))]
        step, phrases = self.size / self._audio.rate, []
        for start, run in zip(starts, clear or [span], strict=True):
            levels = self._levels[slice(*run)]
            levels = levels[self._active[slice(*run)]] if clear else levels
            phrases.append(Phrase((start - first) * step, len(levels) * step, levels.mean(0), not clear))
        audio = self._audio._replace(samples=self._audio.samples[first * self.size : end * self.size])
        return Stretch((self._offset + first * self.size) / audio.rate, audio, phrases)

    def _is_faint(self, run: slice) -> bool:
        return bool(self._active[run].sum() <= (_BREATH if self._rise[run].max() < _BREATH_DB else _CLICK))

    def _spans(self) -> list[_Span]:
        heard = np.zeros_like(self._active)
        for first, end in _runs(self._active, _PAUSE):
            heard[max(first - _MARGIN, 0) : end + _MARGIN] = True
        spans = []
        # Digital silence is like nothing that a microphone gives, so even a little of it is a pause.
        for first, end in _runs(heard & ~self._dead, _DROPOUT):
            while end - first > _LONGEST_PIECE:
                power = self._powers[first + _SHORTEST_CUT : first + _LONGEST_PIECE].sum(1)
                cut = first + _SHORTEST_CUT + int(_windows(power, _CUT_WIDTH).sum(-1).argmin())
                spans.append((first, cut))
                first = cut
            spans.append((first, end))
        return [span for span in spans if self._active[slice(*span)].any()]


def _frame_size(rate: float) -> int:
    return max(round(_FRAME_SECONDS * rate), 1)


def _band_powers(frames: Array, rate: float) -> Array:
    """[frame, band]. It includes noise of one step of 16 bits, below which nothing counts as sound."""
    size = frames.shape[1]
    taper = np.hanning(size + 2)[1:-1].astype(np.float32)
    spectrum = np.abs(np.fft.rfft((frames - frames.mean(1, keepdims=True)) * taper, norm="forward"))
    band = np.digitize(np.fft.rfftfreq(size, 1 / rate), _BAND_EDGES_HZ)
    members = band[:, None] == np.arange(1, len(_BAND_EDGES_HZ))
    powers: Array = np.square(spectrum * size) @ members / np.square(taper).sum() + members.sum(0).clip(1)
    return powers


def _windows(values: Array, width: int) -> Array:
    """The `width` rows around each row, along a new last axis."""
    rows = np.arange(-(width // 2), len(values) + width // 2).clip(0, len(values) - 1)
    return sliding_window_view(values[rows], width, axis=0)


def _floor(levels: Array) -> Array:
    """For each frame and band, the highest level that is kept up for `_STEADY` frames around it."""
    width = min(_STEADY, len(levels))
    lows = sliding_window_view(levels, width, axis=0).min(-1)
    padded = np.pad(lows, ((width - 1, width - 1), (0, 0)), "edge")
    floor: Array = sliding_window_view(padded, width, axis=0).max(-1)
    return floor


def _runs(active: Array, gap: int) -> list[_Span]:
    """The spans of active frames, where it takes `gap` others in a row to end one."""
    frames = np.flatnonzero(active)
    runs = np.split(frames, np.flatnonzero(np.diff(frames) > gap) + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]
