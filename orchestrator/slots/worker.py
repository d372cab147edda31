"""The worker's side of the pool: open the device once, then run jobs on it until the pool goes away."""

import contextlib
import faulthandler
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NoReturn, Protocol, TypeVar

from orchestrator.slots.gauges import Gauges
from orchestrator.slots.output import JobOutput
from orchestrator.slots.protocol import (
    DeviceBusyError,
    DeviceLostError,
    Message,
    OutOfMemoryError,
    decode,
    encode,
    pack_error,
)
from orchestrator.slots.timesheet import INPUT, Stopwatch, core_wait_clock

__all__ = ["DeviceBusyError", "DeviceLostError", "Handler", "JobContext", "OutOfMemoryError", "serve"]

# Each heartbeat wakes the pool, and from a queue job it is a write to the shared disk.
_HEARTBEATS_PER_HANG_TIMEOUT = 20

_Item = TypeVar("_Item")


class JobContext:
    def __init__(
        self,
        splits: int = 1,
        send_heartbeat: Callable[[], None] = lambda: None,
        stopwatch: Stopwatch | None = None,
        hang_timeout: float = float("inf"),
        crashes: int = 0,
    ) -> None:
        self.crashes = crashes  # of this job's earlier attempts
        self.splits = splits  # into how many parts to cut each minibatch, accumulating their gradients
        self._send_heartbeat = send_heartbeat
        self._last_heartbeat = time.monotonic()
        self._heartbeat_seconds = hang_timeout / _HEARTBEATS_PER_HANG_TIMEOUT
        self._stopwatch = stopwatch or Stopwatch()

    def begin(self, phase: str) -> None:
        """Charge the time from now on to this phase of `stopwatch`. A job begins in COMPUTE."""
        self._stopwatch.begin(phase)

    def awaiting(self, items: Iterable[_Item]) -> Iterator[_Item]:
        """Charge the wait for each item to INPUT."""
        phase = self._stopwatch.begin(INPUT)
        for item in items:
            self._stopwatch.begin(phase)
            yield item
            phase = self._stopwatch.begin(INPUT)
        self._stopwatch.begin(phase)

    def heartbeat(self) -> None:
        """Show that the job advances. Cheap enough to call for each minibatch."""
        now = time.monotonic()
        if now - self._last_heartbeat >= self._heartbeat_seconds:
            self._last_heartbeat = now
            self._send_heartbeat()

    def log(self, line: str) -> None:
        sys.stderr.write(f"{line}\n")


class Handler(Protocol):
    def __call__(self, payload: dict[str, Any], context: JobContext) -> dict[str, Any]: ...


def serve(open_device: Callable[[Literal["cpu", "cuda"]], Callable[[], Handler]]) -> NoReturn:
    """`open_device` is called once. The factory that it returns is called once in each lane's thread.

    Jobs that share a device are threads of this process, since a GPU in exclusive mode admits only one.
    """
    _Server().run(open_device)


class _Server:
    def __init__(self) -> None:
        # The messages move to private descriptors, out of reach of anything that prints or reads.
        self._incoming = os.fdopen(os.dup(0), "rb")
        self._outgoing = os.fdopen(os.dup(1), "wb")
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        self._output = JobOutput()
        self._sending = threading.Lock()
        self._jobs: queue.SimpleQueue[Message] = queue.SimpleQueue()
        faulthandler.enable(2)
        # The pool ends a hung worker with this signal, so that its log shows where it stood.
        faulthandler.register(signal.SIGUSR1, self._output.worker_log, chain=True)

    def run(self, open_device: Callable[[Literal["cpu", "cuda"]], Callable[[], Handler]]) -> NoReturn:
        threading.Thread(target=self._listen, daemon=True).start()
        device = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        try:
            make_handler = open_device("cuda" if device else "cpu")
        except Exception as error:
            self._send(_failure(None, error))
            os._exit(1)
        self._gauges = Gauges(on_gpu=bool(device))
        self._send(encode("ready", host=os.uname().nodename, device=device or "cpu"))
        lanes: dict[int, queue.SimpleQueue[Message]] = {}
        while True:
            job = self._jobs.get()
            if job["lane"] not in lanes:
                jobs = lanes[job["lane"]] = queue.SimpleQueue()
                threading.Thread(target=self._run_lane, args=(make_handler, jobs), daemon=True).start()
            lanes[job["lane"]].put(job)

    def _listen(self) -> None:
        try:
            for line in self._incoming:
                if message := decode(line):
                    self._jobs.put(message)
        finally:
            os._exit(0)  # the pool is gone, so nobody wants the jobs in flight

    def _run_lane(self, make_handler: Callable[[], Handler], jobs: queue.SimpleQueue[Message]) -> None:
        handler: Handler | None = None
        core_wait = core_wait_clock()
        while True:
            job = jobs.get()
            with contextlib.ExitStack() as stack:
                try:
                    stack.enter_context(self._output.to(job["log"]))
                    if handler is None:
                        handler = make_handler()
                    reply = self._run_job(handler, job, core_wait)
                except BaseException as error:
                    reply = _failure(job["id"], error)
            self._send(reply)

    def _run_job(self, handler: Handler, job: Message, core_wait: Callable[[], float]) -> bytes:
        heartbeat = encode("heartbeat", id=job["id"])
        before, stopwatch = self._gauges.read(), Stopwatch(core_wait)
        context = JobContext(
            job["splits"],
            lambda: self._send(heartbeat),
            stopwatch,
            job["hang_timeout"],
            job.get("crashes", 0),
        )
        result = handler(job["payload"], context)
        measured = {"seconds": stopwatch.read(), "gauges": self._gauges.since(before)}
        return encode("done", id=job["id"], result=result, **measured)

    def _send(self, message: bytes) -> None:
        try:
            with self._sending:
                self._outgoing.write(message)
                self._outgoing.flush()
        except BrokenPipeError:
            os._exit(0)


def _failure(job_id: int | None, error: BaseException) -> bytes:
    packed = pack_error(error)
    with contextlib.suppress(OSError):  # the log's disk may be what is full
        if packed["kind"] == "JobCrashedError":
            traceback.print_exception(error)
        else:
            print(f"{packed['kind']}: {error}")
    return encode("failed", id=job_id, error=packed)
