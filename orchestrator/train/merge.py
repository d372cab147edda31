"""From the jobs' models to the next model. It runs on the CPU, and leaves the GPUs to the workers."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.shared_tensors import SharedTensors, layout_of
from orchestrator.tensors import Array, part_of
from orchestrator.train.checkpoint import read_model

# As in nnet3, in log-probability per frame.
MAX_OBJECTIVE_GAP = 1.0

# Adding is bound by the memory, which a few cores saturate.
_MOST_THREADS = 8
_LEAST_BYTES_FOR_A_THREAD = 4 << 20
_BLOCK = 1 << 17

Tensors = Mapping[str, Array]


class Mean:
    """A running mean, in memory that does not grow with the number of models."""

    def __init__(self) -> None:
        self._sums: dict[str, Array] = {}
        self.count = 0

    def add(self, tensors: Tensors) -> None:
        if self.count:
            _add(self._sums, tensors)
        else:
            self._sums = {name: tensor.copy() for name, tensor in tensors.items()}
        self.count += 1

    def value(self) -> dict[str, Array]:
        mean = {name: total.copy() for name, total in self._sums.items()}
        _divide(mean, self.count)
        return mean


def _copy(totals: Tensors, tensors: Tensors) -> None:
    for name, total in totals.items():
        np.copyto(total, tensors[name])


def _add(totals: Tensors, tensors: Tensors) -> None:
    with np.errstate(over="ignore", invalid="ignore"):  # a job that diverged is found in the mean
        for name, tensor in tensors.items():
            if _is_averaged(tensor):
                np.add(totals[name], tensor, out=totals[name])


def _divide(totals: Tensors, count: int) -> bool:
    """Returns whether the mean is finite. In blocks, so that one pass over the memory does both."""
    finite = True
    for total in filter(_is_averaged, totals.values()):
        for start in range(0, total.size, _BLOCK):
            block = total.reshape(-1)[start : start + _BLOCK]
            finite &= bool(np.isfinite(np.divide(block, count, out=block)).all())
    return finite


def _is_averaged(tensor: Array) -> bool:
    """Counters, indexes and masks have no mean, so the first model's stand."""
    return tensor.dtype.kind == "f"


@dataclass(frozen=True)
class Lent:
    """A job's model in its worker's memory, which the worker needs back."""

    tensors: Tensors
    fields: dict[str, Any]
    give_back: Callable[[], object]
    not_before: float = 0.0
    """By `time.time`. Until then, adding it would take a core from the worker as it starts its next job."""


class Merger:
    """Sums an iteration's models while its later jobs run, in the hope that no later one makes them bad.

    The sum goes in job order, so its bits do not depend on which job finished first.
    """

    def __init__(self, *, shared: bool) -> None:
        """With `shared`, the means are in memory that workers can attach to."""
        self._shared = shared
        self._threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
        self._adder, self._helpers = ThreadPoolExecutor(1, "merge"), ThreadPoolExecutor(self._threads, "add")
        # The jobs read the last mean while theirs is summed, so there are two, which take turns.
        self._totals: Tensors = {}
        self._last_totals: Tensors = {}
        self.memory: SharedTensors | None = None
        self._last_memory: SharedTensors | None = None

    def begin(self, rule: str) -> None:
        """This overwrites the mean before the last."""
        self._adder.submit(self._take_turns).result()
        self._rule = rule
        self._slots_wait = threading.Event()
        self._objectives: dict[int, float | None] = {}
        self._models: dict[int, Path | Lent] = {}
        self._summed: list[int] = []
        self._additions: list[Future[dict[str, Any]]] = []

    def _take_turns(self) -> None:
        self._totals, self._last_totals = self._last_totals, self._totals
        self.memory, self._last_memory = self._last_memory, self.memory

    def offer(self, job: int, objective: float | None, model: Path | Lent | None) -> None:
        """Jobs count from 1. The model is None if it was lost with its worker."""
        self._objectives[job] = objective
        if model:
            self._models[job] = model
        wanted = choose_jobs(self._objectives, self._rule)
        if self._summed != wanted[: len(self._summed)]:
            self._summed = []
        for unwanted in self._models.keys() - wanted:
            if isinstance(spare := self._models.pop(unwanted), Lent):
                spare.give_back()
        for following in wanted[len(self._summed) :]:
            in_turn = self._rule == "pick" or self._objectives.keys() >= set(range(1, following))
            if not in_turn or following not in self._models:
                break
            self._additions.append(self._adder.submit(self._sum, self._models[following], not self._summed))
            self._summed.append(following)
            if isinstance(self._models[following], Lent):
                del self._models[following]

    def finish(self) -> list[int]:
        """Once all jobs are offered. Returns those that must run again, or none if the mean is ready.

        Their memory was lost, or had gone back when the sum had to start over.
        """
        self._slots_wait.set()
        wanted = choose_jobs(self._objectives, self._rule)
        if wanted and self._summed == wanted:
            self._fields = [addition.result() for addition in self._additions][-1]
            finite = self._in_parts(partial(_divide, count=len(wanted)), self._totals)
            # Only a job that writes a file checks its own model, which will show who is to blame.
            if not all(finite) and not self._models.keys() >= set(wanted):
                self._summed = []
        return [job for job in wanted[len(self._summed) :] if job not in self._models]

    def mean(self) -> tuple[Tensors, dict[str, Any]]:
        """With the fields of the last job."""
        return self._totals, self._fields

    def _sum(self, source: Path | Lent, first: bool) -> dict[str, Any]:
        if isinstance(source, Lent):
            self._slots_wait.wait(source.not_before - time.time())
        model = source if isinstance(source, Lent) else read_model(source)
        if first and (layout := layout_of(model.tensors)) != layout_of(self._totals):
            if self._shared:
                self.memory = SharedTensors.create(layout)
                self._totals = self.memory.tensors
            else:
                self._totals = {name: np.empty(shape, dtype) for name, (dtype, shape) in layout.items()}
        self._in_parts(_copy if first else _add, self._totals, model.tensors)
        if isinstance(source, Lent):
            source.give_back()
        return model.fields

    def _in_parts(self, action: Callable[..., object], *models: Tensors) -> list[object]:
        size = sum(total.nbytes for total in self._totals.values())
        parts = min(self._threads, size // _LEAST_BYTES_FOR_A_THREAD)
        if parts < 2:
            return [action(*models)]
        cut = ([part_of(model, part, parts) for part in range(parts)] for model in models)
        return list(self._helpers.map(action, *cut))


def find_bad_jobs(objectives: Mapping[int, float | None]) -> dict[int, str]:
    """Why each bad job is bad. A job with a weight that is not finite has no objective."""
    best = max((value for value in objectives.values() if value is not None), default=0.0)
    bad = {}
    for job, value in objectives.items():
        if value is None:
            bad[job] = "its weights or its objective are not finite"
        elif value < best - MAX_OBJECTIVE_GAP:
            bad[job] = f"its objective, {value:.3f}, is far behind the best job's, {best:.3f}"
    return bad


def choose_jobs(objectives: Mapping[int, float | None], merge: str) -> list[int]:
    bad = find_bad_jobs(objectives)
    good = {job: value for job, value in sorted(objectives.items()) if value is not None and job not in bad}
    return [max(good, key=good.__getitem__)] if good and merge == "pick" else list(good)
