"""Fits the options that nobody has chosen to the training speech. See docs/reference/training.md."""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.corpus.audio import estimate_seconds
from orchestrator.corpus.sampling import sampled_sum
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import InputError
from orchestrator.features.config import FeatureConfig
from orchestrator.features.extract import matrix_shape
from orchestrator.options import Options, show
from orchestrator.options.section import defaults_of_parts
from orchestrator.recipe.kept import Defaults
from orchestrator.recipe.resolve import ResolvedOptions
from orchestrator.registry import FRONT_ENDS, NETWORKS, OBJECTIVES

RATES = frozenset({"initial_effective_lrate", "final_effective_lrate"})

_STEPS_IN_SEQUENCE = 1000
_SMALLEST_MINIBATCH = 4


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
    objective = OBJECTIVES[options.objective]
    # Kaldi's scripts have defaults of their own.
    if not objective.has_words or defaults.fitted_to == len(train):
        return Fit(options, defaults)

    def seconds(each: Utterance) -> float:
        # The check names what cannot be read.
        with suppress(InputError):
            if each.features:
                return matrix_shape(each.features, each)[0] * config.frame_shift_seconds
        return estimate_seconds(each)

    hours = sampled_sum(seconds, train) / 3600
    fitted = objective.fitted(options, options.chosen, hours, len(train))
    # Ready-made features may be of any kind.
    if not train[0].features:
        fitted |= FRONT_ENDS[config.kind].suggests
    fixed = {*defaults_of_parts(options.choices()), *options.unused()}
    fitted = {name: value for name, value in fitted.items() if name not in fixed}
    fitted |= NETWORKS[options.model].fitted(options, options.chosen, hours)
    fresh = {name: value for name, value in fitted.items() if name not in options.chosen}
    defaults = replace(defaults, options=defaults.options | fitted, fitted_to=len(train))
    return Fit(options.model_copy(update=fresh), defaults, tuple(fresh), hours)


def fitted_defaults(hours: float, utterances: int, chosen: Collection[str] = ()) -> dict[str, Any]:
    hours = max(hours, 1e-6)
    jobs = round(_within(1, 10 * math.sqrt(hours), min(8, utterances)))
    rate = _two_digits(_within(0.002, 0.005 * hours**-0.2, 0.005))
    ramp = {"num_jobs_initial": math.ceil(jobs / 4), "num_jobs_final": jobs}
    return {
        # A few minutes of speech need many passes to make enough steps.
        "num_epochs": round(max(3, 15 * hours**-0.15, min(4 / hours, 100))),
        # That makes about 130 iterations, until a job would take a GPU a second or two.
        "samples_per_iter": round(_two_digits(_within(20_000, 25_000 * hours**0.85, 4_000_000))),
        **(ramp if ramp.keys().isdisjoint(chosen) else {}),
        "initial_effective_lrate": rate,
        "final_effective_lrate": _two_digits(0.06 * rate),
    }


def fitted_to_ramp(options: Options, utterances: int) -> dict[str, Any]:
    """Jobs side by side divide the steps that a run takes in sequence. Smaller minibatches win them back."""
    jobs, usual = (options.num_jobs_initial + options.num_jobs_final) / 2, options.minibatch_size
    examples_in_sequence = options.num_epochs * utterances * len(options.speeds) / jobs
    least = max(_SMALLEST_MINIBATCH, usual / jobs)
    size = round(_within(least, examples_in_sequence / _STEPS_IN_SEQUENCE, usual))
    rates = {name: _two_digits(getattr(options, name) * (size / usual) ** 0.75) for name in sorted(RATES)}
    return {"minibatch_size": size, **rates}


def _within(least: float, value: float, most: float) -> float:
    return max(least, min(value, most))


def _two_digits(value: float) -> float:
    return float(f"{value:.2g}")
