"""The resident worker: `python -m orchestrator.workflow.worker EXP STEP`. It runs the jobs of one slot."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.base.heap import keep_freed_memory
from orchestrator.base.latency import await_file
from orchestrator.decode.forward import forward
from orchestrator.evaluation.job import evaluate
from orchestrator.experiment.paths import Experiment
from orchestrator.objectives.nnet2.combine import fit_combination
from orchestrator.runtime.cache import Lane
from orchestrator.runtime.cpu import tune_for_cpu
from orchestrator.runtime.device import Device, naming_faults
from orchestrator.slots.stopwatch import COMPUTE, LOAD
from orchestrator.slots.worker import Handler, JobContext, serve
from orchestrator.stages.visibility import await_inputs
from orchestrator.train import job
from orchestrator.train.measure import measure
from orchestrator.train.merge_parts import merge_part

TASKS = {
    "initialise": job.initialise,
    "train": job.train,
    "merge_part": merge_part,
    "validate": job.validate,
    "fit_combination": fit_combination,
    "forward": forward,
    "measure": measure,
    "evaluate": evaluate,
}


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
            for model in [payload["model"]] if "model" in payload else payload.get("models", []):
                await_file(Path(model))
            context.begin(COMPUTE)
            with naming_faults():
                return TASKS[payload["task"]](lane, payload, context)

        return handle

    return make_handler


if __name__ == "__main__":
    serve(partial(open_device, *sys.argv[1:]))
