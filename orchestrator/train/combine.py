"""The final model: the mean of as many late models as does best on the dev set."""

import math
from collections.abc import Mapping
from typing import Any

from orchestrator.console import say
from orchestrator.experiment import DEV, Experiment
from orchestrator.options import Options
from orchestrator.slots.pool import Job, Pool
from orchestrator.train.checkpoint import read_model, weights_of, write_model
from orchestrator.train.merge import Mean
from orchestrator.train.shelf import Shelf


def candidate_sizes(models: int) -> list[int]:
    return sorted({models, *(2**power for power in range(models.bit_length()))})


def combine(
    experiment: Experiment, options: Options, late: range, pool: Pool, features: Mapping[str, Any]
) -> None:
    """`features` says how the input is computed, so that the final model describes itself in full."""
    shelf = Shelf(experiment.models)
    sizes = candidate_sizes(len(late))
    mean = Mean()
    for iteration in reversed(late):
        model = read_model(shelf.model(iteration))
        if not mean.count:
            fields = {**model.fields, "features": features}
        mean.add(weights_of(model))
        if mean.count in sizes:
            write_model(shelf.candidate(mean.count), mean.value(), fields, durable=False)

    payload = {
        "task": "validate",
        "egs": str(experiment.egs),
        "features": str(experiment.features(DEV)),
        "minibatch": options.minibatch_size,
    }
    jobs = [
        Job({**payload, "model": str(shelf.candidate(size))}, experiment.logs / f"combine.{size}.log")
        for size in sizes
    ]
    objectives = {sizes[outcome.index]: outcome.result["objective"] for outcome in pool.run(jobs)}
    best = max(sizes, key=lambda size: objectives[size] if math.isfinite(objectives[size]) else -math.inf)
    chosen = read_model(shelf.candidate(best))
    write_model(experiment.final, chosen.tensors, {**chosen.fields, "combined": best}, durable=True)
    shelf.clear_jobs()
    say(
        f"{experiment.final} is the mean of the last {best} of {late[-1]} models: "
        f"dev objective {objectives[best]:.4f}, against {objectives[1]:.4f} for the last alone"
    )
