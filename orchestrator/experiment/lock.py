"""One live run to an experiment, and no job that outlives its run."""

import fcntl
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from orchestrator.base import latency
from orchestrator.base.console import say
from orchestrator.errors import KorchError
from orchestrator.experiment.paths import Experiment

# Tells a job which run it belongs to.
_OWNER_VARIABLE = "KORCH_RUN"
# So a run has one name in all of its experiments.
_BEGAN = time.strftime("%F %T")

_POLL_SECONDS = 0.1
# A job's look at the run lock holds it for an instant.
_RUN_LOCK_PATIENCE_SECONDS = 1.0
_ORPHAN_PATIENCE_SECONDS = 90.0
_STOP_GRACE_SECONDS = 10.0
# The driver touches `owner` this often, and jobs on other hosts look at it as often.
_PULSE_SECONDS = 2.0
# They take the driver for dead after this long without a pulse, plus twice the file system's latency.
_SILENCE_SECONDS = 20.0
# An onlooker cannot wait for a pulse to change, so it allows for cached file times and clocks that differ.
_ONLOOKER_SILENCE_SECONDS = 120.0


class LockHolder(NamedTuple):
    name: str
    alive: bool
    silence: float
    """Seconds since its last pulse; 0 if it is alive and that is as it should be."""


class Ownership:
    """The driver names itself in `owner`, and shows a pulse there. That is all that other hosts go by.

    Locks tell faster, but only on one host: some file systems keep them to each host, and on NFSv3 those of
    a dead host stay. So each host has its own, one for the driver and one that its jobs share.
    """

    def __init__(self, experiment: Experiment) -> None:
        self._root = experiment.root
        self._run_lock = experiment.stamps / f"run.{socket.gethostname()}.lock"
        self._jobs_lock = experiment.stamps / f"jobs.{socket.gethostname()}.lock"
        self._owner = experiment.stamps / "owner"
        self._name = os.environ.get(_OWNER_VARIABLE, "")
        self._pulse, self._pulse_seen_at = 0, time.monotonic()

    @contextmanager
    def own(self, cancel_orphans: Callable[[], None] = lambda: None) -> Iterator[None]:
        with _open(self._run_lock) as lock:
            if not (_take(lock, fcntl.LOCK_EX, _RUN_LOCK_PATIENCE_SECONDS) and self._claim(lock)):
                raise KorchError(
                    f"{self._root} is in use by a live run ({self._read_owner() or 'just starting'}). "
                    "Wait for it or stop it, or give another exp=."
                )
            os.environ[_OWNER_VARIABLE] = self._name
            ended = threading.Event()
            threading.Thread(target=self._show_pulse, args=[ended], daemon=True).start()
            try:
                cancel_orphans()
                self._wait_for_orphans()
                yield
            finally:
                ended.set()
                self.dismiss_jobs()

    def holder(self) -> LockHolder | None:
        """The run that has not let go of the experiment, as an onlooker on any host sees it."""
        try:
            with self._owner.open("rb") as stream:
                self._name = stream.read().decode(errors="replace")
                silence = time.time() - os.fstat(stream.fileno()).st_mtime
            if self._run_is_elsewhere():
                alive = silence < _ONLOOKER_SILENCE_SECONDS
            else:
                with self._run_lock.open("rb") as lock:
                    alive = not _take(lock, fcntl.LOCK_SH, 0)
        except FileNotFoundError:
            return None
        return LockHolder(self._name, alive, 0.0 if alive and silence < _SILENCE_SECONDS else silence)

    def dismiss_jobs(self) -> None:
        if self._read_owner() == self._name:
            self._owner.unlink(missing_ok=True)

    @contextmanager
    def serve(self) -> Iterator[None]:
        """For a job. It gets a KeyboardInterrupt once its run has stopped or died."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, _interrupt)
        if self._run_is_elsewhere():
            latency.eventually(lambda: self._read_owner() == self._name, self._owner)
        with _open(self._jobs_lock) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            if not self._run_is_live():
                raise KeyboardInterrupt
            threading.Thread(target=self._watch_run, daemon=True).start()
            try:
                yield
            finally:
                _ignore_interrupts()

    def _watch_run(self) -> None:
        while self._run_is_live():
            time.sleep(_PULSE_SECONDS if self._run_is_elsewhere() else _POLL_SECONDS)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        # Compiled code does not hear signals.
        time.sleep(_STOP_GRACE_SECONDS)
        os._exit(1)

    def _run_is_live(self) -> bool:
        if not self._name or self._read_owner() != self._name:
            return False
        if self._run_is_elsewhere():
            return self._has_pulse()
        with _open(self._run_lock) as lock:
            return not _take(lock, fcntl.LOCK_SH, 0)

    def _run_is_elsewhere(self) -> bool:
        return f" on {socket.gethostname()} since " not in self._name

    def _claim(self, lock: IO[bytes]) -> bool:
        if latency.exists(self._owner):
            self._name = self._read_owner() or ""
            if self._run_is_elsewhere() and not self._falls_silent(lock):
                return False
            self.dismiss_jobs()
        self._name = f"process {os.getpid()} on {socket.gethostname()} since {_BEGAN}"
        try:
            with self._owner.open("x") as stream:
                stream.write(self._name)
        except FileExistsError:
            return False
        return True

    def _falls_silent(self, own: IO[bytes]) -> bool:
        """Both times are the file server's, since two hosts' clocks may differ."""
        first = None
        while True:
            os.utime(own.fileno())
            try:
                with self._owner.open("rb") as stream:
                    pulse = os.fstat(stream.fileno()).st_mtime
            except FileNotFoundError:
                return True
            if os.fstat(own.fileno()).st_mtime - pulse > _SILENCE_SECONDS + _STOP_GRACE_SECONDS:
                return True
            if first is None:
                say(f"waiting to see whether a run on another host is alive ({self._name})")
            if (first := first or pulse) != pulse:
                return False
            time.sleep(_PULSE_SECONDS / 2)

    def _show_pulse(self, ended: threading.Event) -> None:
        while not ended.wait(_PULSE_SECONDS):
            if (owner := self._read_owner()) == self._name:
                with suppress(OSError):
                    os.utime(self._owner)
            elif owner and not ended.is_set():
                say(f"error: {self._root} was taken over while this run was suspended, by {owner}.")
                os._exit(1)

    def _has_pulse(self) -> bool:
        """Only a change counts, since two hosts' clocks may differ. Opening the file makes NFS look anew."""
        with suppress(OSError), self._owner.open("rb") as stream:
            if (pulse := os.fstat(stream.fileno()).st_mtime_ns) != self._pulse:
                self._pulse, self._pulse_seen_at = pulse, time.monotonic()
        return time.monotonic() - self._pulse_seen_at < _SILENCE_SECONDS + 2 * latency.patience()

    def _read_owner(self) -> str | None:
        try:
            return self._owner.read_text()
        except OSError:
            return None

    def _wait_for_orphans(self) -> None:
        with _open(self._jobs_lock) as lock:
            if _take(lock, fcntl.LOCK_EX, _RUN_LOCK_PATIENCE_SECONDS):
                return
            say("waiting for the jobs of an earlier run to stop")
            if not _take(lock, fcntl.LOCK_EX, _ORPHAN_PATIENCE_SECONDS):
                raise KorchError(
                    f"a job of an earlier run is stuck in {self._root}. "
                    f"`fuser -v {self._jobs_lock}` names it; end it, and run the same command again."
                )


def _interrupt(*_: object) -> None:
    # Ctrl-C and the run's end both reach a job, and the second must not cut its clean-up short.
    _ignore_interrupts()
    raise KeyboardInterrupt


def _ignore_interrupts() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)


def _open(path: Path) -> IO[bytes]:
    """For reading and writing, which NFS needs for shared and for exclusive locks."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("ab+")


def _take(lock: IO[bytes], mode: int, patience: float) -> bool:
    deadline = time.monotonic() + patience
    while True:
        try:
            fcntl.flock(lock, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS / 2)
        else:
            return True
