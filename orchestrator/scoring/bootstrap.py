"""How far a WER might be off on other utterances like these (Bisani and Ney, ICASSP 2004)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from orchestrator.scoring.alignment import ErrorCounts

_REPLICATIONS = 10_000
_AT_ONCE = 100
_PERCENTILES = 2.5, 97.5

Interval = tuple[float, float]


@dataclass(frozen=True)
class Comparison:
    """Of the second system with the first, on the same draws of utterances."""

    interval: Interval
    """Of the second's WER less the first's."""
    second_is_better: float
    """The share of draws."""

    @property
    def is_significant(self) -> bool:
        return self.interval[0] > 0 or self.interval[1] < 0


def wer_interval(utterances: Sequence[ErrorCounts]) -> Interval:
    return _interval(_resampled_rates([(each.errors, each.words) for each in utterances]))


def compare(first: Sequence[ErrorCounts], second: Sequence[ErrorCounts]) -> Comparison:
    pairs = zip(first, second, strict=True)
    differences = _resampled_rates([(other.errors - one.errors, one.words) for one, other in pairs])
    return Comparison(_interval(differences), float(np.mean(differences < 0)))


def _resampled_rates(errors_and_words: Sequence[tuple[int, int]]) -> NDArray[np.float64]:
    # Utterances with equal counts are drawn as one kind, so the time hardly grows with the corpus.
    kinds, sizes = np.unique(errors_and_words, axis=0, return_counts=True)
    random, total = np.random.default_rng(0), sizes.sum()
    draws = (random.multinomial(total, sizes / total, _AT_ONCE) for _ in range(_REPLICATIONS // _AT_ONCE))
    errors, words = np.concatenate([drawn @ kinds for drawn in draws]).T
    # A draw of empty references only counts as one word long.
    return np.asarray(100 * errors / np.maximum(words, 1))


def _interval(rates: NDArray[np.float64]) -> Interval:
    low, high = np.percentile(rates, _PERCENTILES)
    return float(low), float(high)
