"""Slots for a step that is itself a queue job: the one that it was granted, and more from the queue.

Since the step has a slot of its own, it waits for the queue only if its own GPU cannot be used.
"""

import itertools
import shlex
import shutil
import time
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from orchestrator.base.console import say, warn
from orchestrator.base.wording import counted
from orchestrator.cluster import slot_launcher
from orchestrator.cluster.job import QueueJob
from orchestrator.cluster.queue import Queue
from orchestrator.cluster.relay import QueuedWorker, make_mailbox
from orchestrator.cluster.scheduler import SchedulerError
from orchestrator.slots import joblog
from orchestrator.slots.inventory import UnusableGpusError
from orchestrator.slots.local import LocalSlots
from orchestrator.slots.source import Slot, SlotRequest, SlotSource

_MOST_FAILED_STARTS = 3
_LOOK_SECONDS = 0.25
_SECONDS_AFTER_REFUSAL = 300
# The queue may have no GPU but the one that the step holds and cannot use.
_SECONDS_WITHOUT_A_SLOT = 600
_OWN = "the step's own GPU"


class QueueSlots(SlotSource):
    """`relay_command` is a command that hands its arguments to `relay.run_worker`."""

    def __init__(
        self,
        request: SlotRequest,
        queue: Queue,
        relay_command: Sequence[str],
        worker: Sequence[str],
        *,
        mail: Path,
        logs: Path,
    ) -> None:
        self._request, self._queue, self._mail, self._logs = request, queue, mail, logs
        self._relay_command, self._worker = relay_command, [*slot_launcher.launcher(request), *worker]
        self._local = LocalSlots(slot_launcher.one_slot(request))
        self._capacity = (request.gpus if request.wants_gpus else None) or request.cpus
        self._submitted: dict[str, QueuedWorker] = {}  # by the slot's name
        self._offered: dict[str, Slot] = {}
        self._lost: dict[str, str] = {}
        self._condemned: set[str] = set()
        self._failed_starts: Counter[str] = Counter()
        self._submissions = itertools.count()
        self._next_look = self._next_submission = 0.0
        self._own_fault: UnusableGpusError | None = None
        self._last_slot = time.monotonic()  # when the step last had one

    def acquire(self, wanted: int) -> list[Slot]:
        self._look()
        own = self._acquire_own()
        self._submit_one(min(wanted + bool(self._own_fault), self._capacity))
        arrived = {
            name: Slot(name, link=worker, start_timeout=float("inf"))  # it may wait for a GPU's lock
            for name, worker in self._submitted.items()
            if worker.job.host and name not in self._offered
        }
        for name in arrived if self._request.announce else ():
            job = self._submitted[name].job
            say(f"{name} has started on {job.host} as job {job.id}")
        self._offered |= arrived
        if self._offered or not self._own_fault:
            self._last_slot = time.monotonic()
        elif len(self._condemned) >= self._capacity or (
            time.monotonic() > self._last_slot + _SECONDS_WITHOUT_A_SLOT
        ):
            raise self._own_fault
        return [*own, *arrived.values()]

    def outlook(self, wanted: int) -> tuple[int, list[str]]:
        """Slots that were not asked for are the queue's."""
        queued = [name for name, worker in self._submitted.items() if not worker.job.host]
        obstacles = [f"the queue has yet to start {counted(len(queued), 'worker')}"] if queued else []
        return min(wanted, self._capacity - len(self._condemned)), obstacles or self._local.outlook(1)[1]

    def release(self, slot: Slot) -> None:
        if not slot.link:
            self._local.release(slot)
            return
        # It has been told to leave, which spares the scheduler a call; `close` sees to any that did not.
        del self._submitted[slot.name], self._offered[slot.name]
        self._lost.pop(slot.name, None)

    def owed(self, had_turn: Collection[Slot], useful: int) -> list[Slot]:
        return self._local.owed([slot for slot in had_turn if not slot.link], 1)

    def fault(self, slot: Slot) -> str | None:
        return self._lost.get(slot.name) if slot.link else self._local.fault(slot)

    def memory(self, slot: Slot) -> tuple[int, int] | None:
        return None if slot.link else self._local.memory(slot)

    def rest(self, slot: Slot, seconds: float) -> None:
        if not slot.link:
            self._local.rest(slot, seconds)

    def condemn(self, slot: Slot, reason: str) -> None:
        if slot.link:
            self._give_up(slot.name, reason)
        else:
            self._local.condemn(slot, reason)

    def close(self) -> None:
        try:
            if self._mail.exists():
                self._queue.cancel()
                shutil.rmtree(self._mail, ignore_errors=True)
        finally:
            self._local.close()

    def _give_up(self, name: str, reason: str) -> None:
        self._condemned.add(name)
        warn(f"going on without {name}: {reason}")

    def _acquire_own(self) -> list[Slot]:
        try:
            return [] if self._own_fault else self._local.acquire(1)
        except UnusableGpusError as error:
            self._own_fault = error
            self._give_up(_OWN, error.problem)
            return []

    def _submit_one(self, slots: int) -> None:
        """One at a time, so that the workers that are up get their jobs in between."""
        names = (f"worker{number}" for number in range(1, slots))
        name = next((n for n in names if n not in self._submitted and n not in self._condemned), None)
        if name is None or time.monotonic() < self._next_submission:
            return
        directory = self._mail / str(next(self._submissions))
        mailbox = make_mailbox(directory)
        command = [*self._relay_command, str(directory), *self._worker]
        try:
            job = QueueJob(
                self._queue, name, f"exec {shlex.join(command)}", self._logs, gpu=self._request.wants_gpus
            )
        except SchedulerError as error:
            # This step's own request was the same, so it is a quota, or a node that may not submit.
            if not self._next_submission:
                warn(f"going on without further workers for now: {error}")
            self._next_submission = time.monotonic() + _SECONDS_AFTER_REFUSAL
            return
        self._submitted[name] = QueuedWorker(job, mailbox)

    def _look(self) -> None:
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _LOOK_SECONDS
        for name, worker in list(self._submitted.items()):
            job = worker.job
            if not worker.came_up:
                job.read_log()
            # A worker is cheap to replace, so its log is not waited for.
            if name in self._lost or not (ending := job.ending(patience=0)):
                continue
            fate = f"its job {job.id} {ending.words}"
            if name in self._offered:
                self._lost[name] = fate
            else:
                del self._submitted[name]
            self._failed_starts[name] = 0 if worker.came_up else self._failed_starts[name] + 1
            if self._failed_starts[name] < _MOST_FAILED_STARTS:
                warn(f"submitting {name} again: {fate}")
            else:
                self._give_up(name, f"{fate}.\n{joblog.excerpt(job.log)}")
