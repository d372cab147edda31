"""From the jobs' models to the next model. It runs on the CPU, and leaves the GPUs to the workers."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.base.shared_tensors import SharedTensors, layout_of
from orchestrator.base.tensors import Array, part_of
from orchestrator.experiment.model_file import read_model

# As in nnet3, in log-probability per frame.
MAX_OBJECTIVE_GAP = 1.0

# Adding is bound by the memory, which a few cores saturate.
_MOST_THREADS = 8
_LEAST_BYTES_FOR_A_THREAD = 4 << 20
_BLOCK = 1 << 19

Tensors = Mapping[str, Array]


class Mean:
    """A running mean, in memory that does not grow with the number of models."""

    def __init__(self) -> None:
        self._sums: dict[str, Array] = {}
        self.count = 0

    def add(self, tensors: Tensors) -> None:
        if self.count:
            _sum(self._sums, self._sums, tensors)
        else:
            self._sums = {name: tensor.copy() for name, tensor in tensors.items()}
        self.count += 1

    def value(self) -> dict[str, Array]:
        mean = {name: np.empty_like(total) for name, total in self._sums.items()}
        _sum(mean, self._sums, divisor=self.count)
        return mean


def _sum(totals: Tensors, *terms: Tensors, divisor: int | None = None) -> bool:
    """Adds from left to right; the first term may be the totals. With a divisor, says if all is finite.

    It goes in blocks that fit the cache, so that all of this is one pass over the memory.
    """
    finite = True
    for name, whole in totals.items():
        if not _is_averaged(whole):
            np.copyto(whole, terms[0][name])
            continue
        flat = [each[name].reshape(-1) for each in (totals, *terms)]
        for start in range(0, whole.size, _BLOCK):
            total, result, *others = (each[start : start + _BLOCK] for each in flat)
            with np.errstate(over="ignore", invalid="ignore"):
                for other in others:
                    result = np.add(result, other, out=total)
            if divisor:
                finite &= bool(np.isfinite(np.divide(result, divisor, out=total)).all())
            elif not others:
                np.copyto(total, result)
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
        # Those of them that have yet to be added, and whether the sum starts over with each.
        self._queue: deque[tuple[Path | Lent, bool]] = deque()
        self._additions: list[Future[None]] = []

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
            self._queue.append((self._models[following], not self._summed))
            self._additions.append(self._adder.submit(self._add_next))
            self._summed.append(following)
            if isinstance(self._models[following], Lent):
                del self._models[following]

    def finish(self) -> list[int]:
        """Once all jobs are offered. Returns those that must run again, or none if the mean is ready.

        Their memory was lost, or had gone back when the sum had to start over.
        """
        wanted = choose_jobs(self._objectives, self._rule)
        if wanted and self._summed == wanted:
            self._slots_wait.set()
            for addition in self._additions:
                addition.result()
            # Files are read one at a time. The rest, often a whole wave, takes a single pass.
            while any(isinstance(source, Path) for source, _ in self._queue):
                self._add([self._queue.popleft()])
            finite = self._add([self._queue.popleft() for _ in range(len(self._queue))], len(wanted))
            self._slots_wait.clear()
            # Only a job that writes a file checks its own model, which will show who is to blame.
            if not finite and not self._models.keys() >= set(wanted):
                self._summed = []
        return [job for job in wanted[len(self._summed) :] if job not in self._models]

    def mean(self) -> tuple[Tensors, dict[str, Any]]:
        """With the fields of the last job."""
        return self._totals, self._fields

    def _add_next(self) -> None:
        source, _ = self._queue[0]
        if not self._slots_wait.wait(source.not_before - time.time() if isinstance(source, Lent) else 0):
            self._add([self._queue.popleft()])

    def _add(self, entries: Sequence[tuple[Path | Lent, bool]], divisor: int | None = None) -> bool:
        terms = [self._totals]
        for source, first in entries:
            model = source if isinstance(source, Lent) else read_model(source)
            terms, self._fields = [model.tensors] if first else [*terms, model.tensors], model.fields
        if (layout := layout_of(terms[0])) != layout_of(self._totals):
            if self._shared:
                self.memory = SharedTensors.create(layout)
                self._totals = self.memory.tensors
            else:
                self._totals = {name: np.empty(shape, dtype) for name, (dtype, shape) in layout.items()}
        size = sum(total.nbytes for total in self._totals.values())
        parts = max(1, min(self._threads, size // _LEAST_BYTES_FOR_A_THREAD))
        cut = ([part_of(each, part, parts) for part in range(parts)] for each in (self._totals, *terms))
        finite = list(self._helpers.map(partial(_sum, divisor=divisor), *cut))
        for source, _ in entries:
            if isinstance(source, Lent):
                source.give_back()
        return all(finite)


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
