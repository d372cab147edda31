"""Whether following the verdict helps: frames a second before and after, in six situations.

    .venv/bin/python -m benchmarks.advice [CAUSE]

Three are real trainings on the digits corpus. The three that need slots which do not slow each other have
workers that sleep, on CPU slots or stand-in GPUs.
"""

import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import Comparison, run_benchmark
from benchmarks.slot_time import digits, once_started
from orchestrator.monitor.run_state import look_at
from orchestrator.monitor.verdict import Verdict
from tests.monitor import paced_run
from tests.slots.standin import Card, StandIn
from tests.workflow.project import Project, cleaning_up

CAUSES = ("unfilled_wave", "merge", "core_wait", "input", "slot_wait", "slow_slot")


class Result(NamedTuple):
    frames_per_second: float
    verdict: Verdict


def result_of(exp: Path) -> Result:
    usage = once_started(exp)
    return Result(usage.frames / usage.wall_seconds, look_at(exp).verdict)


class Situations:
    """Each is named after the cause that its verdict must name, and gives the runs before and after."""

    def __init__(self, project: Project) -> None:
        self._project = project

    def unfilled_wave(self) -> tuple[Result, Result]:
        before = self._pace("three", [], num_jobs_initial=3, num_jobs_final=3)
        return before, self._pace("even", [], **before.verdict.changes)

    def merge(self) -> tuple[Result, Result]:
        before = self._train(samples_per_iter=300, exit_stage=60)
        return before, self._train(**before.verdict.changes)

    def core_wait(self) -> tuple[Result, Result]:
        with paced_run.hogs(sorted(os.sched_getaffinity(0))):
            before = self._train()
        return before, self._train()

    def input(self) -> tuple[Result, Result]:
        self._project.inject(reading=0.006)
        before = self._train()
        return before, self._train(**before.verdict.changes)

    def slot_wait(self) -> tuple[Result, Result]:
        return self._pace("held", [Card(), Card(processes=[4242])]), self._pace("freed", [Card()] * 2)

    def slow_slot(self) -> tuple[Result, Result]:
        return self._pace("slow", [Card()] * 2, slow_by=4), self._pace("left out", [Card()])

    def _train(self, **options: object) -> Result:
        self._project.run("train", stage="train", **{"num_epochs": 1, "samples_per_iter": 12_000, **options})
        return result_of(self._project.exp)

    def _pace(self, name: str, cards: list[Card], slow_by: float = 1, **options: object) -> Result:
        folder = self._project.directory / name
        environment, pace = StandIn(folder, cards).environment(), {"compute": 0.15, "slow_by": slow_by}
        paced_run.run(folder / "exp", environment, gpus=len(cards), frames=24_000, pace=pace, **options)
        return result_of(folder / "exp")


def main(only: str = "") -> Comparison:
    if only and only not in CAUSES:
        raise SystemExit(f"there is no situation {only}. Choose from: {', '.join(CAUSES)}")
    gains, misjudged = {}, []
    with tempfile.TemporaryDirectory() as scratch, cleaning_up(digits(Path(scratch, "p"))) as project:
        for cause in [only] if only else CAUSES:
            (before, verdict), (after, _) = getattr(Situations(project), cause)()
            print(f"{cause}: {verdict.text}\n  {before:,.0f} frames a second, then {after:,.0f}", flush=True)
            gains[cause] = after / before
            if verdict.cause != cause:
                misjudged.append(cause)
    if misjudged:
        raise SystemExit(f"the verdict named another cause than {', '.join(misjudged)}. Is the machine busy?")
    samples = {"the advice that helps least": [min(gains.values())], "before it": [1.0]}
    return Comparison("relative speed", samples, more_is_better=True, target=1.1, details=gains)


if __name__ == "__main__":
    run_benchmark(main)
