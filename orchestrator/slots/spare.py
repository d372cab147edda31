"""A worker beside the slots, on idle CPU time and a little of theirs. No method waits for it."""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestrator.errors import KorchError
from orchestrator.slots import joblog
from orchestrator.slots.kernel_files import read_or_empty
from orchestrator.slots.process import WorkerProcess
from orchestrator.slots.protocol import encode, unpack_error
from orchestrator.slots.source import Slot

# It has no descriptor of a lock, and sees no GPU.
_SLOT = Slot("spare CPU time", {"CUDA_VISIBLE_DEVICES": ""})
# On a core that a slot keeps busy, it gets a quarter of the time.
_NICENESS = 5
_TURN_SECONDS = 0.1
# With less of a turn than this, it has shared its core.
_WHOLE_TURN = 0.7


class SpareWorker:
    """It runs one job at a time, and dies with this process, as a pool's workers do."""

    def __init__(self, command: Sequence[str], log: Path, hang_timeout: float) -> None:
        self._process = WorkerProcess(command, _SLOT, log)
        _put_behind(self._process.pid)
        self._closed = threading.Event()
        threading.Thread(target=self._escort, daemon=True).start()
        self._hang_timeout = hang_timeout
        self._last_heard = time.monotonic()

    def begin(self, payload: dict[str, Any], log: Path) -> None:
        joblog.write_header(log, _SLOT.name)
        job = {"payload": payload, "log": str(log.absolute()), "hang_timeout": self._hang_timeout}
        self._process.send(encode("job", id=0, lane=0, splits=1, **job))
        self._last_heard = time.monotonic()

    def result(self) -> dict[str, Any] | None:
        """None while the job runs. After a KorchError, the worker is of no more use."""
        for message in self._process.receive():
            self._last_heard = time.monotonic()
            if message["korch"] == "done":
                return dict(message["result"])
            if message["korch"] == "failed":
                raise KorchError(str(unpack_error(message["error"])))
        if self._process.ended:
            raise KorchError("its process died")
        if time.monotonic() - self._last_heard > self._hang_timeout:
            raise KorchError(f"it made no progress for {self._hang_timeout:g} s")
        return None

    def cpu_seconds(self) -> float:
        """Of its process so far, start and all. They can be read until `close`, also after its death."""
        fields = read_or_empty(f"/proc/{self._process.pid}/stat").rpartition(")")[2].split()
        return sum(map(int, fields[11:13])) / os.sysconf("SC_CLK_TCK")

    def close(self) -> None:
        self._process.kill()
        self._closed.set()

    def _escort(self) -> None:
        """Moves it on whenever it shares a core, and reaps it in the end.

        An iteration waits for its slowest slot. Linux would leave the worker on one slot's core, where
        each of its seconds costs every slot a second.
        """
        allowed = os.sched_getaffinity(0)
        cores, before, pinned = itertools.cycle(sorted(allowed)), 0.0, False
        while not self._closed.wait(_TURN_SECONDS):
            now = self.cpu_seconds()
            shared = 0 < now - before < _WHOLE_TURN * _TURN_SECONDS
            if shared or pinned:
                _confine(self._process.pid, {next(cores)} if shared else allowed)
            before, pinned = now, shared
        self._process.stop()


def _confine(pid: int, cores: set[int]) -> None:
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            os.sched_setaffinity(int(thread), cores)


def _put_behind(pid: int) -> None:
    """For the cores; and first, if memory runs out. A sandbox may refuse any of these."""
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, pid, os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS)
    # Linux may share the cores among sessions first, and each worker is a session.
    for name, value in (("autogroup", _NICENESS), ("oom_score_adj", 1000)):
        with contextlib.suppress(OSError):
            Path(f"/proc/{pid}/{name}").write_text(str(value))
