"""What a Kaldi recipe gives beside its features: the statistics in `cmvn.scp`, and online i-vectors."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from orchestrator.base.console import warn
from orchestrator.base.tensors import Array, open_tensors, write_tensors
from orchestrator.corpus.kaldi_inputs import Given, read_statistics
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import KorchError
from orchestrator.features.cmvn import Cmvn, Moments
from orchestrator.features.config import FeatureConfig
from orchestrator.features.extract import read_located, write_shard
from orchestrator.features.store import FeatureSet, gather
from orchestrator.kaldi.location import MatrixLocation

FORMAT_VERSION = 1

_INDEX = "given.safetensors"
_IVECTORS = "ivectors"
_SMALLEST_VARIANCE = 1e-20
# In deviations: how far statistics of the same frames may lie apart, as after compression; and those of other
# frames of the speaker, as in a subset of a data directory, which is more the fewer they are.
_SAME_FRAMES, _OTHER_FRAMES, _ONE_FRAME = 0.05, 0.3, 12
_CONSTANT_DEVIATION = 1e-3


def index_given(
    directory: Path, utterances: Sequence[Utterance], given: Given, config: FeatureConfig
) -> list[Path]:
    """For a gathered directory. The features' own statistics stand in for absent or unfit ones."""
    statistics, ivectors, period = given
    features = FeatureSet(directory, "none")
    speakers, numbers = np.unique([each.speaker for each in utterances], return_inverse=True)
    _, means, variances = own = _read_moments(speakers, read_statistics(directory, utterances), features.dim)
    if statistics:
        theirs = _read_moments(speakers, statistics, features.dim)
        fits = _fit(theirs, own)
        means[fits], variances[fits] = theirs.means[fits], theirs.variances[fits]
        if len(others := speakers[~fits]):
            warn(
                f"cmvn.scp has statistics of other features for {len(others):,} of {len(speakers):,} "
                f"speakers, such as {others[0]} at {statistics[others[0]]}, so korch computes their own. "
                "Before Kaldi decodes this data, run steps/compute_cmvn_stats.sh again."
            )
    moments = np.stack([means, np.maximum(variances, _SMALLEST_VARIANCE) ** -0.5], 1, dtype=np.float32)
    shutil.rmtree(directory / _IVECTORS, ignore_errors=True)
    written = []
    if ivectors:
        # They are indexed where they are, as ready-made features are.
        rows = [replace(each, features=ivectors[each.id]) for each in utterances]
        written = [
            *write_shard(rows, config, [1.0], directory / _IVECTORS, 0),
            *gather(directory / _IVECTORS, 1),
        ]
        _check_lengths(features, FeatureSet(directory / _IVECTORS, "none"), period)
    tensors: dict[str, Array] = {"speaker_numbers": numbers, "moments": moments}
    write_tensors(directory / _INDEX, FORMAT_VERSION, tensors, {"ivector_period": period if ivectors else 0})
    return [*written, directory / _INDEX]


def _read_moments(speakers: Array, places: Mapping[str, str], dim: int) -> Moments:
    """A speaker counts no frames if the matrix is not one of statistics in that dimension."""
    frames, means, variances = np.zeros(len(speakers)), *np.zeros((2, len(speakers), dim))
    for row, speaker in enumerate(speakers):
        location, advice = MatrixLocation.parse(places[speaker]), "Run steps/compute_cmvn_stats.sh again."
        sums = read_located(location, f"speaker {speaker}", advice)[1].astype(np.float64)
        if sums.shape == (2, dim + 1) and np.isfinite(sums).all() and sums[0, -1] >= 1:
            mean, square = sums[:, :-1] / sums[0, -1]
            frames[row], means[row], variances[row] = sums[0, -1], mean, square - mean**2
    return Moments(frames, means, variances)


def _fit(theirs: Moments, own: Moments) -> Array:
    """For each speaker, whether `theirs` can be statistics of the same features as `own`."""
    one, other = (np.sqrt(np.maximum(each.variances, _CONSTANT_DEVIATION**2)) for each in (theirs, own))
    gaps = np.maximum(abs(theirs.means - own.means) / one, abs(np.log(one / other)))
    # compute_cmvn_stats.sh --fake and --fake-dims write these, to leave a dimension as it is.
    gaps[(theirs.means == 0) & (theirs.variances == 1)] = 0
    fewest = np.minimum(theirs.frames, own.frames).clip(1)
    allowed = np.where(theirs.frames == own.frames, _SAME_FRAMES, _OTHER_FRAMES + _ONE_FRAME / fewest**0.5)
    distances = np.where(theirs.frames, gaps.max(1, initial=0) / allowed, np.inf)
    # One speaker's few utterances can be unusual, but not those of most speakers.
    fits: Array = ((distances <= 2) & (np.median(distances) <= 1)) | (own.frames == 0)
    return fits


def _check_lengths(features: FeatureSet, ivectors: FeatureSet, period: int) -> None:
    # The tolerance that Kaldi's scripts give paste-feats.
    wrong = (abs(ivectors.frames * period - features.frames) > period) | (
        ivectors.frames < features.frames.clip(max=1)
    )
    if wrong.any():
        row = int(wrong.argmax())
        raise KorchError(
            f"{features.ids[row]} has {features.frames[row]} frames, but {ivectors.frames[row]} i-vectors, "
            f"one for every {period}; {wrong.sum()} utterances are like that. Extract the i-vectors again."
        )


class GivenFeatures(FeatureSet):
    """As Kaldi's apply-cmvn leaves them, each frame followed by its i-vector."""

    def __init__(self, directory: Path, cmvn: Cmvn, norm_vars: bool) -> None:
        super().__init__(directory, cmvn)
        self._norm_vars = norm_vars
        self._given, fields = open_tensors(directory / _INDEX, FORMAT_VERSION)
        self._period = fields["ivector_period"]
        self._ivectors = FeatureSet(directory / _IVECTORS, "none") if self._period else None
        self.ivector_dim = self._ivectors.dim if self._ivectors else 0
        self.dim += self.ivector_dim

    def read_into(self, position: int, out: NDArray[np.float32]) -> None:
        plain_dim = self.dim - self.ivector_dim
        super().read_into(position, out[:, :plain_dim])
        if self._ivectors is not None and len(out):
            ivectors, period = self._ivectors[position], self._period
            whole = min(len(out) // period, len(ivectors))
            out[: whole * period].reshape(whole, period, self.dim)[..., plain_dim:] = ivectors[:whole, None]
            out[whole * period :, plain_dim:] = ivectors[min(whole, len(ivectors) - 1)]

    def _speaker_cmvn(self, position: int) -> tuple[NDArray[np.float32], NDArray[np.float32] | None]:
        mean, scale = self._given["moments"][self._given["speaker_numbers"][position]]
        return mean, scale if self._norm_vars else None


def open_features(directory: Path, cmvn: Cmvn, norm_vars: bool | None) -> FeatureSet:
    """A model that has no `norm_vars` uses korch's own statistics."""
    return FeatureSet(directory, cmvn) if norm_vars is None else GivenFeatures(directory, cmvn, norm_vars)
