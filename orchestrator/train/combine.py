"""The driver's side of making the final model from the late ones."""

import math
from collections.abc import Mapping
from typing import Any

from orchestrator.base.console import say
from orchestrator.experiment.checkpoints import Checkpoints
from orchestrator.experiment.model_file import read_model, weights_of, write_model
from orchestrator.experiment.paths import DEV, TRAIN, Experiment
from orchestrator.networks.constraint import constrain
from orchestrator.options import Options
from orchestrator.slots.pool import Job, Pool
from orchestrator.train.merge import Mean
from orchestrator.train.settings import job_settings


def candidate_sizes(models: int) -> list[int]:
    return sorted({models, *(2**power for power in range(models.bit_length()))})


def combine(
    experiment: Experiment, options: Options, late: range, pool: Pool, features: Mapping[str, Any]
) -> None:
    """`features` says how the input is computed, so that the final model describes itself in full."""
    _COMBINATIONS[options.objective](experiment, options, late, pool, features)
    Checkpoints(experiment.models).clear_jobs()


def _best_mean(
    experiment: Experiment, options: Options, late: range, pool: Pool, features: Mapping[str, Any]
) -> None:
    """The mean of as many late models as does best on the dev set."""
    checkpoints = Checkpoints(experiment.models)
    sizes = candidate_sizes(len(late))
    mean = Mean()
    for iteration in reversed(late):
        model = read_model(checkpoints.model(iteration))
        if not mean.count:
            fields = {**model.fields, "features": features}
        mean.add(weights_of(model))
        if mean.count in sizes:
            constrain(candidate := mean.value())
            write_model(checkpoints.candidate(mean.count), candidate, fields, durable=False)

    payload = _payload("validate", experiment, options, DEV)
    jobs = [
        Job({**payload, "model": str(checkpoints.candidate(size))}, experiment.logs / f"combine.{size}.log")
        for size in sizes
    ]
    objectives = {sizes[outcome.index]: outcome.result["objective"] for outcome in pool.run(jobs)}
    best = max(sizes, key=lambda size: objectives[size] if math.isfinite(objectives[size]) else -math.inf)
    chosen = read_model(checkpoints.candidate(best))
    write_model(experiment.final, chosen.tensors, {**chosen.fields, "combined": best}, durable=True)
    say(
        f"{experiment.final} is the mean of the last {best} of {late[-1]} models: "
        f"dev objective {objectives[best]:.4f}, against {objectives[1]:.4f} for the last alone"
    )


def _fitted_sum(
    experiment: Experiment, options: Options, late: range, pool: Pool, _features: Mapping[str, Any]
) -> None:
    """nnet2's: a weight for each layer of each model, fitted on some training data. Features are Kaldi's."""
    checkpoints = Checkpoints(experiment.models)
    if options.num_epochs:
        payload = _payload("fit_combination", experiment, options, TRAIN)
        payload |= {
            "models": [str(checkpoints.model(each)) for each in late],
            "output": str(experiment.final),
        }
        payload["dev_features"] = str(experiment.features(DEV))
        (fit,) = pool.run([Job(payload, experiment.logs / "combine.log")])
        origin = f"combines the last {fit.result['models']} of {late[-1]} models"
    else:
        model = read_model(checkpoints.model(0))
        write_model(experiment.final, model.tensors, model.fields, durable=True)
        origin = f"is {options.init_model}"
    payload = _payload("validate", experiment, options, DEV) | {"model": str(experiment.final)}
    (outcome,) = pool.run([Job(payload, experiment.logs / "compute_prob_valid.final.log")])
    say(f"{experiment.final} {origin}: dev objective {outcome.result['objective']:.4f}")


def _payload(task: str, experiment: Experiment, options: Options, name: str) -> dict[str, Any]:
    inputs = {"egs": str(experiment.egs), "features": str(experiment.features(name))}
    return {"task": task, **inputs, **job_settings(options)}


_COMBINATIONS = {"ctc": _best_mean, "ce": _fitted_sum, "lfmmi": _best_mean}
