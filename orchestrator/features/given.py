"""What a Kaldi recipe gives beside its features: the statistics in `cmvn.scp`, and online i-vectors."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from orchestrator.corpus.kaldi_inputs import read_given
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import InputError, KorchError
from orchestrator.features.cmvn import Cmvn
from orchestrator.features.config import FeatureConfig
from orchestrator.features.extract import read_located, write_shard
from orchestrator.features.store import FeatureSet, gather
from orchestrator.kaldi.location import MatrixLocation
from orchestrator.tensors import Array, open_tensors, write_tensors

FORMAT_VERSION = 1

_INDEX = "given.safetensors"
_IVECTORS = "ivectors"
_SMALLEST_VARIANCE = 1e-20


def index_given(
    directory: Path,
    data: Path,
    utterances: Sequence[Utterance],
    ivector_dirs: Sequence[Path],
    config: FeatureConfig,
) -> list[Path]:
    """For a gathered directory, from the user's data directory."""
    given = read_given(data, utterances, ivector_dirs)
    # Without the user's statistics, those of the features are taken.
    statistics = given.statistics or read_given(directory, utterances, []).statistics
    return write_given(directory, utterances, statistics, given.ivectors, given.ivector_period, config)


def write_given(
    directory: Path,
    utterances: Sequence[Utterance],
    statistics: Mapping[str, str],
    ivectors: Mapping[str, str],
    period: int,
    config: FeatureConfig,
) -> list[Path]:
    """For a gathered directory. The mappings give the places of matrices, by speaker and by utterance."""
    features = FeatureSet(directory, "none")
    speakers, numbers = np.unique([each.speaker for each in utterances], return_inverse=True)
    moments = np.array(
        [_moments(speaker, statistics[speaker], features.dim) for speaker in speakers], np.float32
    )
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


def _moments(speaker: str, place: str, dim: int) -> NDArray[np.float64]:
    """[2, dim]: the mean, and 1 / the deviation."""
    location = MatrixLocation.parse(place)
    advice = "Run steps/compute_cmvn_stats.sh again."
    statistics = read_located(location, f"speaker {speaker}", advice)[1].astype(np.float64)
    if statistics.shape != (2, dim + 1) or not np.isfinite(statistics).all() or statistics[0, -1] < 1:
        problem = f"speaker {speaker} has no statistics of {dim}-dimensional features. {advice}"
        raise InputError(location.path, None, problem)
    mean, square = statistics[:, :-1] / statistics[0, -1]
    return np.array([mean, np.maximum(square - mean**2, _SMALLEST_VARIANCE) ** -0.5])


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
