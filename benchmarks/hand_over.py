"""The share of slot time in steps with a large model, when the steps only sleep.

    .venv/bin/python -m benchmarks.hand_over [ITERATIONS [HIDDEN_DIM [TIME_SCALE [MOST_SLOTS]]]]

The loop, the pool, the workers, the jobs, the merge and the checkpoints are the real ones. The network has 9
layers of 1024, which with the optimiser's state is 230 MB. `3 128 0.1 2` is a quick run. Where there is a
GPU, all workers keep their state on one card, which must not be in exclusive mode.

The share is the seconds that the jobs were told to sleep, over slots times wall time. It is taken over
ITERATIONS in a row, once every worker has been through two. The last checkpoint must hold the right mean.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from unittest import mock

import numpy as np

from benchmarks.harness import Comparison, run_benchmark
from orchestrator.base.heap import keep_freed_memory
from orchestrator.base.records import read_records
from orchestrator.experiment.checkpoints import Checkpoints
from orchestrator.experiment.model_file import read_model
from orchestrator.experiment.paths import Experiment
from orchestrator.experiment.timings import TimingLog
from orchestrator.monitor.usage import Usage
from orchestrator.options import Options
from orchestrator.slots.local import POLL_SECONDS, LocalSlots
from orchestrator.slots.pool import Pool, SlotRequest
from orchestrator.slots.timesheet import Timesheet
from orchestrator.train.loop import Trainer
from orchestrator.train.plan import TrainingPlan
from orchestrator.train.schedule import Iteration

# Jobs, the seconds of each, slots, and the share to reach.
CASES = [(18, 1.0, 2, 0.95), (8, 4.0, 8, 0.85)]
WARM_UP_ITERATIONS = 2
MOST_WARM_UP_SECONDS = 300
# A job adds its `change` to one number in so many, of every tensor.
STRIDE = 1021


def change(piece: int) -> float:
    return (1 + piece**2 % 13) / 64


class Timer:
    """A `Watcher` that ends the training once it has timed enough iterations."""

    def __init__(self, experiment: Experiment, slots: int, wanted: int) -> None:
        self._experiment, self._slots, self._wanted = experiment, slots, wanted
        self._full, self._deadline = 0, time.perf_counter() + MOST_WARM_UP_SECONDS
        self.ends: list[float] = []  # of the warm-up, and of each timed iteration

    def report(self, row: Iteration, _objective: float) -> None:
        *_, account = read_records(self._experiment.iterations)
        self._full += sum(slot["jobs"] > 0 for slot in account["slots"]) == self._slots
        if self._full >= WARM_UP_ITERATIONS:
            self.ends.append(time.perf_counter())
        elif time.perf_counter() > self._deadline:
            sys.exit(
                f"after {row.iteration + 1} iterations, some of the {self._slots} slots still have no job"
            )

    def resume(self, iteration: int, end: int) -> None:
        pass

    def offer(self, iteration: int) -> set[int]:
        return set()

    def stopped_at(self) -> int | None:
        return 0 if len(self.ends) > self._wanted else None


@contextmanager
def one_card() -> Iterator[str]:
    """Its UUID, under its lock. Empty without a GPU."""
    source = LocalSlots(SlotRequest(None, 1, announce=False))
    try:
        while not (slots := source.acquire(1)):
            time.sleep(POLL_SECONDS)
        yield slots[0].environment["CUDA_VISIBLE_DEVICES"]
    finally:
        source.close()


def check_mean(checkpoints: Checkpoints, schedule: list[Iteration]) -> None:
    done = checkpoints.kept()[-1]
    moved = sum(fmean(change(row.first_piece + job) for job in range(row.jobs)) for row in schedule[:done])
    first, last = (read_model(checkpoints.model(iteration)).tensors for iteration in (0, done))
    for name, tensor in first.items():
        tensor.reshape(-1)[::STRIDE] += moved
        if not np.allclose(last[name], tensor, rtol=1e-4, atol=1e-5):
            sys.exit(f"{name} is not the mean of the jobs' models")


def train(
    jobs: int, seconds: float, slots: int, iterations: int, hidden_dim: int, card: str
) -> tuple[float, dict[str, object]]:
    """The share in steps, and other figures."""
    options = Options(hidden_dim=hidden_dim, num_hidden_layers=9)
    schedule = [
        Iteration(index, jobs, 0.001, 16, "average", index * jobs) for index in range(iterations + 999)
    ]
    worker = [sys.executable, "-m", "benchmarks.sleeping_worker", json.dumps([seconds, card])]
    request = SlotRequest(0, slots, max_jobs=jobs, min_jobs=jobs, announce=False)
    with tempfile.TemporaryDirectory() as scratch:
        experiment, sheet = Experiment(Path(scratch)), Timesheet()
        timer, plan = Timer(experiment, slots, iterations), TrainingPlan(1, jobs, schedule, range(0))
        # Sleeping slots stand for cards, which need no core each.
        with mock.patch("orchestrator.slots.local.usable_cores", lambda: slots):
            source = LocalSlots(request)
        with Pool(worker, request, experiment.logs, source, sheet) as pool:
            trainer = Trainer(experiment, options, plan, pool, timer, TimingLog(experiment, sheet))
            trainer.train(len(schedule), timer.report)
            last_checkpoint = time.perf_counter() - timer.ends[-1]
        checkpoints = Checkpoints(experiment.models)
        check_mean(checkpoints, schedule)
        usage = Usage(list(read_records(experiment.iterations))[-iterations:])
        megabytes = checkpoints.model(0).stat().st_size / 1e6
    wall = timer.ends[-1] - timer.ends[0]
    return iterations * jobs * seconds / (slots * wall), {
        "seconds an iteration": wall / iterations,
        "accounts": ", ".join(f"{cause} {share:.1%}" for cause, share in usage.shares.items() if share),
        "seconds until the last checkpoint is flushed": last_checkpoint,
        "MB in a checkpoint": megabytes,
    }


def main(
    iterations: int = 4, hidden_dim: int = 1024, time_scale: float = 1, most_slots: int = 8
) -> Comparison:
    keep_freed_memory()  # as a block of training does
    os.chdir(Path(__file__).parents[1])
    reached, details = {}, dict[str, object]()
    with one_card() as card:
        details["the state is on"] = card or "the CPU"
        for jobs, seconds, slots, target in CASES:
            seconds, slots = seconds * time_scale, min(slots, most_slots)
            name = f"{jobs} jobs of {seconds:g} s on {slots} slots"
            share, figures = train(jobs, seconds, slots, iterations, hidden_dim, card)
            reached[name] = [share / target]
            details |= {
                f"{name}, {label}": each for label, each in {"share in steps": share, **figures}.items()
            }
    samples = {**dict(sorted(reached.items(), key=lambda case: case[1])), "95% and 85%": [1.0]}
    return Comparison("share in steps over its target", samples, True, target=1, details=details)


if __name__ == "__main__":
    run_benchmark(main)
