"""The share of slot time in compute, and what orchestration and the measuring cost in an iteration.

    .venv/bin/python -m benchmarks.slot_time [FRAMES_PER_JOB [ITERATIONS [REPEATS]]]

The default network trains on the digits corpus, with 2 jobs on 2 CPU slots, and on 1. A job should take 2 s
or more. Iterations in which a worker was starting are left out. The other figures are the median run's.
"""

import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.harness import Comparison, alternate, run_benchmark
from orchestrator.experiment.checkpoints import Checkpoints
from orchestrator.experiment.live_slots import LiveSlots
from orchestrator.experiment.model_file import read_model
from orchestrator.experiment.paths import Experiment
from orchestrator.experiment.timings import TimingLog
from orchestrator.monitor.run_state import look_at
from orchestrator.monitor.usage import Usage
from orchestrator.options import Options
from orchestrator.slots.gauges import Gauges
from orchestrator.slots.timesheet import BUSY, IDLE, Stopwatch, Timesheet, core_wait_clock
from orchestrator.slots.worker import JobContext
from tests.workflow.project import Project, cleaning_up

SLOTS = {"2 slots": 2, "1 slot": 1}
TWO_JOBS = {"num_jobs_initial": 2, "num_jobs_final": 2}


def digits(directory: Path) -> Project:
    project = Project.create(directory)
    project.options = {"recipe": "digits", "exp": "exp/digits", "wer_every": 0, **TWO_JOBS}
    return project


def once_started(exp: Path) -> Usage:
    accounts = look_at(exp).accounts
    return Usage([a for a in accounts if not any("startup" in slot["seconds"] for slot in a["slots"])])


def cpu_seconds(action: Callable[[], object], repeats: int = 300) -> float:
    start = time.process_time()
    for _ in range(repeats):
        action()
    return (time.process_time() - start) / repeats


def cost_of_measuring(scratch: Path, jobs: list[dict[str, object]], steps: int) -> float:
    """Too small to show as the difference of two runs, so an iteration's calls are timed by themselves."""
    gauges, clock = Gauges(on_gpu=False), core_wait_clock()
    sheet = Timesheet(LiveSlots(Experiment(scratch)).post)
    timings = TimingLog(Experiment(scratch), sheet)

    def iteration() -> None:
        timings.running_jobs()
        for slot in range(len(jobs)):
            before, stopwatch = gauges.read(), Stopwatch(clock)
            sheet.line(slot).become(BUSY, "job")
            for _ in JobContext(stopwatch=stopwatch).awaiting(range(steps)):
                sheet.note_empty_slots(len(jobs), range(len(jobs)), len(jobs), [])
            sheet.line(slot).itemise(stopwatch.read())
            sheet.line(slot).become(IDLE)
            gauges.since(before)
        timings.merging()
        timings.close(0, 0.0, jobs)

    return cpu_seconds(iteration)


def train(slots: int, frames_per_job: int, iterations: int) -> tuple[float, dict[str, object]]:
    """The share of compute, and other figures."""
    network = Options().model_dump(include={"hidden_dim", "num_hidden_layers"})
    with tempfile.TemporaryDirectory() as scratch, cleaning_up(digits(Path(scratch, "p"))) as project:
        settings = {"samples_per_iter": frames_per_job, "num_epochs": 100, "exit_stage": iterations}
        project.run("train", cores=slots, **settings, **network)
        usage, jobs = once_started(project.exp), project.records()
        steps = read_model(Checkpoints(project.exp / "train").model(iterations)).fields["steps"] // iterations
        measuring = cost_of_measuring(Path(scratch), jobs[-2:], steps)
    each = [sum((Counter(slot["seconds"]) for slot in a["slots"]), Counter()) for a in usage.accounts]

    def milliseconds(*causes: str) -> float:
        return median(1000 * sum(spent[cause] for cause in causes) / len(usage.slots) for spent in each)

    return usage.shares["compute"], {
        "seconds a job": median(job["end"] - job["start"] for job in jobs),
        "shares": ", ".join(f"{cause} {share:.2%}" for cause, share in usage.shares.items() if share),
        "ms of orchestration an iteration": milliseconds("orchestration"),
        "with loading and saving models (at most 50)": milliseconds("orchestration", "load", "save"),
        "ms of merging": milliseconds("merge"),
        "measuring, in % of an iteration (under 1)": 100 * measuring * len(each) / usage.wall_seconds,
    }


def main(frames_per_job: int = 240_000, iterations: int = 10, repeats: int = 3) -> Comparison:
    runs = alternate(
        repeats, *(partial(train, slots, frames_per_job, iterations) for slots in SLOTS.values())
    )
    samples, details = {}, {}
    for name, own in zip(SLOTS, runs, strict=True):
        samples[name] = [share for share, _ in own]
        _, figures = sorted(own, key=lambda run: run[0])[(len(own) - 1) // 2]
        details |= {f"{name}, {label}": figure for label, figure in figures.items()}
    return Comparison("share in compute", {**samples, "no loss": [1.0]}, True, target=0.95, details=details)


if __name__ == "__main__":
    run_benchmark(main)
