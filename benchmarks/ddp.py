"""The AN4 CTC model on 2 slots, against torch's DistributedDataParallel on the same 2 cores.

Both train the same network on the same minibatches, with the same reader, tuning and optimiser, and are
timed over the second half of the pieces. korch's time includes saving, merging and loading.
"""

import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from torch import distributed, multiprocessing
from torch.nn.parallel import DistributedDataParallel

from benchmarks.harness import Comparison, Lacking, alternate, run_benchmark, shared_data
from benchmarks.measure import frames_per_second
from orchestrator.experiment.checkpoints import Checkpoints
from orchestrator.experiment.model_file import read_model
from orchestrator.experiment.paths import TRAIN, Experiment
from orchestrator.optimizers import build_optimizer
from orchestrator.options import Options
from orchestrator.recipe.config_file import read_config
from orchestrator.runtime.cpu import tune_for_cpu
from orchestrator.runtime.device import DTYPES, Device
from orchestrator.runtime.worker_state import WorkerState
from orchestrator.train.examples import Utterances
from orchestrator.train.plan import plan_training
from orchestrator.train.stepper import Stepper
from orchestrator.train.tasks import ExamplesTask
from tests.workflow.project import ROOT, Project, cleaning_up

SLOTS = 2


def train_rank(rank: int, exp: Path, meeting: Path, results: multiprocessing.SimpleQueue) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", meeting.as_uri(), world_size=SLOTS, rank=rank)
    tune_for_cpu()  # as korch's workers are
    experiment, options = Experiment(exp), Options(**read_config(exp / "config.yaml"))
    plan, worker = plan_training(experiment, options), WorkerState(Device("cpu"))
    task = ExamplesTask(options=options, egs=experiment.egs, features=experiment.features(TRAIN))
    network, _ = worker.trained_network(Checkpoints(experiment.models).model(0))
    parallel = DistributedDataParallel(
        network.train(), forward_sync_buffers=False, gradient_as_bucket_view=True
    )
    optimizer, precision = build_optimizer(network, options), worker.device.fastest_precision()
    optimizer.start_job(0, options.final_effective_lrate, DTYPES[precision])
    examples = Utterances(worker, task, network, TRAIN)
    for name in ("subsampling", "seeded", "after_step"):
        setattr(parallel, name, getattr(network, name))
    stepper = Stepper(worker.device, parallel, optimizer, options, precision)
    stepper.start_job(rank)

    marks, frames = [], 0
    for row in plan.schedule:
        marks.append((time.perf_counter(), frames, optimizer.steps))
        minibatches, count = examples.piece(row.first_piece + rank, plan.pieces_per_epoch, row.minibatch)
        for each in minibatches:
            stepper.step(each)
        frames += count
    seconds, frames, steps = np.subtract(
        (time.perf_counter(), frames, optimizer.steps), marks[len(marks) // 2]
    )
    gradient_bytes = sum(parameter.nbytes for parameter in network.parameters())
    # In an all-reduce between two, each sends one gradient's worth and receives as much.
    results.put((seconds, frames, 2 * steps * gradient_bytes))
    distributed.destroy_process_group()


def with_ddp(project: Project) -> tuple[float, float]:
    """Frames a second, and the bytes that enter or leave a slot for each frame."""
    results = multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        multiprocessing.spawn(train_rank, (project.exp, Path(folder, "meeting"), results), SLOTS)
    seconds, frames, exchanged = zip(*(results.get() for _ in range(SLOTS)), strict=True)
    return sum(frames) / max(seconds), sum(exchanged) / sum(frames)


def with_korch(project: Project) -> tuple[float, float]:
    project.run("train", stage="train", cores=SLOTS)
    records, model = project.records(), Checkpoints(project.exp / "train").model(0)
    checkpoint_bytes = sum(tensor.nbytes for tensor in read_model(model).tensors.values())
    frames = statistics.fmean(record["frames"] for record in records)
    return frames_per_second(records), 2 * checkpoint_bytes / frames


def main(repeats: int = 3, num_epochs: int = 1) -> Comparison:
    corpus, cores = shared_data() / "corpora/an4", sorted(os.sched_getaffinity(0))
    if len(cores) < SLOTS:
        raise Lacking(f"needs {SLOTS} cores")
    os.sched_setaffinity(0, cores[:SLOTS])
    with tempfile.TemporaryDirectory() as folder, cleaning_up(Project.create(folder)) as project:
        shutil.copytree(ROOT / "recipes/an4", project.directory / "recipes/an4")
        project.options = {"recipe": "an4", "corpus": corpus, "exp": "exp/an4", "num_epochs": num_epochs}
        project.options |= {"num_jobs_initial": SLOTS, "num_jobs_final": SLOTS, "wer_every": 0}
        # As in a run of the recipe's whole length on so few jobs.
        project.options["minibatch_size"] = 16
        runs = alternate(repeats, lambda: with_korch(project), lambda: with_ddp(project))
    results = dict(zip(("korch", "DDP"), runs, strict=True))
    speeds = {name: [speed for speed, _ in figures] for name, figures in results.items()}
    exchanged = {f"{name}, bytes exchanged a frame": figures[0][1] for name, figures in results.items()}
    return Comparison("frames a second", speeds, more_is_better=True, target=1, details=exchanged)


if __name__ == "__main__":
    run_benchmark(main)
