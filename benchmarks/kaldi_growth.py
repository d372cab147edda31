"""How steady the sre10 recipe's network is on AN4 while its layers are added, beside Kaldi's programs.

    .venv/bin/python -m benchmarks.kaldi_growth [JOBS [SEED]]

All follow the recipe's schedule until one iteration after the last new layer. To save time, an iteration runs
only its first JOBS jobs, at the rate for all of them. Kaldi scores each model on held-out speakers.
"""

import math
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.an4_nnet2 import SRE10_NETWORK, Recipe, korch_arguments
from benchmarks.harness import Comparison, run_benchmark
from benchmarks.kaldi_training import EXP, KaldiTraining
from orchestrator.base.records import read_records
from orchestrator.cli.kaldi_script import read_script_call
from orchestrator.experiment.checkpoints import Checkpoints
from orchestrator.staleness.run import Run
from orchestrator.train.loop import Trainer
from orchestrator.train.merge import find_bad_jobs
from orchestrator.train.plan import plan_training
from tests.monitor.paced_run import NO_WATCHER
from tests.workflow.in_process import OwnPool, carry_out

SETTINGS = {
    **SRE10_NETWORK,
    "num_epochs": 6,
    "num_jobs_initial": 3,
    "num_jobs_final": 18,
    "initial_effective_lrate": 0.0015,
    "final_effective_lrate": 0.00015,
    # So that Kaldi's pieces have the size of korch's.
    "frames_per_eg": 1,
    "preserve_model_interval": 1,
}


class Result(NamedTuple):
    """An iteration's."""

    held_out: float
    objectives: list[float | None]

    @property
    def far_behind(self) -> int:
        """korch leaves these jobs out of the merge. Kaldi averages them in."""
        return len(find_bad_jobs(dict(enumerate(self.objectives))))


class Growth:
    def __init__(self, recipe: Recipe, jobs: int, exp: str, **changes: Any) -> None:
        self._recipe = recipe
        self._run = Run(read_script_call(korch_arguments(SETTINGS | changes, exp)).options)
        carry_out(self._run, target="egs")
        plan = plan_training(self._run.experiment, self._run.options)
        rows = plan.schedule[: max(plan.growth) + 2]
        self._plan = replace(plan, schedule=[replace(row, jobs=min(row.jobs, jobs)) for row in rows])

    def korch(self) -> list[Result]:
        experiment, options, results = self._run.experiment, self._run.options, []
        trainer = Trainer(experiment, options, self._plan, OwnPool(), NO_WATCHER)
        trainer.train(len(self._plan.schedule), lambda *_: None)
        for row in self._plan.schedule:
            model = self._recipe.export(Checkpoints(experiment.models).model(row.iteration + 1), options)
            records = [each for each in read_records(experiment.jobs) if each["iteration"] == row.iteration]
            results.append(self._result(model, [each["objective"] for each in records]))
        return results

    def kaldi(self) -> list[Result]:
        training = KaldiTraining(self._recipe, self._run.options, self._plan, len(os.sched_getaffinity(0)))
        training.prepare()
        results = []
        for row in self._plan.schedule:
            objectives = [each if math.isfinite(each) else None for each in training.iterate(row)]
            results.append(self._result(EXP / f"{row.iteration + 1}.mdl", objectives))
        return results

    def _result(self, model: Path, objectives: list[float | None]) -> Result:
        held_out = self._recipe.held_out_objective(model)
        jobs = " ".join("nan" if each is None else f"{each:.2f}" for each in objectives)
        print(f"{model!s:<32}held out {held_out:.2f}, jobs {jobs}", flush=True)
        return Result(held_out, objectives)


def main(jobs: int = 2, seed: int = 0) -> Comparison:
    with tempfile.TemporaryDirectory() as scratch:
        recipe = Recipe(Path(scratch))
        capped = Growth(recipe, jobs, "exp/korch", seed=seed)
        uncapped = Growth(recipe, jobs, "exp/uncapped", seed=seed, max_relative_change=0)
        runs = {"korch": capped.korch(), "max_relative_change=0": uncapped.korch(), "Kaldi": capped.kaldi()}
    details: dict[str, Any] = {}
    for name, results in runs.items():
        details[f"{name}, held-out objectives"] = [round(each.held_out, 2) for each in results]
        details[f"{name}, jobs far behind the best"] = [each.far_behind for each in results]
    losses = {name: [-results[-1].held_out] for name, results in runs.items()}
    return Comparison("held-out cross-entropy", losses, more_is_better=False, target=1, details=details)


if __name__ == "__main__":
    run_benchmark(main)
