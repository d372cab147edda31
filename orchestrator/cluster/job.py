"""One submission: its script, its log, and how it ended."""

import contextlib
import os
import re
import shlex
import time
from dataclasses import dataclass
from pathlib import Path

from orchestrator.cluster.queue import Queue
from orchestrator.cluster.scheduler import State
from orchestrator.slots import joblog

_STARTED = "# Running on "
_ENDED = re.compile(r"# Ended \(code (\d+)\)")
# GridEngine resets some of these in spite of -V, and a site may export nothing at all.
_RESTATED = re.compile(r"KORCH_(RUN|LATENCY_WAIT|LOCK_DIR)|PATH|PYTHONPATH|LD_LIBRARY_PATH")
# A shell reports a command that a signal ended as this, plus the signal's number.
_SIGNALLED = 128


class Tail:
    """Follows a file that another host appends to."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read(self) -> bytes:
        """The whole lines that are new. The file is opened anew, since only then does NFS look for news."""
        with self._path.open("rb") as stream:
            stream.seek(self._offset)
            # NFS can show a file's new length before its new bytes, as zeros.
            news = stream.read().partition(b"\0")[0]
        lines = news[: news.rfind(b"\n") + 1]
        self._offset += len(lines)
        return lines


@dataclass(frozen=True)
class Ending:
    words: str  # to follow "it"
    code: int | None = None  # if the command ended by itself
    may_retry: bool = False


class QueueJob:
    def __init__(self, queue: Queue, member: str, command: str, logs: Path, *, gpu: bool) -> None:
        """Submits a shell command. Each submission has a log of its own, which no straggler can write to."""
        self._queue = queue
        self.log = _start_log(logs, member, shlex.join(queue.submit_line(member, gpu=gpu)))
        self.id = queue.submit(member, _script(command, self.log, gpu=gpu), gpu=gpu)
        self.host: str | None = None  # known once it runs
        self.status = "waits in the queue"
        self._time_limit = queue.scheduler.time_limit(queue.site.request(gpu=gpu)) or float("inf")
        self._submitted_at = self._last_seen_waiting = time.monotonic()
        self._missed_at: float | None = None
        self._code: int | None = None
        self._tail = Tail(self.log)

    def read_log(self) -> list[str]:
        """What the command has printed since the last call."""
        printed = []
        with contextlib.suppress(FileNotFoundError):
            for line in self._tail.read().decode(errors="replace").splitlines():
                if line.startswith(_STARTED):
                    self.host = line.removeprefix(_STARTED).split()[0]
                elif ended := _ENDED.match(line):
                    self._code = int(ended[1])
                elif line and not line.startswith("#"):
                    printed.append(line)
        return printed

    def ending(self, patience: float) -> Ending | None:
        """By the log as last read, or else by the scheduler. The log's last line may come `patience` late."""
        if self._code is not None and self._code < _SIGNALLED:
            return Ending(f"exited with code {self._code}", self._code)
        listing = self._queue.listing()
        if listing.asked_at < self._submitted_at:
            return None
        entry = listing.entries.get(self.id)
        failed_start = entry is not None and entry.may_be_failed_start and self.host is None
        if entry and entry.state != State.ENDED and not failed_start:
            self.status, self._missed_at = entry.words, None
            if entry.state == State.WAITING:
                self._last_seen_waiting = listing.asked_at
            if entry.state in (State.WAITING, State.RUNNING):
                return None
            if entry.in_queue:
                self._queue.cancel([self.id])
            return Ending(entry.words, may_retry=entry.state == State.INTERRUPTED)
        self._missed_at = self._missed_at or time.monotonic()
        if self._code is None and time.monotonic() - self._missed_at < patience:
            return None
        if failed_start:
            return Ending("was cancelled before its node started it, as by a failed prolog", may_retry=True)
        if self._missed_at - self._last_seen_waiting >= self._time_limit:
            return Ending("reached its time limit", may_retry=True)
        if self._code is not None:
            return Ending(f"was ended by signal {self._code - _SIGNALLED}")
        left = entry.words if entry else "left the queue"
        if self.host is None:
            return Ending(f"{left} with no word in its log: it was deleted, or its node cannot see the log")
        return Ending(f"{left} before it had finished: it was deleted, or killed for exceeding a limit")


def _start_log(logs: Path, member: str, submit_line: str) -> Path:
    log, attempt = logs / f"{member}.log", 1
    while log.exists():
        attempt += 1
        log = logs / f"{member}.try{attempt}.log"
    joblog.write_header(log, submit_line)
    return log


def _script(command: str, log: Path, *, gpu: bool) -> str:
    restated = {name: value for name, value in os.environ.items() if _RESTATED.fullmatch(name)}
    # A scheduler numbers the devices that it grants by their place on the bus.
    restated |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
    lines = [
        "#!/bin/sh",
        f"exec </dev/null >>{shlex.quote(str(log.absolute()))} 2>&1",
        f'echo "{_STARTED}$(uname -n) as job ${{SLURM_JOB_ID:-$JOB_ID}}"',
        *(f"export {name}={shlex.quote(value)}" for name, value in restated.items()),
        f"cd {shlex.quote(os.getcwd())} && ({command}\n)",
        "code=$?",
        """printf '\\n# Ended (code %s) at %s\\n' "$code" "$(date)\"""",
        # GridEngine would take the codes 99 and 100 for orders.
        '[ "$code" = 0 ]',
    ]
    return "\n".join(lines) + "\n"
