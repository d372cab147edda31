"""A shared file system may show a file some time after another host has written it."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from orchestrator.errors import KorchError

# Seconds. A run on several hosts sets it for all of its processes; on one host nothing is waited for.
VARIABLE = "KORCH_LATENCY_WAIT"

_POLL_SECONDS = 0.1


def patience() -> float:
    return float(os.environ.get(VARIABLE, 0))


def exists(path: Path) -> bool:
    """NFS remembers a failed look-up for up to a minute, unless the directory is opened meanwhile."""
    _look_anew(path)
    return path.exists()


def eventually(condition: Callable[[], bool], about: Path) -> bool:
    """`about` is the file on which the condition turns."""
    deadline = time.monotonic() + patience()
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        _look_anew(about)
    return holds


def appears(path: Path) -> bool:
    return eventually(path.exists, path)


def await_file(path: Path) -> None:
    """For a file that is known to have been written. Its absence is not damage, so nothing is discarded."""
    if VARIABLE in os.environ and not appears(path):
        raise KorchError(describe_late(path))


def _look_anew(path: Path) -> None:
    for directory in path.parents:
        with suppress(OSError):
            os.close(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))
            return


def describe_late(path: Path) -> str:
    return (
        f"{path} was written, but has not appeared on {os.uname().nodename} in {patience():g} s. "
        "No job failed. If the shared file system is that slow, raise --latency-wait and run again."
    )
