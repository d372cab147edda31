"""Statistics of speakers and of a whole set, from those of its utterances; and the sliding mean."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Cmvn = Literal["speaker", "utterance", "sliding", "none"]
# A window is all of most utterances, so their variance stands in for that around the sliding mean.
VARIANCE_ROWS: dict[Cmvn, int] = {"speaker": 0, "utterance": 1, "sliding": 1, "none": 2}

# That of apply-cmvn-sliding.
WINDOW_FRAMES = 600


class Moments(NamedTuple):
    """Of groups of frames: `frames` is [groups], and the others are [groups, dim]."""

    frames: NDArray[np.number]
    means: NDArray[np.floating]
    variances: NDArray[np.floating]

    def pooled(self, groups: NDArray[np.intp], count: int) -> "Moments":
        """The moments of `count` larger groups, where row i joins `groups[i]`."""
        frames = np.bincount(groups, self.frames.astype(np.float64), count)
        shares = self.frames / np.maximum(frames, 1)[groups]
        means = np.empty((count, self.means.shape[1]))
        variances = np.empty_like(means)
        # A column at a time, to spare a double-precision copy of a million rows.
        for column in range(means.shape[1]):
            means[:, column] = np.bincount(groups, shares * self.means[:, column], count)
            spread = self.variances[:, column] + (self.means[:, column] - means[groups, column]) ** 2
            variances[:, column] = np.bincount(groups, shares * spread, count)
        return Moments(frames, means, variances)

    def variance_after_centring(self) -> NDArray[np.float64]:
        """[dim], of all frames once each group has lost its own mean."""
        shares = self.frames / max(self.frames.sum(), 1)
        return np.array([np.sum(shares * column) for column in self.variances.T], np.float64)

    def as_kaldi_stats(self, group: int) -> NDArray[np.float64]:
        """[2, dim + 1]: the sums and the count, over the sums of squares and 0."""
        frames, mean, variance = self.frames[group], self.means[group], self.variances[group]
        return np.array([[*(frames * mean), frames], [*(frames * (variance + mean**2)), 0]], np.float64)


def variances_by_mode(utterances: Moments, speakers: Moments) -> NDArray[np.float64]:
    whole_set = speakers.pooled(np.zeros(len(speakers.frames), np.intp), 1)
    return np.array([groups.variance_after_centring() for groups in (speakers, utterances, whole_set)])


def subtract_sliding_mean(features: NDArray[np.float32]) -> None:
    """As `apply-cmvn-sliding --center=true`: near an end, the window stops moving and keeps its length."""
    window = min(len(features), WINDOW_FRAMES)
    sums = np.zeros((len(features) + 1, features.shape[1]))
    np.cumsum(features, 0, np.float64, sums[1:])
    starts = np.clip(np.arange(len(features)) - window // 2, 0, len(features) - window)
    features -= ((sums[window:] - sums[:-window]) / window).astype(np.float32)[starts]
