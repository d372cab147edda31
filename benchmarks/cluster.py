"""Seconds for an iteration of 4 jobs on 2 slots: on one host, on workers from a queue, and with a submission
for each job, as Kaldi does it.

    .venv/bin/python -m benchmarks.cluster [slurm|gridengine]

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
from typing import Any, Literal

from benchmarks.harness import Comparison, Lacking, run_benchmark
from orchestrator.cluster.job import QueueJob
from orchestrator.cluster.queue import Queue, Site
from tests.cluster.throwaway import ONE_GPU, WITH_CLUSTER, why_no_cluster
from tests.waiting import wait_until
from tests.workflow.project import Project, cleaning_up

JOBS = 4
RESIDENT_ITERATIONS = 40
SUBMITTED_ITERATIONS = 3
# Each is a new process, as each of Kaldi's is.
ONE_JOB = """import json, sys
from orchestrator.slots.worker import JobContext
from orchestrator.runtime import device, worker_state
from orchestrator.runtime.task import read_task
from orchestrator.train import job
worker = worker_state.WorkerState(device.Device("cpu"))
job.train(worker, read_task(json.loads(sys.argv[1])), JobContext())"""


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
    wait_until(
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


def compare(scheduler: str, project: Project) -> Comparison:
    project.options |= {"num_jobs_initial": JOBS, "num_jobs_final": JOBS, "num_epochs": 5000}
    local = on_resident_workers(project)
    profile = ["--profile", f"conf/{scheduler}", "--resources", "gpu=2"]
    queued = on_resident_workers(project, *profile)
    os.chdir(project.directory)
    queue = Queue(Site(scheduler, gpu_jobs=ONE_GPU[scheduler]), "benchmark")
    samples = {
        f"{scheduler}, resident workers": queued,
        "one host": local,
        "a submission for each job that does nothing": with_submissions(queue, ["true"] * JOBS),
        "a submission for each job": with_submissions(queue, first_jobs(project)),
    }
    details = {"seconds that the queue adds": statistics.median(queued) - statistics.median(local)}
    return Comparison("seconds an iteration", samples, more_is_better=False, details=details)


def main(scheduler: Literal["slurm", "gridengine"] = "slurm") -> Comparison:
    if "CLUSTER_DIR" not in os.environ:
        if reason := why_no_cluster(scheduler):
            raise Lacking(reason)
        os.execv(WITH_CLUSTER, [WITH_CLUSTER, scheduler, sys.executable, *sys.orig_argv[1:]])
    with tempfile.TemporaryDirectory() as folder, cleaning_up(Project.create(Path(folder))) as tiny:
        return compare(scheduler, tiny)


if __name__ == "__main__":
    run_benchmark(main)
