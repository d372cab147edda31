"""The resident worker: `python -m orchestrator.workflow.worker EXP STEP`. It runs the jobs of one slot."""

import pkgutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.base.heap import keep_freed_memory
from orchestrator.base.latency import await_file
from orchestrator.experiment.paths import Experiment
from orchestrator.runtime.cache import Lane
from orchestrator.runtime.cpu import tune_for_cpu
from orchestrator.runtime.device import Device, naming_faults
from orchestrator.runtime.task import read_task
from orchestrator.slots.stopwatch import COMPUTE, LOAD
from orchestrator.slots.worker import Handler, JobContext, serve
from orchestrator.stages.visibility import await_inputs
from orchestrator.train import job  # noqa: F401 (imported here, it is no part of the first job's time)


def open_device(root: str, step: str, kind: str) -> Callable[[], Handler]:
    await_inputs(Experiment(Path(root)), step)
    device = Device(kind)
    if kind == "cpu":
        tune_for_cpu()
    else:
        keep_freed_memory()

    def make_handler() -> Handler:
        with naming_faults():
            lane = Lane(device)

        def handle(payload: dict[str, Any], context: JobContext) -> dict[str, Any]:
            context.begin(LOAD)
            task = read_task(payload)
            work: Callable[..., dict[str, Any]] = pkgutil.resolve_name(task.work)
            for model in task.awaited():
                await_file(model)
            context.begin(COMPUTE)
            with naming_faults():
                return work(lane, task, context)

        return handle

    return make_handler


if __name__ == "__main__":
    serve(partial(open_device, *sys.argv[1:]))
