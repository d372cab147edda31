"""What a dev WER after every iteration costs the training, on one slot with one spare core.

    .venv/bin/python -m benchmarks.background_wer [REPEATS]

It trains the digits recipe for two epochs in each way, and times the whole block, start and end included.
"""

import io
import os
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.measure import measure
from orchestrator.evaluation.history import History
from orchestrator.experiment import Experiment
from orchestrator.slots.spare import SpareWorker
from orchestrator.train.checkpoint import read_model
from orchestrator.train.shelf import Shelf
from orchestrator.workflow.actions import Actions
from orchestrator.workflow.orders import Orders
from orchestrator.workflow.steps import LAST_BLOCK

ROOT = Path(__file__).parent.parent


class Blocking(SpareWorker):
    """As a trainer that reports between its iterations."""

    def begin(self, payload: dict[str, Any], log: Path) -> None:
        super().begin(payload, log)
        while (result := super().result()) is None:
            time.sleep(0.002)
        self._result = result

    def result(self) -> dict[str, Any]:
        return self._result


class Hanging(SpareWorker):
    fate = signal.SIGSTOP

    def begin(self, payload: dict[str, Any], log: Path) -> None:
        super().begin(payload, log)
        os.kill(self._process.pid, self.fate)


class Crashing(Hanging):
    fate = signal.SIGKILL


WAYS = {
    "wer_every=0": None,
    "background": SpareWorker,
    "blocking": Blocking,
    "hung": Hanging,
    "crashing": Crashing,
}


def train(experiment: Experiment, worker: type[SpareWorker] | None) -> tuple[float, str, int]:
    """The seconds, the last checkpoint's checksum, and the number of WERs."""
    shelf, orders = Shelf(experiment.models), Orders.read(experiment)
    shelf.rewind(0)
    options = orders.options.model_copy(update={"wer_every": 1 if worker else 0, "exit_stage": None})
    with mock.patch("orchestrator.evaluation.background.SpareWorker", worker), redirect_stderr(io.StringIO()):
        start = time.perf_counter()
        Actions(replace(orders, options=options), LAST_BLOCK, 1).train_block(1, 1)
        seconds = time.perf_counter() - start
    return seconds, read_model(shelf.model(shelf.kept()[-1])).checksum, len(History(experiment).comparable())


def main(repeats: int = 4) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    runs = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        experiment = Experiment(Path(scratch, "exp"))
        options = [f"exp={experiment.root}", "num_epochs=2", "exit_stage=1"]
        measure(["snakemake", "--cores", 2, "--config", *options], ROOT, cores=2)
        # The two take turns at going first, so that a drift in the machine's speed touches both.
        pairs = [way for turn in range(repeats) for way in list(WAYS)[:2][:: -1 if turn % 2 else 1]]
        for way in [*pairs, *list(WAYS)[2:]]:
            runs[way].append(train(experiment, WAYS[way]))
        iterations = Shelf(experiment.models).kept()[-1]
    base = statistics.median(seconds for seconds, _, _ in runs["wer_every=0"])
    print(f"{iterations} iterations\n{'':<12}{'median s':>9}{'slower':>8}{'WERs':>6}  {'tensors':<9}each run")
    for way, own in runs.items():
        seconds, checksums, reports = zip(*own, strict=True)
        median = statistics.median(seconds)
        tensors = "same" if set(checksums) == {runs["wer_every=0"][0][1]} else "OTHER"
        each = " ".join(f"{value:.2f}" for value in seconds)
        print(f"{way:<12}{median:>9.2f}{median / base - 1:>+8.1%}{min(reports):>6}  {tensors:<9}{each}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
