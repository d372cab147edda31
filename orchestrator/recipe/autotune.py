"""Fits the options that nobody has chosen to the training speech. See docs/reference/training.md."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.corpus.audio import estimate_seconds
from orchestrator.corpus.sampling import sampled_sum
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import InputError, KorchError
from orchestrator.experiment.paths import Experiment, lender_of
from orchestrator.experiment.stamps import read_facts
from orchestrator.features.config import FeatureConfig
from orchestrator.features.extract import matrix_shape
from orchestrator.options import Options, names_in, show
from orchestrator.options.scaling import Speech, two_digits, usual_ramp, within
from orchestrator.options.section import defaults_of_parts
from orchestrator.recipe.kept import Defaults
from orchestrator.recipe.resolve import ResolvedOptions
from orchestrator.registry import FRONT_ENDS, NETWORKS, OBJECTIVES
from orchestrator.units.lexicon import Lexicon

RATES = frozenset({"initial_effective_lrate", "final_effective_lrate"})

_BEST_NETWORK = "gcnn"
# Less is a trial of the set-up or a few commands, for which the plain defaults are quick and do well.
_FEWEST_HOURS = 0.25
# LF-MMI's denominator has a state for each pair of units.
_MOST_UNITS = 128
_STEPS_IN_SEQUENCE = 1000
_SMALLEST_MINIBATCH = 4


@dataclass(frozen=True)
class Fit:
    options: ResolvedOptions
    defaults: Defaults
    fresh: tuple[str, ...] = ()
    """The options that this run has fitted. Training starts from the beginning if there are any."""
    speech: Speech | None = None

    def describe(self) -> str:
        assert self.speech
        hours, device = self.speech.hours, " on a GPU" * self.speech.on_gpu
        amounts = {"hours": hours, "minutes": 60 * hours, "seconds": 3600 * hours}
        unit = next((unit for unit, amount in amounts.items() if amount >= 1), "seconds")
        values = " ".join(f"{name}={show(getattr(self.options, name))}" for name in self.fresh)
        return f"for about {amounts[unit]:,.1f} {unit} of training speech{device}, {values}"


def fit_options(
    options: ResolvedOptions,
    train: Sequence[Utterance],
    config: FeatureConfig,
    lexicon: Lexicon | None,
    uses_gpus: Callable[[], bool],
) -> Fit:
    # Kaldi's scripts have no lexicon, and defaults of their own.
    if not lexicon or options.defaults.fitted_to == len(train):
        return Fit(options, options.defaults)
    speech = _measure(train, config, uses_gpus)
    parts: dict[str, str] = {}
    if not options.defaults.fitted_to:
        options, parts = _with_best_parts(options, speech, lexicon)
    fitted = OBJECTIVES[options.objective].fitted(options, options.chosen, speech)
    # Ready-made features may be of any kind.
    if not train[0].features:
        fitted |= FRONT_ENDS[config.kind].suggests
    of_parts = defaults_of_parts(options.choices())
    fitted = {name: value for name, value in fitted.items() if name not in of_parts}
    fitted |= NETWORKS[options.model].fitted(options, options.chosen, speech)
    fixed = {*options.unused(), *(names_in("egs") if options.egs_dir else ())}
    fitted = parts | {name: value for name, value in fitted.items() if name not in fixed}
    fresh = {name: value for name, value in fitted.items() if name not in options.chosen}
    defaults = replace(options.defaults, options=options.defaults.options | fitted, fitted_to=len(train))
    return Fit(options.model_copy(update=fresh), defaults, tuple(fresh), speech)


def _measure(train: Sequence[Utterance], config: FeatureConfig, uses_gpus: Callable[[], bool]) -> Speech:
    def seconds(each: Utterance) -> float:
        # The check names what cannot be read.
        with suppress(InputError):
            if each.features:
                return matrix_shape(each.features, each)[0] * config.frame_shift_seconds
        return estimate_seconds(each)

    total = max(sampled_sum(seconds, train), 0.01)
    is_mel = not train[0].features and FRONT_ENDS[config.kind].is_mel and config.logarithmic
    return Speech(total / 3600, len(train), is_mel, uses_gpus())


def _with_best_parts(
    options: ResolvedOptions, speech: Speech, lexicon: Lexicon
) -> tuple[ResolvedOptions, dict[str, str]]:
    """The network and the objective that learn most, as far as they go with what the user has set."""
    model = (
        _BEST_NETWORK if speech.hours >= _FEWEST_HOURS and "model" not in options.chosen else options.model
    )
    objective = len(lexicon.units) <= _MOST_UNITS and NETWORKS[model].best_objective
    if options.egs_dir and (theirs := read_facts(Experiment(lender_of(options.egs_dir)))):
        objective = theirs["objective"]
    wanted = {"objective": objective or options.objective, "model": model}
    wanted = {
        name: value
        for name, value in wanted.items()
        if name not in options.chosen and value != getattr(options, name)
    }
    for parts in [wanted, *({name: value} for name, value in wanted.items())] if wanted else ():
        with suppress(KorchError):
            return options.with_defaults(parts), parts
    return options, {}


def fitted_defaults(speech: Speech, chosen: Collection[str] = ()) -> dict[str, Any]:
    hours = speech.hours
    rate = two_digits(within(0.002, 0.005 * hours**-0.2, 0.005))
    return {
        # A few minutes of speech need many passes to make enough steps.
        "num_epochs": round(max(3, 15 * hours**-0.15, min(4 / hours, 100))),
        # That makes about 130 iterations, until a job would take a GPU a second or two.
        "samples_per_iter": round(two_digits(within(20_000, 25_000 * hours**0.85, 4_000_000))),
        **usual_ramp(speech, chosen),
        "initial_effective_lrate": rate,
        "final_effective_lrate": two_digits(0.06 * rate),
    }


def fitted_to_ramp(options: Options, utterances: int) -> dict[str, Any]:
    """Jobs side by side divide the steps that a run takes in sequence. Smaller minibatches win them back."""
    jobs, usual = (options.num_jobs_initial + options.num_jobs_final) / 2, options.minibatch_size
    examples_in_sequence = options.num_epochs * utterances * len(options.speeds) / jobs
    least = max(_SMALLEST_MINIBATCH, usual / jobs)
    size = round(within(least, examples_in_sequence / _STEPS_IN_SEQUENCE, usual))
    rates = {name: two_digits(getattr(options, name) * (size / usual) ** 0.75) for name in sorted(RATES)}
    return {"minibatch_size": size, **rates}
