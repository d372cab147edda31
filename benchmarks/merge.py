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
from orchestrator.heap import keep_freed_memory
from orchestrator.options import Options
from orchestrator.train.checkpoint import write_model
from orchestrator.train.merge import Merger
from orchestrator.train.shelf import Shelf
from tests.workflow.project import Project

JOBS = (256, 64, 18)


def default_checkpoint(scratch: Path) -> Path:
    """With the optimiser's state, which is merged too."""
    project = Project.create(scratch / "project")
    size = Options().model_dump(include={"hidden_dim", "num_hidden_layers"})
    project.run_here(target="train", exit_stage=1, **size)
    return Shelf(project.exp / "train").model(1)


def merge(shelf: Shelf, jobs: int) -> tuple[float, float]:
    """The process's peak in MB, and the seconds."""
    keep_freed_memory()
    start = time.perf_counter()
    merger = Merger(shared=False)
    merger.begin("average")
    for job in range(1, jobs + 1):
        merger.offer(job, 0.0, shelf.job_model(0, job))
    merger.finish()
    write_model(shelf.model(1), *merger.mean(), durable=False)
    seconds = time.perf_counter() - start
    # getrusage would count the peak of the process that started this one.
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) / 1024, seconds


def main(repeats: int = 3) -> Comparison:
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint, shelf = default_checkpoint(Path(scratch)), Shelf(Path(scratch, "train"))
        details = {"MB in a checkpoint": checkpoint.stat().st_size / 1e6}
        shelf.job_model(0, 0).parent.mkdir(parents=True)
        for job in range(max(JOBS)):
            shutil.copy(checkpoint, shelf.job_model(0, job + 1))
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            figures = alternate(repeats, *(partial(pool.apply, merge, (shelf, jobs)) for jobs in JOBS))
    peaks = {}
    for jobs, own in zip(JOBS, figures, strict=True):
        peaks[f"{jobs} jobs"], seconds = zip(*own, strict=True)
        details[f"seconds for {jobs} jobs"] = statistics.median(seconds)
    return Comparison("peak MB", peaks, more_is_better=False, target=0.95, details=details)


if __name__ == "__main__":
    run_benchmark(main)
