"""Fits the options that nobody has chosen to the training speech."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from orchestrator.corpus.audio import estimate_seconds
from orchestrator.corpus.sampling import sampled_sum
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import InputError
from orchestrator.features.config import FeatureConfig
from orchestrator.features.extract import matrix_shape
from orchestrator.options import default_of, show
from orchestrator.recipe.fitted import (
    FILTERBANK_CONV_CHANNELS,
    RAMP,
    RATES,
    fitted_defaults,
    fitted_to_ramp,
)
from orchestrator.recipe.kept import Defaults
from orchestrator.recipe.resolve import ResolvedOptions
from orchestrator.registry import OBJECTIVES


@dataclass(frozen=True)
class Fit:
    options: ResolvedOptions
    defaults: Defaults
    fresh: tuple[str, ...] = ()
    """The options that this run has fitted. Training starts from the beginning if there are any."""
    hours: float = 0.0

    def describe(self) -> str:
        amounts = {"hours": self.hours, "minutes": 60 * self.hours, "seconds": 3600 * self.hours}
        unit = next((unit for unit, amount in amounts.items() if amount >= 1), "seconds")
        values = " ".join(f"{name}={show(getattr(self.options, name))}" for name in self.fresh)
        return f"for about {amounts[unit]:,.1f} {unit} of training speech, {values}"


def fit_options(options: ResolvedOptions, train: Sequence[Utterance], config: FeatureConfig) -> Fit:
    defaults = options.defaults
    # nnet2 has the defaults of Kaldi's script.
    if options.objective == "ce" or defaults.fitted_to == len(train):
        return Fit(options, defaults)

    def seconds(each: Utterance) -> float:
        # The check names what cannot be read.
        with suppress(InputError):
            if each.features:
                return matrix_shape(each.features, each)[0] * config.frame_shift_seconds
        return estimate_seconds(each)

    hours = sampled_sum(seconds, train) / 3600
    fitted = fitted_defaults(hours, len(train))
    # Ready-made features may be of any kind.
    if options.feature_type == "fbank" and not train[0].features:
        fitted["conv_channels"] = FILTERBANK_CONV_CHANNELS
    fixed = {
        *OBJECTIVES[options.objective].defaults,
        *options.unused(),
        *(RAMP if RAMP & options.chosen else ()),
    }
    fitted = {name: value for name, value in fitted.items() if name not in fixed}
    fresh = {name: value for name, value in fitted.items() if name not in options.chosen}
    # These go together, so naming one leaves the others as they are.
    if options.objective == "ctc" and not {"minibatch_size", *RATES} & options.chosen:
        usual = options.model_copy(update={**fresh, "minibatch_size": default_of("minibatch_size", "ctc")})
        together = fitted_to_ramp(usual, len(train))
        fitted, fresh = fitted | together, fresh | together
    defaults = replace(defaults, options=defaults.options | fitted, fitted_to=len(train))
    return Fit(options.model_copy(update=fresh), defaults, tuple(fresh), hours)
