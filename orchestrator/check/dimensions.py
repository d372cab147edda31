"""Whether one network can read all sets. A test set would show otherwise only after the training."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from orchestrator.check.places import SoundPlaces
from orchestrator.corpus.audio import AudioReader
from orchestrator.corpus.problems import Problems
from orchestrator.corpus.sampling import sample_of
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import InputError
from orchestrator.experiment.model_file import read_model
from orchestrator.experiment.paths import TRAIN
from orchestrator.features.config import FeatureConfig, Kind
from orchestrator.features.extract import matrix_shape, read_matrix
from orchestrator.features.kinds import (
    KIND_NAMES,
    deviations_of,
    kind_of_features,
    kind_of_model,
    mismatch,
    sample_features,
)
from orchestrator.kaldi.matrix import Matrix
from orchestrator.recipe.init_model import network_file
from orchestrator.recipe.resolve import ResolvedOptions

_KIND, _ADVICE = "unlike-features", "Give a feats.scp of the same kind to all of the data, or to none."
_COMPUTED_AGAIN, _COMPUTED = 5, 20
_MOST_FRAMES_APART = 2
# In deviations: how far one utterance's features may lie from those that its audio gives, over all dimensions
# and in any one; and how far the means and the deviations of two sets of one corpus lie apart.
_USUAL_ERROR, _WORST_ERROR = 0.1, 0.25
_LIKE_SETS = 0.25

_Set = Sequence[Utterance]


class _Fault(NamedTuple):
    message: str
    is_guess: bool
    """It rests on how the values are spread, so it yields to the user's word."""


def check_dimensions(
    sets: Mapping[str, _Set], options: ResolvedOptions, config: FeatureConfig, problems: Problems
) -> None:
    places = SoundPlaces()
    dims = {name: _dimension(utterances[0], config) for name, utterances in sets.items() if utterances}
    for name, dim in dims.items():
        first = sets[name][0]
        if odd := next((each for each in sets[name] if bool(each.features) != bool(first.features)), None):
            ready, heard = (first, odd) if first.features else (odd, first)
            problem = f"{heard.id} has only audio, and {ready.id} of the same set has ready-made features."
            problems.error(_KIND, *places.of_clip(heard), f"{problem} {_ADVICE}")
        elif dim and dims.get(TRAIN) and dim != dims[TRAIN]:
            problem = (
                f"the {name} set has features of {dim} dimensions, and the training data of {dims[TRAIN]}."
            )
            is_mixed = bool(first.features) != bool(sets[TRAIN][0].features)
            problems.error(
                _KIND, *places.of_clip(first), f"{problem} {_name_config() if is_mixed else _ADVICE}"
            )
        elif dim and dims.get(TRAIN):
            # The check of the sound reports what cannot be read.
            with suppress(InputError):
                if name == TRAIN:
                    fault = _unlike_init_model(sets[name], options, config)
                else:
                    fault = _find_other_kind(sets, name, options, config)
                if fault:
                    stated = options.feature_config and "feature_type" in options.chosen
                    report = problems.warn if fault.is_guess and stated else problems.error
                    report(_KIND, *places.of_clip(first), fault.message)


def _name_config(kind: str = "KIND") -> str:
    return (
        f"Name the config that made the feats.scp, with feature_type={kind} feature_config=FILE. "
        "Or give a feats.scp to all of the data, or to none."
    )


def _dimension(utterance: Utterance, config: FeatureConfig) -> int:
    """0 if it is not known. The check of the sound reports a matrix that cannot be read."""
    try:
        return matrix_shape(utterance.features, utterance)[1] if utterance.features else config.dim
    except InputError:
        return 0


def _unlike_init_model(train: _Set, options: ResolvedOptions, config: FeatureConfig) -> _Fault | None:
    ready = bool(train[0].features)
    # Two configs have been compared already.
    if not (start := options.starts_from) or (not ready and (start.features or not config.logarithmic)):
        return None
    if start.features:
        trained: Kind | None = start.features.kind
    else:
        trained = kind_of_model(start.description, read_model(network_file(start.path)).tensors)
    if not (unlike := mismatch(trained, kind_of_features(sample_features(train)) if ready else config.kind)):
        return None
    problem = (
        f"it seems that init_model={start.path} {unlike}. Give the features that it was trained on, with "
        f"feature_type={trained} feature_config=FILE. If these are they, name their own kind and config so."
    )
    return _Fault(problem, True)


def _find_other_kind(
    sets: Mapping[str, _Set], name: str, options: ResolvedOptions, config: FeatureConfig
) -> _Fault | None:
    samples = {each: sample_features(sets[each]) for each in (TRAIN, name) if sets[each][0].features}
    kinds = {each: kind_of_features(sample) for each, sample in samples.items()}
    if len(samples) != 1:
        trained, other = kinds.get(TRAIN), kinds.get(name)
        if not (trained and other) or trained == other:
            return None
        problem = f"the {name} set has {KIND_NAMES[other]}, and the training data {KIND_NAMES[trained]}."
        advice = "If one config made both, name it with feature_type=KIND feature_config=FILE."
        return _Fault(f"{problem} {_ADVICE} {advice}", True)

    ((ready, sample),) = samples.items()
    heard, kind = TRAIN if ready == name else name, kinds[ready]
    if (same := _is_computed_by(config, sets[ready], options.cmvn != "none")) or not sample:
        return None
    if kind and kind != config.kind and config.logarithmic:
        doubt = f"holds {KIND_NAMES[kind]}"
    elif same is not None:
        doubt = "is not what that gives for its own audio"
    elif options.feature_config or _are_alike(sample, _compute(config, sample_of(sets[heard], _COMPUTED))):
        return None
    else:
        doubt = "looks unlike them, and has no audio to compare with"
    problem = (
        f"the {heard} set's audio would get {config.dim} {KIND_NAMES[config.kind]} by the feature config, "
        f"but the {ready} set's feats.scp {doubt}. {_name_config(kind or config.kind)}"
    )
    return _Fault(problem, same is None)


def _compute(config: FeatureConfig, utterances: _Set, seed: str = "") -> list[Matrix]:
    reader, computer = AudioReader(int(config["channel"])), config.computer()
    return [computer.compute(reader.read(each).resampled(config.sample_rate), seed) for each in utterances]


def _is_computed_by(config: FeatureConfig, utterances: _Set, centred: bool) -> bool | None:
    """None if the audio behind the ready-made features is not at hand."""
    errors = []
    for each in sample_of(utterances, _COMPUTED_AGAIN):
        with suppress(InputError):
            (ours,), (again,) = _compute(config, [each]), _compute(config, [each], "another dither")
            if not (each.features and len(ours) and len(theirs := read_matrix(each.features, each))):
                continue
            if abs(len(theirs) - len(ours)) > _MOST_FRAMES_APART or theirs.shape[1] != config.dim:
                errors.append((np.inf, np.inf))
                continue
            gaps = theirs[: len(ours)] - ours[: len(theirs)]
            gaps -= np.median(gaps, 0) if centred else 0
            error = (np.median(abs(gaps), 0) - np.median(abs(again - ours), 0)) / _deviations([ours])
            errors.append((error.mean(), error.max()))
    return bool((np.median(errors, 0) <= (_USUAL_ERROR, _WORST_ERROR)).all()) if errors else None


def _are_alike(ready: Sequence[Matrix], computed: Sequence[Matrix]) -> bool:
    if not (computed := list(filter(len, computed))):
        return False
    one, other = _deviations(ready), _deviations(computed)
    shift = np.concatenate(ready).mean(0) - np.concatenate(computed).mean(0)
    return all(np.sqrt(np.square(gaps).mean()) <= _LIKE_SETS for gaps in (shift / one, np.log(one / other)))


def _deviations(matrices: Sequence[Matrix]) -> Matrix:
    return np.maximum(deviations_of(matrices), 1e-3)
