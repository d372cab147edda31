"""The pool's books on one worker: which job runs in which lane, and since when."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.slots import joblog
from orchestrator.slots.protocol import encode
from orchestrator.slots.sharing import Sharing
from orchestrator.slots.source import Link, Slot
from orchestrator.slots.timesheet import BUSY, FAILED, IDLE, LOAD, STARTUP, Line

# A hand-over costs a worker's start, so a turn on a contested GPU lasts this many of those.
TURN_IN_STARTS = 10
LONGEST_TURN_SECONDS = 120


@dataclass(frozen=True)
class Job:
    payload: dict[str, Any]
    log: Path


@dataclass
class Task:
    """A job, with what has happened to it."""

    index: int
    job: Job
    attempts: int = 0
    crashes: int = 0


@dataclass
class Attempt:
    task: Task
    lane: int
    warm: bool  # whether the lane has run a job before
    start: float = field(default_factory=time.time)
    seconds: float = 0.0
    device_seconds: float = 0.0
    silence: float = 0.0  # seconds for which the pool has listened in vain


class Resident:
    def __init__(self, number: int, slot: Slot, process: Link, line: Line) -> None:
        self.number = number
        self.slot = slot
        self.process = process
        self.host = ""
        self.device = ""
        self.sharing: Sharing | None = None  # known once the worker is up
        self.running: dict[int, Attempt] = {}  # by the job's index
        self.lanes_used = 0
        self.retiring = False  # takes no more jobs, and is replaced when those in flight end
        self.silence = 0.0  # seconds for which the pool has waited for it to be up
        self.born = self._counted_until = time.monotonic()
        self._turn_ends = float("inf")
        self._line = line
        line.name, line.host, line.device = slot.name, "", ""
        line.become(STARTUP)

    def arrive(self, host: str, device: str, sharing: Sharing) -> None:
        self.host, self.device, self.sharing = host, device, sharing
        self._line.host, self._line.device = host, device
        self._line.become(IDLE)
        now = time.monotonic()
        self._turn_ends = now + min(TURN_IN_STARTS * (now - self.born), LONGEST_TURN_SECONDS)

    @property
    def had_turn(self) -> bool:
        return self.lanes_used > 0 and time.monotonic() >= self._turn_ends

    def accepts(self, task: Task) -> bool:
        if self.sharing is None or self.retiring or len(self.running) >= self.sharing.lanes:
            return False
        # A job that has been in a crash runs alone, so that its neighbours do not share the blame twice.
        return not self.running or not (task.crashes or any(a.task.crashes for a in self.running.values()))

    def begin(self, task: Task, hang_timeout: float) -> None:
        assert self.sharing
        lane = min(set(range(len(self.running) + 1)) - {attempt.lane for attempt in self.running.values()})
        job, terms = task.job, {"lane": lane, "splits": self.sharing.splits, "hang_timeout": hang_timeout}
        terms["crashes"] = task.crashes
        message = encode("job", id=task.index, payload=job.payload, log=str(job.log.absolute()), **terms)
        place = f"slot {self.number} ({self.device} on {self.host})"
        joblog.write_header(job.log, f"{place}: {json.dumps(job.payload)[:2000]}", append=task.attempts > 0)
        task.attempts += 1
        self._line.become(BUSY, job.log.stem)
        self._count_time()
        self.running[task.index] = Attempt(task, lane, warm=lane < self.lanes_used)
        self.lanes_used = max(self.lanes_used, lane + 1)
        self.process.send(message)

    def end(self, index: int, status: int, remark: str = "") -> Attempt:
        self._count_time()
        attempt = self.running.pop(index)
        if status:
            self._line.itemise({FAILED: attempt.device_seconds})
        others = [each.task.job.log.stem for each in self.running.values()]
        self._line.become(BUSY if others else IDLE, "".join(others[-1:]))
        joblog.write_footer(attempt.task.job.log, status, attempt.seconds, remark)
        return attempt

    def itemise(self, attempt: Attempt, phases: Mapping[str, float]) -> None:
        """Jobs that ran side by side share the slot's time. A lane's first load also builds the network."""
        share = attempt.device_seconds / max(attempt.seconds, sum(phases.values()), 1e-9)
        renamed = {} if attempt.warm else {LOAD: STARTUP}
        self._line.itemise({renamed.get(phase, phase): share * spent for phase, spent in phases.items()})

    def _count_time(self) -> None:
        now = time.monotonic()
        for attempt in self.running.values():
            attempt.seconds += now - self._counted_until
            attempt.device_seconds += (now - self._counted_until) / len(self.running)
        self._counted_until = now
