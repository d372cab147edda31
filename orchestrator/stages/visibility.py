"""Waits until what earlier steps wrote on other hosts can be seen on this one."""

import os

from orchestrator.base import latency
from orchestrator.experiment.checkpoints import Checkpoints
from orchestrator.experiment.paths import Experiment
from orchestrator.experiment.stamps import Stamps
from orchestrator.stages.run_plan import RunPlan


def await_inputs(experiment: Experiment, name: str) -> None:
    if latency.VARIABLE not in os.environ:
        return
    latency.await_file(experiment.run_plan)
    steps = RunPlan.read(experiment).steps
    stamps = Stamps(experiment)
    earlier = list(steps[name].after)
    for each in earlier:
        earlier += [step for step in steps[each].after if step not in earlier]
        # Blocks and shards further back have no stamp if their work was cut up differently.
        if (steps[each].is_block or steps[each].part_of) and each not in steps[name].after:
            continue
        latency.await_file(stamps.path(each))
        for product in stamps.products(each):
            latency.await_file(product)
        if (stamp := stamps.read(each)) and "end" in stamp.notes:
            _await_checkpoint(Checkpoints(experiment.models), stamp.notes["end"])


def _await_checkpoint(checkpoints: Checkpoints, iteration: int) -> None:
    """If it stays away it has been lost since, and training goes back to an earlier one."""
    latency.eventually(lambda: max(checkpoints.kept(), default=0) >= iteration, checkpoints.model(iteration))
