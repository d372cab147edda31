"""A worker's process as its pool sees it: started, spoken to without ever blocking, and ended."""

import contextlib
import fcntl
import os
import select
import signal
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

from orchestrator.base.heap import tunables
from orchestrator.errors import KorchError
from orchestrator.slots.protocol import Message, decode
from orchestrator.slots.source import Link, Slot

# A job's bits depend on its thread count, and the slots already use every core.
ONE_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS"], "1"
)


class WorkerProcess:
    def __init__(self, command: Sequence[str], slot: Slot, log: Path) -> None:
        self.log = log
        self.ended = False
        self._kill_signal = slot.kill_signal
        self._unsent = b""
        self._unread = b""
        arguments = [*slot.launcher, *command]
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as errors:
            tether, self._lifeline = os.pipe()
            try:
                # In a session of its own, Ctrl-C reaches only the pool, which then ends the worker.
                self._process = subprocess.Popen(
                    arguments,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    env={**os.environ, **ONE_THREAD, **tunables(), **slot.environment},
                    pass_fds=[tether, *slot.descriptors],
                    start_new_session=True,
                )
                _kill_when_closed(tether, self._process.pid, slot.kill_signal)
            except OSError as error:
                os.close(self._lifeline)
                raise KorchError(f"cannot start a worker with {arguments[0]}: {error.strerror}") from None
            finally:
                os.close(tether)
        assert self._process.stdin and self._process.stdout
        self._stdin, self._stdout = self._process.stdin, self._process.stdout
        os.set_blocking(self._stdin.fileno(), False)
        os.set_blocking(self._stdout.fileno(), False)

    @property
    def pid(self) -> int:
        return self._process.pid

    def send(self, message: bytes = b"") -> None:
        self._unsent += message
        # A worker that has died is noticed by `receive`.
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            while self._unsent:
                self._unsent = self._unsent[os.write(self._stdin.fileno(), self._unsent) :]

    def receive(self) -> list[Message]:
        """The messages that have arrived. Sets `ended` if no more will."""
        self.send()
        # Its children may keep the pipe open. It is not reaped yet, so that its pid stays ours to signal.
        self.ended = bool(os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))
        with contextlib.suppress(BlockingIOError):
            while chunk := os.read(self._stdout.fileno(), 1 << 16):
                self._unread += chunk
            self.ended = True
        *lines, self._unread = self._unread.split(b"\n")
        messages = []
        for line in filter(None, lines):
            if message := decode(line):
                messages.append(message)
            else:
                with self.log.open("ab") as log:
                    log.write(line + b"\n")
        return messages

    def show_stack(self) -> None:
        """Have a hung worker write where it stands to its log, which ends it."""
        os.kill(self._process.pid, signal.SIGUSR1)
        wait_for_any([self], 1.0)

    def kill(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, self._kill_signal)

    def stop(self) -> int:
        """End it and its children. Gives its exit code, or minus the signal."""
        self.kill()
        if not self._stdin.closed:
            self._stdin.close()
            self._stdout.close()
            os.close(self._lifeline)
        try:
            return self._process.wait(timeout=10)
        except subprocess.TimeoutExpired:
            return -signal.SIGKILL  # stuck in the driver; it keeps its lock until it does end

    def watch(self, poller: select.poll) -> float:
        """Have the poller wake when there is news. Gives the seconds after which to look in any case."""
        poller.register(self._stdout, select.POLLIN)
        if self._unsent:
            poller.register(self._stdin, select.POLLOUT)
        return float("inf")


def wait_for_any(workers: Iterable[Link], seconds: float) -> None:
    poller = select.poll()
    poller.poll(min([seconds, *(worker.watch(poller) for worker in workers)]) * 1000)


def describe_status(status: int) -> str:
    if status >= 0:
        return f"exited with code {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


def _kill_when_closed(read_end: int, group: int, kill_signal: int) -> None:
    """Have the kernel kill a process group as soon as the pipe's other end closes, as it does when we die.

    A worker also exits at the end of its input, but not while it is suspended, still importing or stuck
    in C code. Unlike PR_SET_PDEATHSIG, this follows our process and not the thread that started the worker.
    """
    with contextlib.suppress(OSError):  # some sandboxes lack it
        fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(read_end, fcntl.F_SETSIG, kill_signal)
        fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)
