"""Statistics of speakers and of a whole set, from those of its utterances."""

from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

Cmvn = Literal["speaker", "utterance", "none"]
MODES: tuple[Cmvn, ...] = get_args(Cmvn)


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
    groups = {"speaker": speakers, "utterance": utterances, "none": whole_set}
    return np.array([groups[mode].variance_after_centring() for mode in MODES])
