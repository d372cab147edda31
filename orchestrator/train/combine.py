"""The driver's side of making the final model from the late ones."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.base.console import say
from orchestrator.experiment.checkpoints import Checkpoints
from orchestrator.experiment.model_file import read_model, weights_of, write_model
from orchestrator.experiment.paths import DEV, Experiment
from orchestrator.options import Options
from orchestrator.registry import NETWORKS, OBJECTIVES
from orchestrator.slots.pool import Job, Pool
from orchestrator.train.merge import Mean
from orchestrator.train.tasks import ValidateTask


def candidate_sizes(models: int) -> list[int]:
    return sorted({models, *(2**power for power in range(models.bit_length()))})


def combine(
    experiment: Experiment, options: Options, late: range, pool: Pool, features: Mapping[str, Any]
) -> None:
    """`features` says how the input is computed, so that the final model describes itself in full."""
    OBJECTIVES[options.objective].combine(experiment, options, late, pool, features)
    Checkpoints(experiment.models).clear_jobs()


def best_mean(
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
            NETWORKS[options.model].after_merge(candidate := mean.value())
            write_model(checkpoints.candidate(mean.count), candidate, fields, durable=False)

    jobs = [
        validation(experiment, options, checkpoints.candidate(size), f"combine.{size}.log") for size in sizes
    ]
    objectives = {sizes[outcome.index]: outcome.result["objective"] for outcome in pool.run(jobs)}
    best = max(sizes, key=lambda size: objectives[size] if math.isfinite(objectives[size]) else -math.inf)
    chosen = read_model(checkpoints.candidate(best))
    write_model(experiment.final, chosen.tensors, {**chosen.fields, "combined": best}, durable=True)
    say(
        f"{experiment.final} is the mean of the last {best} of {late[-1]} models: "
        f"dev objective {objectives[best]:.4f}, against {objectives[1]:.4f} for the last alone"
    )


def validation(experiment: Experiment, options: Options, model: Path, log: str) -> Job:
    task = ValidateTask(options=options, egs=experiment.egs, features=experiment.features(DEV), model=model)
    return Job(task.payload(), experiment.logs / log)
