"""Labels for a CPU-second in one job of a six-layer p-norm network, beside Kaldi's nnet-train-simple.

    .venv/bin/python -m benchmarks.kaldi [REPEATS [MINIBATCHES]]

In each round, both take the same model, learning rate and labels of AN4, and Kaldi scores both results on
held-out speakers. A job's time includes reading and writing the model. It leaves out the start of korch's
resident worker, and the making and shuffling of Kaldi's egs.
"""

import io
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.an4_nnet2 import SRE10_NETWORK, Recipe, korch_arguments
from benchmarks.harness import Comparison, alternate, run_benchmark
from benchmarks.measure import cpu_seconds
from orchestrator.cli.kaldi_script import read_script_call
from orchestrator.egs.index import read_egs
from orchestrator.experiment.paths import TRAIN
from orchestrator.kaldi.stream import BINARY_MARK, encode
from orchestrator.objectives.nnet2.chunks import NO_LABEL
from orchestrator.objectives.nnet2.loss import Chunks
from orchestrator.runtime.device import Device
from orchestrator.runtime.task import Task
from orchestrator.runtime.worker_state import WorkerState
from orchestrator.slots.pool import Job
from orchestrator.staleness.run import Run
from orchestrator.train.tasks import InitTask, TrainTask
from tests.workflow.in_process import OwnPool, carry_out

SETTINGS = {**SRE10_NETWORK, "mix_up": 5000}
# That of the first iteration, with 3 jobs and an effective rate of 0.0015.
LEARNING_RATE = 0.0045
WARM_UP_LABELS = 3072


class Jobs:
    """korch's jobs, in this process."""

    def __init__(self) -> None:
        run = Run(read_script_call(korch_arguments(SETTINGS, "exp/korch")).options)
        carry_out(run, target="egs")
        self.options, self._pool = run.options, OwnPool()
        self._inputs = {"egs": run.experiment.egs, "features": run.experiment.features(TRAIN)}
        self._frames = int(read_egs(run.experiment.egs, TRAIN).frames.sum())

    def run(self, task: Task) -> dict[str, Any]:
        with redirect_stderr(io.StringIO()):
            return next(self._pool.run([Job(task.payload(), Path())])).result

    def task(self, model: Path, labels: int, seed: int, **changes: Any) -> TrainTask:
        own = {name: changes.pop(name) for name in changes.keys() - TrainTask.model_fields.keys()}
        fields = {
            **self._inputs,
            "options": self.options.model_copy(update={**own, "seed": seed}),
            "size": {"layers": SETTINGS["num_hidden_layers"], "mix_up": SETTINGS["mix_up"]},
            "model": str(model),
            # A new one each time, or the worker would not read the model again.
            "parent": str(time.monotonic_ns()),
            "output": "korch.safetensors",
            "piece": 0,
            "pieces_per_epoch": -(-self._frames // labels),
            "minibatch": SETTINGS["minibatch_size"],
            "learning_rate": LEARNING_RATE,
            "precision": Device("cpu").fastest_precision(),
        }
        return TrainTask(**fields | changes)

    def warm_model(self) -> Path:
        """Grown a layer at a time, since nothing trains six random layers."""
        path, layers = Path("start.safetensors"), SETTINGS["num_hidden_layers"]
        self.run(InitTask(options=self.options, output=path, **self._inputs))
        sizes = [{"layers": layer + 1, "mix_up": 0} for layer in range(layers)]
        for number, size in enumerate([*sizes, {"layers": layers, "mix_up": SETTINGS["mix_up"]}]):
            changes = {
                "size": size,
                "minibatch": 128,
                "learning_rate": LEARNING_RATE / 2,
                "output": str(path),
            }
            self.run(self.task(path, WARM_UP_LABELS, 1000 + number, **changes))
        return path

    def write_egs(self, task: TrainTask, path: Path) -> int:
        """The job's labels as Kaldi's examples, one to each. Returns their number."""
        worker = WorkerState(Device("cpu"))
        network, _ = worker.trained_network(task.model)
        examples = Chunks(worker, task, network.train(), TRAIN)
        (left, right), count = network.margins, 0
        with path.open("wb") as stream:
            for minibatch in examples.piece(0, task.pieces_per_epoch, task.minibatch)[0]:
                features, labels = minibatch.features.numpy(), minibatch.labels.numpy()
                for chunk, place in np.argwhere(labels != NO_LABEL):
                    start = place * network.label_stride
                    rows = features[chunk, start : start + left + 1 + right]
                    fields = "<Lab1>", [labels[chunk, place]], "<InputFrames>", rows, "<LeftContext>", left
                    example = encode("<NnetExample>", *fields, "<SpkInfo>", np.zeros(0), "</NnetExample>")
                    stream.write(b"eg " + BINARY_MARK + example)
                    count += 1
        return count


def kaldi_job(recipe: Recipe, jobs: Jobs, task: TrainTask) -> tuple[float, float]:
    """Its labels for a CPU-second, and its held-out objective."""
    model = recipe.export(task.model, jobs.options, task.learning_rate)
    labels = jobs.write_egs(task, Path("chunks.ark"))
    recipe.run("nnet-shuffle-egs ark:chunks.ark ark:egs.ark")
    start = cpu_seconds()
    recipe.run(f"nnet-train-simple --minibatch-size={task.minibatch} {model} ark:egs.ark kaldi.mdl")
    return labels / (cpu_seconds() - start), recipe.held_out_objective("kaldi.mdl")


def korch_job(recipe: Recipe, jobs: Jobs, task: TrainTask) -> tuple[float, float]:
    start = cpu_seconds()
    speed = jobs.run(task)["work"] / (cpu_seconds() - start)
    return speed, recipe.held_out_objective(recipe.export(task.output, jobs.options))


def main(repeats: int = 3, minibatches: int = 16) -> Comparison:
    with tempfile.TemporaryDirectory() as scratch:
        recipe, jobs = Recipe(Path(scratch)), Jobs()
        start, labels = jobs.warm_model(), minibatches * SETTINGS["minibatch_size"]
        details = {"Kaldi's BLAS kernel": recipe.blas_kernel()}
        details["held-out objective at the start"] = recipe.held_out_objective(
            recipe.export(start, jobs.options)
        )

        def contestant(job: Callable[..., tuple[float, float]], **changes: str) -> Callable[[], Any]:
            seeds = count()
            return lambda: job(recipe, jobs, jobs.task(start, labels, next(seeds), **changes))

        precisions = (Device("cpu").fastest_precision(), "fp32")
        contestants = {f"korch, {each}": contestant(korch_job, precision=each) for each in precisions}
        contestants["Kaldi"] = contestant(kaldi_job)
        rounds = dict(zip(contestants, alternate(repeats, *contestants.values()), strict=True))
    for name, figures in rounds.items():
        details[f"held-out objectives of {name}"] = [round(objective, 3) for _, objective in figures]
    speeds = {name: [speed for speed, _ in figures] for name, figures in rounds.items()}
    target = 3 if len(set(precisions)) > 1 else 2
    return Comparison("labels a CPU-second", speeds, more_is_better=True, target=target, details=details)


if __name__ == "__main__":
    run_benchmark(main)
