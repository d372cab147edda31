"""Defaults that suit the amount of training speech. docs/training.md states the same formulas."""

import math
from typing import Any

from orchestrator.options import Options

RAMP = frozenset({"num_jobs_initial", "num_jobs_final"})
RATES = frozenset({"initial_effective_lrate", "final_effective_lrate"})
FILTERBANK_CONV_CHANNELS = 32

_STEPS_IN_SEQUENCE = 1000
_SMALLEST_MINIBATCH = 4


def fitted_defaults(hours: float, utterances: int) -> dict[str, Any]:
    hours = max(hours, 1e-6)
    jobs = round(_within(1, 10 * math.sqrt(hours), min(8, utterances)))
    rate = _two_digits(_within(0.002, 0.005 * hours**-0.2, 0.005))
    return {
        # A few minutes of speech need many passes to make enough steps.
        "num_epochs": round(max(3, 15 * hours**-0.15, min(4 / hours, 100))),
        # That makes about 130 iterations, until a job would take a GPU a second or two.
        "samples_per_iter": round(_two_digits(_within(20_000, 25_000 * hours**0.85, 4_000_000))),
        "num_jobs_initial": math.ceil(jobs / 4),
        "num_jobs_final": jobs,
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
