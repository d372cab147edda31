"""The resident worker: `python -m orchestrator.workflow.worker EXP STEP`. It runs the jobs of one slot."""

import pkgutil
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from orchestrator.base.files import sync_directory
from orchestrator.base.heap import keep_freed_memory
from orchestrator.base.latency import await_file
from orchestrator.experiment.checkpoints import Checkpoints
from orchestrator.experiment.paths import Experiment
from orchestrator.experiment.pins import Pinned
from orchestrator.experiment.stamps import read_facts
from orchestrator.networks.user.loading import load_class
from orchestrator.registry import OBJECTIVES
from orchestrator.runtime.cpu import keep_few_kernels, tune_for_cpu
from orchestrator.runtime.device import Device, naming_faults
from orchestrator.runtime.task import read_task
from orchestrator.runtime.worker_state import WorkerState
from orchestrator.slots.timesheet import COMPUTE, LOAD
from orchestrator.slots.worker import Handler, JobContext, serve
from orchestrator.stages.reading import FIRST_MODEL, check_module
from orchestrator.stages.run_plan import await_inputs
from orchestrator.train import job  # noqa: F401 (imported here, it is no part of the first job's time)
from orchestrator.train.tasks import InitTask


def open_device(root: str, step: str, kind: str) -> Callable[[], Handler]:
    experiment = Experiment(Path(root))
    await_inputs(experiment, step)
    pinned = Pinned(experiment, step)
    # As this process has imported it, so edits after that do no harm.
    check_code = cache(partial(check_module, experiment, lambda model: load_class(model)[1]))
    device = Device(kind)
    if kind == "cpu":
        tune_for_cpu()
        if (known := read_facts(experiment)) and OBJECTIVES[known["objective"]].has_words:
            keep_few_kernels()
    else:
        keep_freed_memory()

    def make_handler() -> Handler:
        with naming_faults():
            worker = WorkerState(device)

        def handle(payload: dict[str, Any], context: JobContext) -> dict[str, Any]:
            context.begin(LOAD)
            task = read_task(payload)
            work: Callable[..., dict[str, Any]] = pkgutil.resolve_name(task.work)
            for model in task.awaited():
                await_file(model)
            context.begin(COMPUTE)
            # No job's result counts until it has returned, but for the first model, which has no record.
            with pinned.reading(), naming_faults():
                check_code()
                if not isinstance(task, InitTask):
                    return work(worker, task, context)
                draft = Checkpoints(task.output.parent).job_model(0, 0)
                with Pinned(experiment, FIRST_MODEL).reading():
                    result = work(worker, task.model_copy(update={"output": draft}), context)
            sync_directory(draft.replace(task.output).parent)
            return result

        return handle

    return make_handler


if __name__ == "__main__":
    serve(partial(open_device, *sys.argv[1:]))
