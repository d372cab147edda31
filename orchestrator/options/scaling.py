"""The size and the training of `gcnn` and `conformer`, for some speech. See docs/reference/training.md."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

from orchestrator.options import Options

_FRAMES_IN_A_SECOND = 100
_STEPS_IN_SEQUENCE = 1500
_ITERATIONS = 200
# It suits a minibatch of so many seconds, and this width.
_RATE, _RATE_SECONDS, _RATE_WIDTH = 0.005, 100, 192


class Speech(NamedTuple):
    """The training set, and what it trains on."""

    hours: float
    utterances: int
    is_mel: bool
    """Whether the features are known to be log mel energies."""
    on_gpu: bool


def size_for(speech: Speech) -> dict[str, Any]:
    width = (256 if speech.on_gpu else 150) * within(0.1, speech.hours, 2000) ** 0.15
    return {
        "hidden_dim": 32 * round(width / 32),
        "num_hidden_layers": 10 if speech.on_gpu else 6,
        # A network that hears whole phrases learns a small corpus's by heart.
        "kernel_size": 3 if speech.hours < 50 else 7,
    }


def training_for(speech: Speech, options: Options, chosen: Collection[str]) -> dict[str, Any]:
    """What is `chosen` counts for the options that follow from it."""
    hours = speech.hours
    fitted: dict[str, Any] = {}

    def settle(name: str, value: float) -> float:
        fitted[name] = value
        return float(getattr(options, name) if name in chosen else value)

    epochs = settle("num_epochs", round(within(3, (36 if speech.on_gpu else 12) * hours**-0.4, 100)))
    fitted |= usual_ramp(speech, chosen)
    jobs = (
        sum(fitted.get(name, getattr(options, name)) for name in ("num_jobs_initial", "num_jobs_final")) / 2
    )
    # Jobs side by side divide the steps that a run takes in sequence. Smaller minibatches win them back.
    in_sequence, length = epochs * len(options.speeds) * 3600 * hours / jobs, 3600 * hours / speech.utterances
    least, most = (100, 400) if speech.on_gpu else (25, 100)
    wanted = within(least, in_sequence / _STEPS_IN_SEQUENCE, most)
    seconds = length * settle("minibatch_size", max(1, round(wanted / length)))
    frames = within(400_000 if speech.on_gpu else 0, _FRAMES_IN_A_SECOND * in_sequence / _ITERATIONS, 4e6)
    fitted["samples_per_iter"] = round(two_digits(max(frames, 4 * _FRAMES_IN_A_SECOND * seconds)))

    rate = _RATE * min(seconds / _RATE_SECONDS, math.sqrt(seconds / _RATE_SECONDS))
    rate *= min(1, math.sqrt(_RATE_WIDTH / dict(options)["hidden_dim"])) * within(0.4, (hours / 5) ** -0.2, 1)
    fitted["final_effective_lrate"] = two_digits(0.02 * settle("initial_effective_lrate", two_digits(rate)))
    fitted |= {
        "lrate_decay": "linear",
        "weight_decay": two_digits(within(0.05, 0.2 * hours**-0.4, 0.3)),
        "dropout": two_digits(within(0.05, 0.2 * hours**-0.2, 0.2)),
        "perturbation": float(speech.is_mel),
    }
    if options.objective == "lfmmi":
        fitted |= {
            "phone_lm_order": 3,
            "min_biphone_count": round(two_digits(max(30, 87 * math.sqrt(hours)))),
            "beam": 13.0,
            "max_active": 3000,
            "lm_weights": [0.7, 0.85, 1.0, 1.2, 1.4],
            "word_insertion_penalties": [-1.0, 0.0, 1.0, 2.0, 3.0],
        }
    return fitted


def usual_ramp(speech: Speech, chosen: Collection[str]) -> dict[str, int]:
    return ramp_to(round(within(1, 10 * math.sqrt(speech.hours), min(8, speech.utterances))), chosen)


def ramp_to(jobs: int, chosen: Collection[str]) -> dict[str, int]:
    """Half a ramp is not fitted around."""
    ramp = {"num_jobs_initial": math.ceil(jobs / 4), "num_jobs_final": jobs}
    return ramp if ramp.keys().isdisjoint(chosen) else {}


def within(least: float, value: float, most: float) -> float:
    return max(least, min(value, most))


def two_digits(value: float) -> float:
    return float(f"{value:.2g}")
