"""Finds and ends every process that this one has started, however deep in a pipeline it is."""

import contextlib
import ctypes
import os
import signal
import time

GRACE_SECONDS = 2.0
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Keep a job's background processes among our descendants after its shell has gone."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_descendants() -> None:
    """Ask once, then insist. Gives up on a process that is stuck in the kernel."""
    start = time.monotonic()
    asked: set[int] = set()
    while (pids := _living_descendants()) and (waited := time.monotonic() - start) < 5 * GRACE_SECONDS:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if waited > GRACE_SECONDS:
                    os.kill(pid, signal.SIGKILL)
                elif pid not in asked:
                    os.kill(pid, signal.SIGTERM)
        asked.update(pids)
        time.sleep(0.02)


def _living_descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    zombies = set()
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as stream:
            state, parent = stream.read().rpartition(b")")[2].split()[:2]
            children.setdefault(int(parent), []).append(pid)
            if state == b"Z":
                zombies.add(pid)
    family = [os.getpid()]
    for pid in family:
        family += children.pop(pid, [])
    return [pid for pid in family[1:] if pid not in zombies]
