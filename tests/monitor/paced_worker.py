"""A worker whose training jobs take the time that its argument says, and hand back the model unchanged.

Seconds for 1,000 frames: `compute` and `read` are slept, and `spin` is spent on the core `core`.
Compute takes `slow_by` times as long on the first worker to start.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from orchestrator.options import Options
from orchestrator.runtime.task import read_task
from orchestrator.slots.timesheet import SAVE
from orchestrator.slots.worker import serve
from orchestrator.train.tasks import TrainTask

PACE = json.loads(sys.argv[1])
STEPS = 4


def train(payload, context):
    task = read_task(payload)
    step = task.options.samples_per_iter / 1000 / STEPS
    with ThreadPoolExecutor(task.options.num_readers) as readers:
        reads = [step * PACE.get("read", 0)] * STEPS
        for _ in context.awaiting(readers.map(time.sleep, reads)) if "read" in PACE else reads:
            if "compute" in PACE:
                time.sleep(step * PACE["compute"])
            until = time.thread_time() + step * PACE.get("spin", 0)
            while time.thread_time() < until:
                pass
    context.begin(SAVE)
    task.output.parent.mkdir(exist_ok=True)
    # All are alike, and the newest may not be on the disk yet.
    os.link(task.model.with_stem("0"), task.output)
    results = {
        "objective": -1 / (1 + task.piece),
        "work": task.options.samples_per_iter,
        "peak_memory": 0,
        "fast_paths": [],
        "device_seconds": None,
    }
    return {**results, "checksum": task.parent, "threads": 1, "splits": 1}


if __name__ == "__main__":
    if "core" in PACE:
        os.sched_setaffinity(0, {PACE["core"]})
    if "slow_by" in PACE:
        with suppress(FileExistsError):
            Path(sys.argv[2], "first").touch(exist_ok=False)
            PACE["compute"] *= PACE["slow_by"]
    # Or the first job would spend its time on these.
    Options()
    TrainTask.model_rebuild()
    serve(lambda _kind: lambda: train)
