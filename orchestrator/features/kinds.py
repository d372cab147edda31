"""Tells cepstra from mel energies of the same dimension, where no config says which they are."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from orchestrator.base.tensors import Array
from orchestrator.corpus.sampling import sample_of
from orchestrator.corpus.utterance import Utterance
from orchestrator.features.config import DEFAULTS, Kind
from orchestrator.features.extract import read_matrix
from orchestrator.kaldi.matrix import Matrix

KIND_NAMES: dict[Kind, str] = {"mfcc": "MFCCs", "fbank": "mel energies"}

_SAMPLED_UTTERANCES = 20
# The deviation of speech's cepstra falls with this power of their order.
_DECAY = -0.7
# To be told, a kind must misfit this much, in the logarithm of the deviations, and the other by this share.
_CLEAR_MISFIT, _CLEAR_SHARE = 0.5, 0.7


def kind_of(deviations: Array) -> Kind | None:
    """Mel energies all vary about alike, and cepstra as their lifter weights them. None if unclear."""
    # Either end may be the frame's energy.
    inner = deviations[1:-1]
    if not len(inner) or not (np.isfinite(inner) & (inner > 0)).all():
        return None
    orders, lifter = np.arange(1, len(inner) + 1), float(DEFAULTS["mfcc"]["cepstral-lifter"])
    cepstral = abs(1 + lifter / 2 * np.sin(np.pi * orders / lifter)) * orders**_DECAY
    fbank, mfcc = np.log(inner).std(), np.log(inner / cepstral).std()
    if max(fbank, mfcc) < _CLEAR_MISFIT or min(fbank, mfcc) > _CLEAR_SHARE * max(fbank, mfcc):
        return None
    return "fbank" if fbank < mfcc else "mfcc"


def sample_features(utterances: Sequence[Utterance]) -> list[Matrix]:
    """Some ready-made matrices, all of one dimension."""
    chosen = sample_of(utterances, _SAMPLED_UTTERANCES)
    matrices = list(filter(len, (read_matrix(each.features, each) for each in chosen if each.features)))
    return [each for each in matrices if each.shape[1] == matrices[0].shape[1]]


def deviations_of(matrices: Sequence[Matrix]) -> Array:
    """Within each matrix, so that speakers and levels do not count."""
    deviations: Array = np.concatenate([each - each.mean(0) for each in matrices]).std(0)
    return deviations


def kind_of_features(matrices: Sequence[Matrix]) -> Kind | None:
    return kind_of(deviations_of(matrices)) if matrices else None


def kind_of_model(description: Mapping[str, Any], tensors: Mapping[str, Array]) -> Kind | None:
    """A network begins by evening out the deviations of the features that it was trained on."""
    if "input_scale" in tensors:
        return kind_of(1 / tensors["input_scale"])
    # Without a bias, the LDA is a stand-in.
    if description.get("norm_vars") or "lda.bias" not in tensors or not tensors["lda.bias"].any():
        return None
    dim, frames = description["feature_dim"] - description["ivector_dim"], len(description["splice"])
    weights = tensors["lda.weight"][:, : frames * dim].reshape(-1, dim)
    with np.errstate(divide="ignore"):
        return kind_of(1 / np.linalg.norm(weights, axis=0))


def mismatch(trained: Kind | None, given: Kind | None) -> str | None:
    """The rest of a sentence about a model, if the two kinds are known to differ."""
    if not (trained and given) or trained == given:
        return None
    return f"was trained on {KIND_NAMES[trained]}, and these features are {KIND_NAMES[given]}"
