"""Finds the same recording in two sets, whatever its codec, rate, gain, padding or cut.

Each frame gets a key from the rough course of the spectrum around it. Keys that two utterances share at one
lag make a candidate. The spectrum's fine detail decides, since no speaker repeats that.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import islice

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from orchestrator.base.tensors import Array
from orchestrator.features.config import DEFAULTS, Kind

# Of the shorter utterance. Neighbouring segments often share a margin.
LEAST_SHARED = 0.5

# The mel bands that a copy at half the rate still has.
_LOWER_BANDS, _FEWEST_BANDS = 0.7, 13
_LARGEST_LOGARITHM = 1000
# A key has a bit for each shape across the bands and each course in time.
_KEY_FRAMES, _KEY_SHAPES, _KEY_COURSES = 20, 8, 4
# Keys also agree by chance, but then those around them differ in about half their bits.
_NEIGHBOURS, _MOST_WRONG_BITS = np.array([-24, -12, 12, 24]), 9
# These bound the work for each frame, however repetitive the corpus.
_MOST_PLACES_OF_A_KEY, _FRAMES_FOR_A_CANDIDATE = 16, 25
# 52 dB. Further below the loudest frame there is only padding and dither.
_AUDIBLE_RANGE = 12
# With fewer bands or values than these there is less detail, which must be more alike.
_LEAST_LIKENESS, _USUAL_BANDS, _AMPLE_VALUES = 0.35, 28, 1400


class CopyFinder:
    """Holds 20 bytes for each frame of one set. Other sets stream past."""

    def __init__(self, read: Callable[[int], Array], count: int, kind: Kind | None) -> None:
        """`read` gives an utterance's features by its position."""
        self._read, self._kind = read, kind
        keys = [_keys(_bands(read(position), kind)) for position in range(count)]
        sizes = [len(each) for each in keys]
        self._starts = np.cumsum([0, *sizes])
        self._owners = np.repeat(np.arange(count, dtype=np.int32), sizes)
        self._keys = np.concatenate([np.empty(0, np.uint32), *keys])
        self._places = np.argsort(self._keys, kind="stable")
        self._sorted = self._keys[self._places]

    def find(self, others: Iterable[Array]) -> dict[int, int]:
        """For each utterance that has a copy among `others`, the position of the first."""
        found: dict[int, int] = {}
        for position, features in enumerate(others):
            theirs = _bands(features, self._kind)
            for own, lag in self._candidates(_keys(theirs)):
                if own not in found and _is_copy(theirs, _bands(self._read(own), self._kind), lag):
                    found[own] = position
        return found

    def _candidates(self, keys: Array) -> Iterator[tuple[int, int]]:
        """Utterances, the likeliest first, each with the frame at which the other would begin in it."""
        first, end = (np.searchsorted(self._sorted, keys, side) for side in ("left", "right"))
        frames, ranks = np.nonzero(np.arange(_MOST_PLACES_OF_A_KEY) < (end - first)[:, None])
        places = self._places[first[frames] + ranks]
        owners = self._owners[places]
        starts, ends = self._starts[owners], self._starts[owners + 1]
        there, here = frames[:, None] + _NEIGHBOURS, places[:, None] + _NEIGHBOURS
        inside = (there >= 0) & (there < len(keys)) & (here >= starts[:, None]) & (here < ends[:, None])
        wrong = np.bitwise_count(keys[there * inside] ^ self._keys[here * inside]) * inside
        kept = wrong.sum(1) <= _MOST_WRONG_BITS * inside.sum(1)
        votes = Counter(zip(owners[kept].tolist(), (places - starts - frames)[kept].tolist(), strict=True))
        lags: dict[int, int] = {}
        for (own, lag), _ in votes.most_common():
            lags.setdefault(own, lag)
        return islice(lags.items(), 2 + len(keys) // _FRAMES_FOR_A_CANDIDATE)


@cache
def _cosines(size: int, count: int) -> Array:
    return np.cos(np.pi / size * np.outer(np.arange(size) + 0.5, np.arange(count)), dtype=np.float32)


# Each sums to 0, so that a gain or a filter changes no key.
_COURSES = np.diff(
    np.hanning(_KEY_FRAMES + 1).astype(np.float32)[:, None] * _cosines(_KEY_FRAMES + 1, _KEY_COURSES), axis=0
)


def _bands(features: Array, kind: Kind | None) -> Array:
    """Log mel energies, or as near as the features come."""
    dim = features.shape[1]
    if features.max(initial=0) > _LARGEST_LOGARITHM:
        features = np.log(np.maximum(features, 1))
    elif kind == "mfcc":
        lifter = float(DEFAULTS["mfcc"]["cepstral-lifter"])
        weights = np.sqrt(dim / 2) * (1 + lifter / 2 * np.sin(np.pi * np.arange(dim) / lifter))
        weights[0] *= np.sqrt(2)
        features = features @ (_cosines(dim, dim) / weights).T.astype(np.float32)
    return features[:, : max(_FEWEST_BANDS, round(_LOWER_BANDS * dim))]


def _keys(bands: Array) -> Array:
    if len(bands) < _KEY_FRAMES or bands.shape[1] < _KEY_SHAPES:
        return np.empty(0, np.uint32)
    shapes = bands @ _cosines(bands.shape[1], _KEY_SHAPES)
    signs = sliding_window_view(shapes, _KEY_FRAMES, axis=0) @ _COURSES > 0
    return np.packbits(signs.reshape(len(signs), -1), axis=1).view(np.uint32)[:, 0]


def _is_copy(one: Array, other: Array, lag: int) -> bool:
    """A delay need not be whole frames, so `other` is also tried between its frames."""
    start, end = max(0, 1 - lag), min(len(one), len(other) - lag - 1)
    if end - start < max(_KEY_FRAMES, LEAST_SHARED * min(len(one), len(other))):
        return False
    before, at, after = (other[start + lag + step : end + lag + step] for step in (-1, 0, 1))
    ours, theirs = _detail(one[start:end]), _detail(np.stack([at, at + before, at + after]))
    levels = np.stack([one[start:end].mean(1), at.mean(1)])[:, 2:-2]
    audible = np.flatnonzero((levels > levels.max(1, keepdims=True) - _AUDIBLE_RANGE).all(0))
    if len(audible) < _KEY_FRAMES - 4:
        return False
    likeness = np.vecdot(theirs, ours)[:, audible[levels[0, audible].argsort()]]
    # A synthetic voice does repeat its loud sounds rather well, but not the noise between them.
    whole, quiet = likeness.mean(1), likeness[:, : len(audible) // 3].mean(1)
    least = _LEAST_LIKENESS * max(1, _USUAL_BANDS / one.shape[1]) ** 0.6
    least *= max(1, _AMPLE_VALUES / one.shape[1] / len(audible)) ** 0.3
    return bool(((np.minimum(whole, quiet) > least) | (whole > (1 + least) / 2)).any())


def _detail(bands: Array) -> Array:
    """What is not smooth across the bands or in time, with a length of 1 in each frame."""
    rough = np.diff(bands, 2)
    rough = rough[..., 2:-2, :] - (rough[..., 4:, :] + rough[..., :-4, :]) / 2
    detail: Array = rough / np.sqrt(np.vecdot(rough, rough) + 1e-6)[..., None]
    return detail
