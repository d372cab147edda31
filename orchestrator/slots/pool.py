"""Runs batches of jobs on resident workers, one to a slot, and replaces the workers that fail."""

import contextlib
import itertools
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from orchestrator.base.console import say, warn
from orchestrator.errors import KorchError
from orchestrator.slots import joblog
from orchestrator.slots.local import LocalSlots
from orchestrator.slots.process import WorkerProcess, describe_status, wait_for_any
from orchestrator.slots.protocol import (
    DeviceLostError,
    DeviceUnusableError,
    JobCrashedError,
    Message,
    OutOfMemoryError,
    unpack_error,
)
from orchestrator.slots.resident import Attempt, Job, Resident, Task
from orchestrator.slots.sharing import Sharing, Timing
from orchestrator.slots.source import SlotRequest, SlotSource
from orchestrator.slots.timesheet import Timesheet

__all__ = ["Job", "Outcome", "Pool", "SlotRequest"]

MAX_CRASHES = 3  # of one job, or in a row of the workers that start in one slot
TICK_SECONDS = 0.05
# With no slot to look out for, waking up would only take a core from a job.
FULL_TICK_SECONDS = 0.5
HEALTH_CHECK_SECONDS = 1.0


@dataclass(frozen=True)
class Outcome:
    index: int  # of the job in its batch
    result: dict[str, Any]
    slot: int
    device: str  # a GPU's UUID, or "cpu"
    host: str
    start: float  # Unix seconds, of the attempt that succeeded
    end: float
    attempts: int
    seconds: dict[str, float] = field(default_factory=dict)  # by phase, as the worker measured them
    gauges: dict[str, float] = field(default_factory=dict)


class Pool:
    """A context manager. `command` starts a process that calls `orchestrator.slots.worker.serve`."""

    def __init__(
        self,
        command: Sequence[str],
        request: SlotRequest,
        log_dir: Path,
        source: SlotSource | None = None,
        timesheet: Timesheet | None = None,
    ) -> None:
        self._command = command
        self._request = request
        self._log_dir = log_dir
        self._source = source or LocalSlots(request)
        self._timesheet = timesheet or Timesheet()
        self._workers: list[Resident] = []
        self._pending: deque[Task] = deque()
        self._finished: deque[Outcome] = deque()
        self._sharing: dict[str, Sharing] = {}  # by the slot's name, so that it outlasts a worker
        self._failed_starts: Counter[str] = Counter()
        self._busy_seconds: dict[str, float] = {}
        self._last_health_check = self._last_listened = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.process.kill()  # all at once, since a large process takes a while to go
        try:
            self._abandon(list(self._workers))
        finally:
            self._timesheet.close()
            self._source.close()
        if self._request.announce:
            for sharing in self._sharing.values():
                sharing.finish()

    def run(self, jobs: Sequence[Job]) -> Iterator[Outcome]:
        """Yield each job's outcome as it finishes. More jobs than slots run in waves."""
        self._abandon([worker for worker in self._workers if worker.running])
        self._finished.clear()
        pending = self._pending = deque(Task(index, job) for index, job in enumerate(jobs))
        if not jobs:
            return
        useful = min(max(len(jobs), self._request.min_jobs), max(1, self._request.max_jobs))
        try:
            self._listen(0)
            self._check_health()
            self._give_way(useful)
            while self._finished or self._is_working():
                tick = FULL_TICK_SECONDS if self._recruit(useful) else TICK_SECONDS
                self._dispatch()  # before yielding, so that no slot waits for the caller
                if self._finished:
                    yield self._finished.popleft()
                if self._is_working():
                    self._listen(0 if self._finished else tick)
        finally:
            if self._pending is pending:  # else the caller dropped this batch and has begun another
                self._abandon([worker for worker in self._workers if worker.running])

    def _is_working(self) -> bool:
        return bool(self._pending) or any(worker.running for worker in self._workers)

    def _give_way(self, useful: int) -> None:
        owed = self._source.owed([worker.slot for worker in self._workers if worker.had_turn], useful)
        for worker in [worker for worker in self._workers if worker.slot in owed]:
            if self._request.announce:
                say(f"giving {worker.slot.name} to a run that waits for it")
            self._dismiss(worker)

    def _recruit(self, useful: int) -> bool:
        """Whether the pool now has all the slots that it can use."""
        for slot in self._source.acquire(useful):
            taken = {worker.number for worker in self._workers}
            number = next(number for number in itertools.count() if number not in taken)
            process = slot.link or WorkerProcess(self._command, slot, self._log_dir / f"worker.{number}.log")
            self._workers.append(Resident(number, slot, process, self._timesheet.line(number)))
        slots, obstacles = self._source.outlook(useful)
        self._timesheet.note_empty_slots(
            slots, {worker.number for worker in self._workers}, useful, obstacles
        )
        return len(self._workers) >= min(slots, useful)

    def _dispatch(self) -> None:
        starting = sum(worker.sharing is None for worker in self._workers)
        while self._pending:
            willing = [worker for worker in self._workers if worker.accepts(self._pending[0])]
            worker = min(willing, key=lambda worker: (len(worker.running), worker.number), default=None)
            # Spread before stacking: leave a job for each worker that is on its way.
            if worker is None or (worker.running and len(self._pending) <= starting):
                return
            worker.begin(self._pending.popleft(), self._request.hang_timeout)

    def _listen(self, seconds: float) -> None:
        wait_for_any([worker.process for worker in self._workers], seconds)
        now = time.monotonic()
        # A long gap means that we were away or suspended, perhaps together with the workers.
        listened, self._last_listened = min(now - self._last_listened, 1.0), now
        for worker in list(self._workers):
            worker.silence += listened
            for attempt in worker.running.values():
                attempt.silence += listened
            for message in worker.process.receive():
                if worker in self._workers:
                    self._handle(worker, message)
            if worker in self._workers:
                self._check_progress(worker)
        if now - self._last_health_check > HEALTH_CHECK_SECONDS:
            self._check_health()

    def _handle(self, worker: Resident, message: Message) -> None:
        kind, index = message["korch"], message.get("id")
        if kind == "ready":
            name, device = worker.slot.name, message["device"]
            sharing = Sharing(name, 1 if device == "cpu" else self._request.jobs_per_gpu)
            worker.arrive(message["host"], device, self._sharing.setdefault(name, sharing))
            del self._failed_starts[name]
        elif index is None:
            self._start_failed(worker, unpack_error(message["error"]))
        elif kind == "heartbeat" and index in worker.running:
            worker.running[index].silence = 0.0
        elif kind == "done":
            self._job_done(worker, index, message)
        elif kind == "failed":
            self._job_failed(worker, index, unpack_error(message["error"]))

    def _job_done(self, worker: Resident, index: int, message: Message) -> None:
        attempt, result, seconds = worker.end(index, 0), message["result"], message.get("seconds", {})
        worker.itemise(attempt, seconds)
        self._busy_seconds.pop(worker.slot.name, None)
        # A job that says that it did no work on the device tells nothing about sharing it.
        if worker.sharing and worker.sharing.measuring and attempt.warm and result.get("work") != 0:
            timing = Timing(
                result.get("work") or 1.0, attempt.seconds, attempt.device_seconds, result.get("peak_memory")
            )
            worker.sharing.record(timing, self._source.memory(worker.slot))
        self._finished.append(
            Outcome(
                index,
                result,
                worker.number,
                worker.device,
                worker.host,
                attempt.start,
                time.time(),
                attempt.task.attempts,
                seconds,
                message.get("gauges", {}),
            )
        )

    def _job_failed(self, worker: Resident, index: int, error: Exception) -> None:
        # An error can spoil a CUDA context for good, and only a new process is sure to free all memory.
        first_failure, worker.retiring = not worker.retiring, True
        if isinstance(error, KorchError | OSError):
            with contextlib.suppress(OSError):
                worker.end(index, 1)
            raise error
        attempt = worker.end(index, 1)
        if isinstance(error, JobCrashedError):
            self._crashed(attempt, f"it raised {error}")
            return
        self._pending.appendleft(attempt.task)
        if not isinstance(error, OutOfMemoryError):
            self._device_failed(worker, error)
        elif first_failure and worker.sharing and not worker.sharing.relieve(worker.lanes_used):
            raise KorchError(
                f"a job does not fit in the memory of {worker.slot.name}, even alone and with its "
                f"minibatches in {worker.sharing.splits} parts. Use a smaller model or shorter examples.\n"
                + joblog.excerpt(attempt.task.job.log)
            )

    def _crashed(self, attempt: Attempt, cause: str) -> None:
        task = attempt.task
        task.crashes += 1
        if task.crashes >= MAX_CRASHES:
            raise KorchError(
                f"a job failed {task.crashes} times; the last time, {cause}.\n{joblog.excerpt(task.job.log)}"
            )
        warn(f"running a job again in a new worker, because {cause}; see {task.job.log}")
        self._pending.appendleft(task)

    def _start_failed(self, worker: Resident, error: Exception) -> None:
        if isinstance(error, KorchError | OSError):
            self._dismiss(worker)
            raise error
        if not isinstance(error, JobCrashedError):
            self._device_failed(worker, error)
            return
        self._failed_starts[worker.slot.name] += 1
        try:
            if self._failed_starts[worker.slot.name] >= MAX_CRASHES:
                reason = f"its worker failed to start {MAX_CRASHES} times ({error}).\n"
                self._source.condemn(worker.slot, reason + joblog.excerpt(worker.process.log))
        finally:
            self._dismiss(worker)

    def _device_failed(self, worker: Resident, error: Exception) -> None:
        try:
            if isinstance(error, DeviceLostError):
                self._source.condemn(worker.slot, f"it was lost ({error})")
                return
            if isinstance(error, DeviceUnusableError):
                self._source.condemn(worker.slot, str(error))
                return
            # Busy, or too full even for a context: someone has it, or its last holder is still leaving.
            name = worker.slot.name
            if name not in self._busy_seconds:
                say(f"{name} is busy or unavailable; trying again in a new process")
            spent = self._busy_seconds.get(name, 0.0) + min(time.monotonic() - worker.born, 30.0)
            pause = min(max(spent, 0.1), 5.0)
            self._busy_seconds[name] = spent + pause
            if spent > self._request.busy_timeout and self._request.use_gpu != "wait":
                reason = f"it stayed busy or unavailable for {self._request.busy_timeout:g} s ({error})"
                self._source.condemn(worker.slot, reason)
            else:
                self._source.rest(worker.slot, pause)
        finally:
            self._evacuate(worker, str(error))

    def _check_progress(self, worker: Resident) -> None:
        hung = [index for index, a in worker.running.items() if a.silence > self._request.hang_timeout]
        if worker.sharing is None:
            if worker.process.ended:
                self._start_failed(worker, JobCrashedError(f"it {describe_status(worker.process.stop())}"))
            elif worker.silence > worker.slot.start_timeout:
                self._start_failed(worker, JobCrashedError(f"it was not up after {worker.silence:.0f} s"))
        elif worker.process.ended:
            status = self._dismiss(worker)
            cause = f"its worker {describe_status(status)}"
            for attempt in [worker.end(index, status or 1, cause) for index in list(worker.running)]:
                self._crashed(attempt, cause)
        elif hung:
            worker.process.show_stack()
            worker.process.stop()
            cause = f"it hung for {self._request.hang_timeout:g} s (its stack is in {worker.process.log})"
            attempts = [worker.end(index, 1, cause) for index in hung]
            self._evacuate(worker, "another job hung in its worker")
            for attempt in attempts:
                self._crashed(attempt, cause)
        elif worker.retiring and not worker.running:
            self._dismiss(worker)

    def _check_health(self) -> None:
        self._last_health_check = time.monotonic()
        for worker in list(self._workers):
            if fault := self._source.fault(worker.slot):
                self._evacuate(worker, f"{worker.slot.name} is left out: {fault}")

    def _evacuate(self, worker: Resident, reason: str) -> None:
        """Stop a worker and run its jobs elsewhere, through no fault of theirs."""
        status = self._dismiss(worker)
        for index in list(worker.running):
            self._pending.appendleft(worker.end(index, status or 1, reason).task)

    def _abandon(self, workers: Sequence[Resident]) -> None:
        for worker in workers:
            status = self._dismiss(worker)
            for index in list(worker.running):
                with contextlib.suppress(OSError):  # must not hide the error that ends the run
                    worker.end(index, status or 1, "the run stopped")

    def _dismiss(self, worker: Resident) -> int:
        self._workers.remove(worker)
        status = worker.process.stop()
        self._source.release(worker.slot)
        return status
