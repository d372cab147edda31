"""Runs of the digits recipe on this host's real GPUs, for the GPU tests and the GPU benchmark."""

import functools
import os
import subprocess
import sys

from tests.workflow.project import Project

# Wide enough that activations, not weights, fill the memory.
HEAVY = {"hidden_dim": 512, "minibatch_size": 256, "samples_per_iter": 100_000, "num_epochs": 6}


@functools.cache
def why_no_gpu():
    """Asked in another process, since starting CUDA in this one would take a card in exclusive mode."""
    ask = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    found = subprocess.run([sys.executable, "-c", ask], capture_output=True).returncode == 0
    return None if found else "needs an NVIDIA GPU and a CUDA build of torch"


def digits_on_gpu(directory):
    project = Project.create(directory)
    project.options = {"recipe": "digits", "exp": "exp/digits", "use_gpu": "wait"}
    # One card, so that two runs have to take turns, and the host's own locks, so that other users are safe.
    project.env["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    del project.env["KORCH_LOCK_DIR"]
    if "KORCH_LOCK_DIR" in os.environ:
        project.env["KORCH_LOCK_DIR"] = os.environ["KORCH_LOCK_DIR"]
    return project


def take_turns(project, **options):
    """Train two experiments at once. Returns their jobs as (start, end, experiment), in order."""
    project.run("egs")
    names = ("exp/one", "exp/two")
    drivers = [project.start("train", exp=name, egs_dir="exp/digits", **options) for name in names]
    for driver in drivers:
        assert driver.wait() == 0, driver.output.read_text()
    return sorted(
        (record["start"], record["end"], name) for name in names for record in project.records(name)
    )


def train_short_of_memory(project):
    """Train freely, then in 60% of the memory that this took. Returns the records of both."""
    project.run("train", **HEAVY)
    free = project.records()
    project.inject(memory=0.6 * max(record["peak_memory"] for record in free))
    project.run("train", stage="train", **HEAVY)
    return free, project.records()
