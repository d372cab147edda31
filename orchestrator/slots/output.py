"""Inside a worker, sends whatever is printed to the log of the job that printed it."""

import contextlib
import ctypes
import io
import os
import sys
import threading
from collections.abc import Iterator


class JobOutput(io.TextIOBase):
    """Stands in for sys.stdout and sys.stderr, and steers descriptors 1 and 2.

    Python's output follows the thread. A C library's can only follow the process, so while jobs share
    a worker it goes to the log of the newest. Between jobs, all goes to the worker's own log.
    """

    def __init__(self) -> None:
        self.worker_log = os.dup(2)
        self._logs: dict[int, int] = {}  # by thread, oldest first
        self._lock = threading.Lock()
        self._libc = ctypes.CDLL(None)
        os.dup2(2, 1)
        sys.stdout.flush()
        sys.stdout = sys.stderr = self

    def write(self, text: str) -> int:
        data = text.encode(errors="backslashreplace")
        while data:
            data = data[os.write(self.fileno(), data) :]
        return len(text)

    def fileno(self) -> int:
        return self._logs.get(threading.get_ident(), 2)

    def writable(self) -> bool:
        return True

    @contextlib.contextmanager
    def to(self, path: str) -> Iterator[None]:
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        with self._lock:
            self._logs[threading.get_ident()] = descriptor
            self._steer()
        try:
            yield
        finally:
            with self._lock:
                del self._logs[threading.get_ident()]
                self._steer()
            os.close(descriptor)

    def _steer(self) -> None:
        self._libc.fflush(None)
        target = next(reversed(self._logs.values()), self.worker_log)
        os.dup2(target, 1)
        os.dup2(target, 2)
