"""The resident worker: `python -m orchestrator.workflow.worker`. It holds one slot, and runs its jobs."""

from collections.abc import Callable
from typing import Any

from orchestrator.decode.forward import forward
from orchestrator.slots.worker import Handler, JobContext, serve
from orchestrator.train import job
from orchestrator.train.device import Device, naming_faults
from orchestrator.train.lane import Lane

TASKS = {"initialise": job.initialise, "train": job.train, "validate": job.validate, "forward": forward}


def open_device(kind: str) -> Callable[[], Handler]:
    device = Device(kind)

    def make_handler() -> Handler:
        with naming_faults():
            lane = Lane(device)

        def handle(payload: dict[str, Any], context: JobContext) -> dict[str, Any]:
            with naming_faults():
                return TASKS[payload["task"]](lane, payload, context)

        return handle

    return make_handler


if __name__ == "__main__":
    serve(open_device)
