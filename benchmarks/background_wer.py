"""What the dev curve costs a training that has a slot on each of two cores.

    .venv/bin/python -m benchmarks.background_wer [EPOCHS]

The digits recipe as it is has its slots measure at the end. With EPOCHS, its block is long enough
for the separate process.

A machine's speed drifts by more than is to be measured. So a training with the curve and one without take
turns, an iteration at a time, and the evaluator is suspended outside its own training's turns. The turns in
which it rests show how far two equal trainings differ.
"""

import math
import os
import shutil
import signal
import tempfile
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, redirect_stderr
from dataclasses import replace
from pathlib import Path
from statistics import stdev
from typing import Any
from unittest import mock

from benchmarks.harness import Comparison, run_benchmark
from benchmarks.measure import measure
from orchestrator.base.records import read_records
from orchestrator.experiment.checkpoints import Checkpoints
from orchestrator.experiment.history import History, with_wer
from orchestrator.experiment.model_file import read_model
from orchestrator.experiment.paths import Experiment
from orchestrator.experiment.stamps import LAST_BLOCK
from orchestrator.slots.spare import SpareWorker
from orchestrator.slots.timesheet import SLOT_WAIT
from orchestrator.stages.run_plan import RunPlan
from orchestrator.stages.step import Context
from orchestrator.stages.train import train_block

ROOT = Path(__file__).parent.parent
SLOTS = 2
MOST_COST = 0.03

own = threading.local()


class Training:
    def __init__(self, root: Path, wer_every: int, line: deque["Training"]) -> None:
        self.experiment, self._line = Experiment(root), line
        self.turn = threading.Semaphore(0)
        self.seconds: list[float] = []
        self.rested: list[bool] = []
        """For each turn, whether the evaluator did."""
        self._worker: SpareWorker | None = None
        self._used = 0.0
        Checkpoints(self.experiment.models).rewind(0)
        plan = RunPlan.read(self.experiment)
        options = plan.options.model_copy(update={"exp": root, "wer_every": wer_every, "exit_stage": None})
        self._context = Context(self.experiment, replace(plan, options=options), LAST_BLOCK, SLOTS)

    @property
    def has_process(self) -> bool:
        return self._worker is not None

    def start_evaluator(self, *arguments: Any) -> SpareWorker:
        self._worker = SpareWorker(*arguments)
        return self._worker

    def run(self) -> None:
        own.training = self
        self._begin_turn()
        try:
            train_block(self._context)
        finally:
            self._end_turn(rested=False)

    def give_way(self, *_: object) -> None:
        self._signal(signal.SIGSTOP)
        before, self._used = self._used, self._worker.cpu_seconds() if self._worker else 0.0
        self._context.timesheet.idle_as(SLOT_WAIT)  # which earns the evaluator nothing
        self._line.append(self)
        self._end_turn(rested=self._used == before)
        self._begin_turn()
        self._signal(signal.SIGCONT)

    def checksum(self) -> str:
        checkpoints = Checkpoints(self.experiment.models)
        return read_model(checkpoints.model(checkpoints.kept()[-1])).checksum

    def _begin_turn(self) -> None:
        self.turn.acquire()
        self._began = time.perf_counter()

    def _end_turn(self, *, rested: bool) -> None:
        self.seconds.append(time.perf_counter() - self._began)
        self.rested.append(rested)
        if self._line:
            self._line.popleft().turn.release()

    def _signal(self, number: int) -> None:
        if self._worker:
            os.kill(self._worker._process.pid, number)


def take_turns(scratch: Path, options: list[str]) -> tuple[Training, Training]:
    """One with the curve, and one without."""
    first, line = scratch / "first", deque[Training]()
    measure(
        ["snakemake", "--cores", SLOTS, "--config", f"exp={first}", "exit_stage=1", *options], ROOT, SLOTS
    )
    every = RunPlan.read(Experiment(first)).options.wer_every
    curve, plain = (Training(shutil.copytree(first, scratch / str(k)), k, line) for k in (every, 0))
    line.append(plain)
    with (
        mock.patch("orchestrator.evaluation.background.SpareWorker", curve.start_evaluator),
        mock.patch(
            "orchestrator.monitor.progress.show_progress", lambda *_: nullcontext(own.training.give_way)
        ),
        open(os.devnull, "w") as nowhere,
        redirect_stderr(nowhere),
        ThreadPoolExecutor(2) as threads,
    ):
        curve.turn.release()
        list(threads.map(Training.run, (curve, plain)))
    if curve.checksum() != plain.checksum():
        raise SystemExit("measuring the dev set has changed the model")
    return curve, plain


def compare(name: str, curve: Training, plain: Training) -> tuple[float, float]:
    """The seconds of each, without the first turn, in which the workers start."""
    turns = list(zip(curve.seconds, plain.seconds, curve.rested, strict=True))[1:]
    slow, base = sum(curve.seconds[1:]), sum(plain.seconds[1:])
    equal = [(one, other) for one, other, rested in turns if rested]
    error = stdev(one - other for one, other in equal) * math.sqrt(len(turns)) / base
    bias = sum(one for one, _ in equal) / sum(other for _, other in equal) - 1
    charged = sum(
        sum(each["cpu_seconds"].values()) for each in read_records(curve.experiment.evaluator_ledger)
    )
    records = History(curve.experiment).comparable()
    if not records:
        raise SystemExit(f"{name}: no checkpoint was measured. Is the machine busy?")
    print(
        f"{name}: {slow / base - 1:+.1%} ± {error:.1%} of {base:.1f} s, "
        f"and {bias:+.1%} in the {len(equal)} of {len(turns)} turns without an evaluation.\n"
        f"  {len(records)} objectives and {len(with_wer(records))} WERs for {charged:.2f} CPU-seconds, "
        f"{charged / SLOTS / base:.1%} of the slots' time.",
        flush=True,
    )
    return slow, base


def main(epochs: int = 120) -> Comparison:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:SLOTS])
    with tempfile.TemporaryDirectory() as scratch:
        short = compare("On the slots", *take_turns(Path(scratch, "short"), []))
        options = [f"num_epochs={epochs}", f"num_jobs_final={SLOTS}", "samples_per_iter=30000"]
        curve, plain = take_turns(Path(scratch, "long"), options)
        if not curve.has_process:
            raise SystemExit("the block was too short for a separate process. Give more epochs.")
        slow, base = compare("In a process", curve, plain)
    return Comparison(
        "seconds of training",
        {"with the dev curve": [slow], "wer_every=0": [base]},
        more_is_better=False,
        target=round(1 / (1 + MOST_COST), 3),
        details={"the ratio in a short block": short[1] / short[0]},
    )


if __name__ == "__main__":
    run_benchmark(main)
