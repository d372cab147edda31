"""The driver's side of making the final model from the late ones."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.base.console import say, warn
from orchestrator.base.tensors import TensorFile
from orchestrator.errors import DamagedFileError
from orchestrator.experiment.model_file import read_model, weights_of, write_model
from orchestrator.experiment.paths import DEV, Experiment
from orchestrator.options import Options
from orchestrator.registry import NETWORKS, OBJECTIVES
from orchestrator.slots.pool import Job, Pool
from orchestrator.train.merge import Mean
from orchestrator.train.tasks import ValidateTask

_SHARES_OF_THE_CHANGE = 0.125, 0.25, 0.5, 0.75
# Of the dev objective, for each output frame.
_NEGLIGIBLE_LOSS = 0.005


def candidate_sizes(models: int) -> list[int]:
    return sorted({models, *(2**power for power in range(models.bit_length()))})


def best_mean(
    experiment: Experiment, options: Options, late: range, pool: Pool, features: Mapping[str, Any]
) -> None:
    """The mean of as many late models as does best on the dev set."""
    checkpoints = experiment.checkpoints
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

    objectives = _measure(experiment, options, sizes, pool)
    best = max(sizes, key=objectives.__getitem__)
    say(
        f"{experiment.final} is the mean of the last {best} of {late[-1]} models: "
        f"dev objective {objectives[best]:.4f}, against {objectives[1]:.4f} for the last alone"
    )
    chosen = read_model(checkpoints.candidate(best))
    is_fine_tuned = options.init_model and options.init_vocabulary and late[-1]
    if is_fine_tuned and OBJECTIVES[options.objective].has_words:
        chosen = _near_first_model(experiment, options, chosen, objectives[best], pool)
    write_model(experiment.final, chosen.tensors, {**chosen.fields, "combined": best}, durable=True)


def _near_first_model(
    experiment: Experiment, options: Options, tuned: TensorFile, objective: float, pool: Pool
) -> TensorFile:
    """Fine-tuning forgets what its data lacks, so only as much of its change is kept as the dev set needs."""
    checkpoints = experiment.checkpoints
    try:
        first = read_model(checkpoints.model(0)).tensors
    except DamagedFileError as error:
        warn(f"{error}. So the final model keeps all that fine-tuning changed.")
        return tuned
    # Numbered past the means.
    shares = dict(enumerate(_SHARES_OF_THE_CHANGE, options.max_models_combine + 1))
    for number, share in shares.items():
        weights = {
            name: np.asarray(first[name] + share * (own - first[name])) if own.dtype.kind == "f" else own
            for name, own in tuned.tensors.items()
        }
        write_model(checkpoints.candidate(number), weights, tuned.fields, durable=False)
    objectives = _measure(experiment, options, list(shares), pool)
    enough = max(objective, *objectives.values()) - _NEGLIGIBLE_LOSS
    for number, share in shares.items():
        if objectives[number] > enough:
            say(
                f"to forget little of init_model, it keeps {share:.0%} of what fine-tuning changed: "
                f"dev objective {objectives[number]:.4f}"
            )
            return read_model(checkpoints.candidate(number))
    return tuned


def _measure(experiment: Experiment, options: Options, numbers: list[int], pool: Pool) -> dict[int, float]:
    """The dev objective of each of these candidates."""
    path = experiment.checkpoints.candidate
    jobs = [validation(experiment, options, path(number), f"combine.{number}.log") for number in numbers]
    found = {numbers[outcome.index]: outcome.result["objective"] for outcome in pool.run(jobs)}
    return {number: value if math.isfinite(value) else -math.inf for number, value in found.items()}


def validation(experiment: Experiment, options: Options, model: Path, log: str) -> Job:
    task = ValidateTask(options=options, egs=experiment.egs, features=experiment.features(DEV), model=model)
    return Job(task.payload(), experiment.logs / log)
