"""The peak memory and the time of a merge of files by the loop alone, for 18, 64 and 256 default networks.

    .venv/bin/python -m benchmarks.merge

Each merge has a new process, whose whole memory counts. The models are under TMPDIR, and were just written,
so they come from memory and not over a network.
"""

import multiprocessing
import re
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.harness import Comparison, alternate, run_benchmark
from orchestrator.base.heap import keep_freed_memory
from orchestrator.experiment.checkpoints import Checkpoints
from orchestrator.experiment.model_file import write_model
from orchestrator.options import Options
from orchestrator.train.merge import Merger
from tests.workflow.project import Project

JOBS = (256, 64, 18)


def default_checkpoint(scratch: Path) -> Path:
    """With the optimiser's state, which is merged too."""
    project = Project.create(scratch / "project")
    size = Options().model_dump(include={"hidden_dim", "num_hidden_layers"})
    project.run_here(target="train", exit_stage=1, **size)
    return Checkpoints(project.exp / "train").model(1)


def merge(checkpoints: Checkpoints, jobs: int) -> tuple[float, float]:
    """The process's peak in MB, and the seconds."""
    keep_freed_memory()
    start = time.perf_counter()
    merger = Merger(shared=False)
    merger.begin("average")
    for job in range(1, jobs + 1):
        merger.offer(job, 0.0, checkpoints.job_model(0, job))
    merger.finish()
    write_model(checkpoints.model(1), *merger.mean(), durable=False)
    seconds = time.perf_counter() - start
    # getrusage would count the peak of the process that started this one.
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) / 1024, seconds


def main(repeats: int = 3) -> Comparison:
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint, checkpoints = default_checkpoint(Path(scratch)), Checkpoints(Path(scratch, "train"))
        details = {"MB in a checkpoint": checkpoint.stat().st_size / 1e6}
        checkpoints.job_model(0, 0).parent.mkdir(parents=True)
        for job in range(max(JOBS)):
            shutil.copy(checkpoint, checkpoints.job_model(0, job + 1))
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            figures = alternate(repeats, *(partial(pool.apply, merge, (checkpoints, jobs)) for jobs in JOBS))
    peaks = {}
    for jobs, own in zip(JOBS, figures, strict=True):
        peaks[f"{jobs} jobs"], seconds = zip(*own, strict=True)
        details[f"seconds for {jobs} jobs"] = statistics.median(seconds)
    return Comparison("peak MB", peaks, more_is_better=False, target=0.95, details=details)


if __name__ == "__main__":
    run_benchmark(main)
