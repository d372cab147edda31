"""The real loop, pool and accounts, with paced workers: `python -m tests.monitor.paced_run EXP JSON`.

A process of its own, so that it can see stand-in GPUs. It prints the seconds that training took.
"""

import json
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import yaml

from orchestrator.experiment.checkpoints import Checkpoints
from orchestrator.experiment.live_slots import LiveSlots
from orchestrator.experiment.lock import Ownership
from orchestrator.experiment.model_file import write_model
from orchestrator.experiment.paths import Experiment
from orchestrator.experiment.timings import TimingLog
from orchestrator.options import Options
from orchestrator.slots.pool import Pool, SlotRequest
from orchestrator.slots.timesheet import Timesheet
from orchestrator.train.loop import Trainer
from orchestrator.train.plan import TrainingPlan
from orchestrator.train.schedule import format_schedule, make_schedule

ROOT = Path(__file__).parents[2]
OPTIONS = {"num_jobs_initial": 2, "num_jobs_final": 2, "num_epochs": 1, "samples_per_iter": 1000}
NO_WATCHER = SimpleNamespace(resume=lambda *_: None, offer=lambda _: set(), stopped_at=lambda: None)


def command(exp, **arguments):
    """To be run in ROOT. The arguments are those of `train`."""
    return [sys.executable, "-m", "tests.monitor.paced_run", str(exp), json.dumps(arguments)]


def run(exp, environment=None, **arguments):
    done = subprocess.run(
        command(exp, **arguments), cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return float(done.stdout)


@contextmanager
def hogs(cores):
    """A busy process on each. They are sessions, since Linux may share a core among those first."""
    spin = "while kill -0 $PPID; do :; done"
    started = [
        subprocess.Popen(["taskset", "-c", str(core), "sh", "-c", spin], start_new_session=True)
        for core in cores
    ]
    try:
        yield
    finally:
        for process in started:
            process.kill()
            process.wait()


def train(exp, pace, frames, gpus=0, cores=2, megabytes=0.001, **given):
    experiment, options = Experiment(Path(exp)), Options(**{**OPTIONS, **given})
    pieces = max(frames // options.samples_per_iter, options.num_jobs_final)
    plan = TrainingPlan(frames, pieces, make_schedule(options, pieces, ()), range(0))
    weights = {"weights": np.zeros(int(megabytes * 250_000), np.float32)}
    write_model(Checkpoints(experiment.models).model(0), weights, {"precision": "fp32"}, durable=False)
    experiment.schedule.write_text(format_schedule(plan.schedule))
    experiment.config.write_text(yaml.safe_dump(options.model_dump(mode="json")))
    worker = [sys.executable, "-m", "tests.monitor.paced_worker", json.dumps(pace), exp]
    request = SlotRequest(gpus, cores, jobs_per_gpu=options.jobs_per_gpu, max_jobs=plan.most_jobs)
    with Ownership(experiment).own():
        ends = [time.monotonic()]
        sheet = Timesheet(LiveSlots(experiment).post)
        with Pool(worker, request, experiment.logs, timesheet=sheet) as pool:
            trainer = Trainer(experiment, options, plan, pool, NO_WATCHER, TimingLog(experiment, sheet))
            trainer.train(len(plan.schedule), lambda *_: ends.append(time.monotonic()))
    return ends[-1] - ends[0]


if __name__ == "__main__":
    print(train(sys.argv[1], **json.loads(sys.argv[2])))
