"""Runs an array of shell commands as run.pl does, each with GPUs of its own."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

from orchestrator.base.console import say, warn
from orchestrator.base.memory_file import open_memory_file
from orchestrator.errors import KorchError, explain
from orchestrator.slots import joblog
from orchestrator.slots.cpus import usable_cores
from orchestrator.slots.descendants import adopt_orphans, end_descendants
from orchestrator.slots.runpl import JobArray

if TYPE_CHECKING:
    from orchestrator.slots.claims import Claim, GpuAllocator

POLL_SECONDS = 0.05
BUSY_PAUSE_SECONDS = 1.0
BUSY_TIMEOUT_SECONDS = 120.0


@dataclass(frozen=True)
class _Running:
    number: int
    log: str
    start: float
    claim: Claim | None


class ArrayRunner:
    """Takes over the process's signals and children, so it is for a process that does nothing else.

    The jobs stay in our process group, where Ctrl-Z and a queue's kill reach them as they reach run.pl's.
    """

    def __init__(self, array: JobArray) -> None:
        self._array = array
        self._fresh = iter(array.numbers)
        self._pending: deque[int] = deque()
        self._unstarted = len(array.numbers)
        self._running: dict[int, _Running] = {}  # by pid
        self._failed: list[int] = []
        self._first_busy: dict[int, float] = {}
        self._signals = {signal.SIGCHLD, signal.SIGINT, signal.SIGTERM}
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # not under nohup
            self._signals.add(signal.SIGHUP)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # Before NVML starts any thread, so that each signal waits for `_wait`.
        signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
        adopt_orphans()
        self._allocator = _open_gpus(array) if array.gpus else None
        self._limit = array.max_jobs_run or self._default_limit()

    def run(self) -> list[int]:
        """The numbers of the jobs that failed."""
        try:
            while True:
                blocked = self._start_jobs()
                if not blocked and not self._running:
                    return sorted(self._failed)
                self._wait(POLL_SECONDS if blocked else 60)
        except KorchError:
            if self._allocator:
                self._allocator.stop_waiting()
            while self._running:  # they may yet succeed, and their logs need their last lines
                self._wait(60)
            raise
        finally:
            if self._allocator:
                self._allocator.close()

    def _default_limit(self) -> int:
        jobs, cores = len(self._array.numbers), usable_cores()
        # As in run.pl, a few jobs more than cores run at once rather than as a wave of their own.
        return jobs if self._allocator or jobs < 1.4 * cores else cores

    def _start_jobs(self) -> bool:
        """Start what can start. True if a job is left waiting for a GPU."""
        while len(self._running) < self._limit and self._pick_next():
            claim = None
            if self._allocator:
                wanted = min(self._unstarted + len(self._pending), self._limit - len(self._running))
                if not (claim := self._allocator.take(wanted)):
                    return True
            number = self._pending.popleft()
            try:
                self._start(number, claim)
            except OSError as error:
                say(f"error: {explain(error)}")
                self._failed.append(number)
                self._release(claim)
        if self._allocator:
            self._allocator.stop_waiting()
        return False

    def _pick_next(self) -> bool:
        while not self._pending and self._unstarted:
            number = next(self._fresh)
            self._unstarted -= 1
            pick = self._array.pick
            before = None if pick == "all" else joblog.succeeded(self._array.expand(self._array.log, number))
            if before is None or (not before and pick == "failed"):
                self._pending.append(number)
            elif not before:
                self._failed.append(number)
        return bool(self._pending)

    def _start(self, number: int, claim: Claim | None) -> None:
        log, command = (self._array.expand(text, number) for text in (self._array.log, self._array.command))
        joblog.write_header(log, command)
        # On bash's input, as in run.pl: an argument could not hold a command of more than 128 KiB.
        with open(open_memory_file("job"), "w+b") as script, open(log, "ab") as output:
            script.write(os.fsencode(f"( {command}) </dev/null"))
            script.seek(0)
            inherited = claim.descriptors if claim else []
            try:
                for descriptor in inherited:
                    os.set_inheritable(descriptor, True)
                pid = os.posix_spawnp(
                    "bash",
                    ["bash"],
                    {**os.environ, **(claim.environment if claim else {})},
                    file_actions=[
                        (os.POSIX_SPAWN_DUP2, stream.fileno(), target)
                        for target, stream in enumerate([script, output, output])
                    ],
                    setsigmask=[],
                    setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],  # which Python ignores
                )
            finally:
                for descriptor in inherited:
                    os.set_inheritable(descriptor, False)
        self._running[pid] = _Running(number, log, time.monotonic(), claim)
        if claim:
            with contextlib.suppress(OSError):  # it is only for show, and the job is running
                claim.name_holder(pid, _label(log))

    def _wait(self, seconds: float) -> None:
        received = signal.sigtimedwait(self._signals, seconds)
        # Ctrl-C reaches the jobs too, and a lower number is delivered first, so it precedes their SIGCHLD.
        if received and received.si_signo != signal.SIGCHLD:
            self._die(signal.Signals(received.si_signo))
        for job, status in self._reap():
            if status and job.claim and self._deserves_another_try(job, job.claim):
                self._pending.append(job.number)
            elif status:
                self._failed.append(job.number)

    def _reap(self) -> list[tuple[_Running, int]]:
        ended = []
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if job := self._running.pop(child[0], None):
                    status = os.waitstatus_to_exitcode(child[1])
                    try:
                        joblog.write_footer(job.log, status, time.monotonic() - job.start)
                    except OSError as error:
                        say(f"error: {explain(error)}")
                        status = status or 1
                    self._release(job.claim)
                    ended.append((job, status))
        return ended

    def _deserves_another_try(self, job: _Running, claim: Claim) -> bool:
        """Whether the GPU failed, and not the job."""
        assert self._allocator
        for gpu in claim.gpus:
            if fault := self._allocator.inventory.fault(gpu):
                warn(f"the job of {job.log} failed on {gpu} ({fault}), so it moves to another GPU")
                return True
        if "busy or unavailable" not in joblog.last_output(job.log):
            return False
        now = time.monotonic()
        if job.number not in self._first_busy:
            say(f"the job of {job.log} found its GPU busy or unavailable; trying again")
        for gpu in claim.gpus:
            self._allocator.rest(gpu, BUSY_PAUSE_SECONDS)
        return now - self._first_busy.setdefault(job.number, now) < BUSY_TIMEOUT_SECONDS

    def _release(self, claim: Claim | None) -> None:
        if claim and self._allocator:
            self._allocator.release(claim)

    def _die(self, cause: signal.Signals) -> None:
        end_descendants()
        self._reap()
        if self._allocator:
            self._allocator.close()
        # A shell script stops at Ctrl-C only if its command dies of the signal.
        signal.signal(cause, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [cause])
        signal.raise_signal(cause)
        raise SystemExit(128 + cause)  # a container's first process survives its own signals


def _open_gpus(array: JobArray) -> GpuAllocator | None:
    # Most of a recipe's commands need no GPU, and pynvml takes as long to import as all the rest.
    from orchestrator.slots.claims import GpuAllocator
    from orchestrator.slots.inventory import Inventory

    inventory = Inventory()
    inventory.check_visible()
    if inventory.absence:
        say(f"{inventory.absence}, so the jobs run without a GPU")
        return None
    allocator = GpuAllocator(
        inventory, _label(array.log), gpus_per_claim=array.gpus, sharing=array.jobs_per_gpu
    )
    if array.gpus > (usable := len(allocator.usable())):
        warn(f"each job asks for {array.gpus} GPUs, and gets the {usable} that can be used here")
    return allocator


def _label(log: str) -> str:
    return f"korch run {os.path.abspath(log)}"
