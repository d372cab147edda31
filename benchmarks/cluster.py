"""Seconds for an iteration of 4 jobs on 2 slots: on one host, on workers from a queue, and with a submission
for each job, as Kaldi does it.

    .venv/bin/python -m benchmarks.cluster slurm|gridengine

It starts a throwaway scheduler, so it needs root. The jobs are real and tiny, so that overhead shows.
"""

import json
import os
import shlex
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import Any

from orchestrator.cluster.job import QueueJob
from orchestrator.cluster.queue import Queue
from orchestrator.cluster.site import SCHEDULERS, Site
from tests.cluster.throwaway import ONE_GPU, WITH_CLUSTER, eventually
from tests.workflow.project import Project, cleaning_up

JOBS = 4
RESIDENT_ITERATIONS = 40
SUBMITTED_ITERATIONS = 3
# Each is a new process, as each of Kaldi's is.
ONE_JOB = """import json, sys
from orchestrator.slots.worker import JobContext
from orchestrator.train import device, job, lane
job.train(lane.Lane(device.Device("cpu")), json.loads(sys.argv[1]), JobContext())"""


def warm_iterations(records: list[dict[str, Any]]) -> list[float]:
    """From each iteration's start to the next one's, once the second worker has run a job."""
    since = next((record["iteration"] for record in records if record["slot"] == 1), sys.maxsize)
    starts = defaultdict(list)
    for record in records:
        if record["iteration"] > since:
            starts[record["iteration"]].append(record["start"])
    return [min(later) - min(earlier) for earlier, later in pairwise(starts.values())]


def on_resident_workers(project: Project, *arguments: str) -> list[float]:
    (project.exp / "jobs.jsonl").unlink(missing_ok=True)
    run = project.start("train", *arguments, stage="train")
    eventually(
        lambda: len(warm_iterations(project.records())) >= RESIDENT_ITERATIONS or run.poll() is not None
    )
    assert run.poll() is None, run.output.read_text()
    run.terminate()
    run.wait()
    return warm_iterations(project.records())[:RESIDENT_ITERATIONS]


def with_submissions(queue: Queue, commands: list[str]) -> list[float]:
    """Without the merge. A job's end is read from its log, so no time is lost in asking the scheduler."""
    seconds = []
    for _ in range(SUBMITTED_ITERATIONS):
        start = time.monotonic()
        for job in [QueueJob(queue, "job", command, Path("log"), gpu=True) for command in commands]:
            while not (ending := job.ending(patience=60)):
                time.sleep(0.02)
                job.read_log()
            assert ending.code == 0, job.log.read_text()
        seconds.append(time.monotonic() - start)
    return seconds


def first_jobs(project: Project) -> list[str]:
    """The commands for iteration 0, whose logs begin with what each job was given."""
    headers = [
        (project.exp / f"log/train.0.{job + 1}.log").read_text().splitlines()[0] for job in range(JOBS)
    ]
    payloads = [json.loads(header[header.index("{") :]) for header in headers]
    return [shlex.join([sys.executable, "-c", ONE_JOB, json.dumps(payload)]) for payload in payloads]


def main(scheduler: str, project: Project) -> None:
    def show(label: str, seconds: list[float]) -> float:
        median = statistics.median(seconds)
        print(f"{label:<48}{median:>9.3f}{max(seconds):>9.3f}{len(seconds):>4}{os.getloadavg()[0]:>6.1f}")
        return median

    project.options |= {"num_jobs_initial": JOBS, "num_jobs_final": JOBS, "num_epochs": 5000}
    print(f"{'':<48}{'median s':>9}{'worst s':>9}{'n':>4}{'load':>6}")
    local = show("one host", on_resident_workers(project))
    profile = ["--profile", f"conf/{scheduler}", "--resources", "gpu=2"]
    queued = show(f"{scheduler}, resident workers", on_resident_workers(project, *profile))
    os.chdir(project.directory)
    queue = Queue(Site(scheduler, gpu_jobs=ONE_GPU[scheduler]), "benchmark")
    show(f"{scheduler}, a submission for each job", with_submissions(queue, first_jobs(project)))
    show(f"{scheduler}, the same with jobs that do nothing", with_submissions(queue, ["true"] * JOBS))
    print(f"resident workers in the queue cost {queued - local:+.3f} s an iteration")


if __name__ == "__main__":
    if sys.argv[1:] not in ([name] for name in SCHEDULERS):
        sys.exit(__doc__)
    if "CLUSTER_DIR" not in os.environ:
        os.execv(WITH_CLUSTER, [WITH_CLUSTER, sys.argv[1], sys.executable, *sys.orig_argv[1:]])
    with tempfile.TemporaryDirectory() as folder, cleaning_up(Project.create(Path(folder))) as tiny:
        main(sys.argv[1], tiny)
