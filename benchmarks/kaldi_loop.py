"""Wall time of a whole nnet2 training on AN4, beside a plain loop over Kaldi's programs on the same 2 cores.

    .venv/bin/python -m benchmarks.kaldi_loop [REPEATS [EPOCHS]]

Both go from features and alignments to `final.mdl`, with one schedule and no diagnostics. Kaldi then scores
both sides' models on the same held-out speakers. korch's time counts only if its final model is no worse.
"""

import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.an4_nnet2 import Recipe, korch_arguments
from benchmarks.harness import Comparison, alternate, run_benchmark
from benchmarks.kaldi_training import EXP, KaldiTraining
from benchmarks.measure import cpu_seconds, measure
from orchestrator.cli.kaldi_script import read_script_call
from orchestrator.experiment.checkpoints import Checkpoints
from orchestrator.experiment.paths import Experiment
from orchestrator.train.plan import plan_training

CORES = 2
SETTINGS = {
    "splice_indexes": "layer0/-2:-1:0:1:2 layer1/-1:2 layer2/-3:3",
    "pnorm_input_dim": 1000,
    "pnorm_output_dim": 200,
    "num_jobs_initial": 2,
    "num_jobs_final": 8,
    "initial_effective_lrate": 0.005,
    "final_effective_lrate": 0.001,
    "samples_per_iter": 8000,
    "preserve_model_interval": 1,
}


class Point(NamedTuple):
    """When a model was written, and its held-out objective."""

    seconds: float
    objective: float


class Race:
    """Each run gives the points of its models, of which the last is the final one."""

    def __init__(self, recipe: Recipe, epochs: int) -> None:
        self._recipe, self._experiment = recipe, Experiment(Path("exp/korch"))
        self._arguments = korch_arguments({**SETTINGS, "num_epochs": epochs}, str(self._experiment.root))
        self._options = read_script_call(self._arguments).options
        self.cpu_seconds: dict[str, list[float]] = {"korch": [], "Kaldi": []}

    def korch(self) -> list[Point]:
        shutil.rmtree(self._experiment.root, ignore_errors=True)
        start = time.time()
        cost = measure(["korch", "nnet2", *self._arguments], cores=CORES)
        self.cpu_seconds["korch"].append(cost.cpu_seconds)
        seconds, checkpoints = time.time() - start, Checkpoints(self._experiment.models)
        points = [
            self._point(path.stat().st_mtime - start, self._recipe.export(path, self._options))
            for path in map(checkpoints.model, checkpoints.kept()[1:])
        ]
        return [*points, self._point(seconds, self._experiment.kaldi_model)]

    def kaldi(self) -> list[Point]:
        """After korch, whose plan it follows."""
        shutil.rmtree(EXP, ignore_errors=True)
        plan, start, spent = plan_training(self._experiment, self._options), time.time(), cpu_seconds()
        KaldiTraining(self._recipe, self._options, plan, CORES).run()
        self.cpu_seconds["Kaldi"].append(cpu_seconds() - spent)
        paths = EXP / f"{len(plan.schedule)}.mdl", EXP / "final.mdl"
        return [self._point(path.stat().st_mtime - start, path) for path in paths]

    def _point(self, seconds: float, model: Path) -> Point:
        point = Point(seconds, self._recipe.held_out_objective(model))
        print(f"{model!s:<32}{point.seconds:>8.1f} s{point.objective:>9.3f}", flush=True)
        return point


def seconds_to_reach(objective: float, points: list[Point]) -> float | None:
    return next((round(point.seconds, 1) for point in points if point.objective >= objective), None)


def main(repeats: int = 1, epochs: int = 4) -> Comparison:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    with tempfile.TemporaryDirectory() as scratch:
        recipe = Recipe(Path(scratch))
        race = Race(recipe, epochs)
        runs = dict(zip(("korch", "Kaldi"), alternate(repeats, race.korch, race.kaldi), strict=True))
        details = {"Kaldi's BLAS kernel": recipe.blas_kernel()}
    details |= {f"{name}'s CPU seconds": statistics.median(own) for name, own in race.cpu_seconds.items()}
    for place, model in ((-2, "last iteration"), (-1, "final model")):
        for name, own in runs.items():
            details[f"{name}'s {model}, seconds"] = statistics.median(run[place].seconds for run in own)
            goal = statistics.median(run[place].objective for run in own)
            details[f"{name}'s {model}, held-out objective"] = goal
        reached = [seconds_to_reach(goal, run) for run in runs["korch"]]
        details[f"seconds until korch is as good as Kaldi's {model}"] = reached
    if statistics.median(run[-1].objective for run in runs["korch"]) < goal:
        sys.exit("korch's final model is worse than Kaldi's, so its time does not count")
    seconds = {name: [run[-1].seconds for run in own] for name, own in runs.items()}
    return Comparison("seconds", seconds, more_is_better=False, target=2, details=details)


if __name__ == "__main__":
    run_benchmark(main)
