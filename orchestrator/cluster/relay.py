"""Both ends of a worker in the queue: `python -m orchestrator.cluster.relay EXP MAILBOX COMMAND…`.

A batch job has no standard streams, so two files on the shared disk carry the pool's messages. To those, the
two ends add `stack` and `leave`.
"""

import contextlib
import select
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from orchestrator.base.console import say
from orchestrator.base.latency import await_file
from orchestrator.cluster.job import QueueJob, Tail
from orchestrator.errors import KorchError, explain
from orchestrator.experiment.lock import Ownership
from orchestrator.experiment.paths import Experiment
from orchestrator.slots.process import WorkerProcess, describe_status, wait_for_any
from orchestrator.slots.protocol import Message, decode, encode
from orchestrator.slots.source import Slot

# The longer a job has run, the less its end is looked for: a delay of 5%, for few reads of a shared disk.
_PAUSE_PER_QUIET_SECOND = 0.05
_SHORTEST_PAUSE_SECONDS = 0.005
_LONGEST_PAUSE_SECONDS = 0.1


class Mailbox:
    """One end. Each file has one writer, so appending is safe on NFS too."""

    def __init__(self, incoming: Path, outgoing: Path) -> None:
        self.paths = incoming, outgoing
        self._tail = Tail(incoming)
        self._last_news = self._last_look = time.monotonic()

    @property
    def pause(self) -> float:
        """Seconds until the next look is due."""
        interval = (self._last_look - self._last_news) * _PAUSE_PER_QUIET_SECOND
        interval = min(max(interval, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
        return max(0.0, self._last_look + interval - time.monotonic())

    def send(self, message: bytes) -> None:
        with self.paths[1].open("ab") as stream:
            stream.write(message)

    def receive(self) -> list[bytes]:
        self._last_look = time.monotonic()
        return self._tail.read().splitlines()

    def expect_news(self) -> None:
        self._last_news = time.monotonic()


def _files(directory: Path) -> tuple[Path, Path]:
    return directory / "to-worker", directory / "to-pool"


def make_mailbox(directory: Path) -> Mailbox:
    """The pool's end. Both files exist from the start: NFS remembers for long that a file was missing."""
    directory.mkdir(parents=True)
    to_worker, to_pool = _files(directory)
    to_worker.touch()
    to_pool.touch()
    return Mailbox(to_pool, to_worker)


class QueuedWorker:
    """The pool's `Link` to a worker in the queue."""

    def __init__(self, job: QueueJob, mailbox: Mailbox) -> None:
        self.job, self.log = job, job.log
        self.ended = self.came_up = False
        self._mailbox = mailbox
        self._status = 0

    def send(self, message: bytes) -> None:
        self._mailbox.send(message)
        self._mailbox.expect_news()

    def receive(self) -> list[Message]:
        if self._mailbox.pause:
            return []
        messages = [message for line in self._mailbox.receive() if (message := decode(line))]
        self.came_up |= any(message["korch"] == "ready" for message in messages)
        if messages and messages[-1]["korch"] == "ended":
            self.ended, self._status = True, messages.pop()["status"]
        return messages

    def watch(self, poller: select.poll) -> float:
        return self._mailbox.pause

    def show_stack(self) -> None:
        self.send(encode("stack"))

    def kill(self) -> None:
        with contextlib.suppress(OSError):  # its job is cancelled as well
            self.send(encode("leave"))

    def stop(self) -> int:
        self.kill()
        return self._status


def run_worker(directory: Path, command: Sequence[str]) -> None:
    """The queue job's end: runs the worker, and carries its messages until it or its pool has gone."""
    to_worker, to_pool = _files(directory)
    await_file(to_worker)
    await_file(to_pool)
    mailbox = Mailbox(to_worker, to_pool)
    worker = WorkerProcess(command, Slot("this job's"), Path("/dev/stderr"))
    try:
        while not worker.ended:
            wait_for_any([worker], mailbox.pause)
            for message in worker.receive():
                if (kind := message.pop("korch")) != "heartbeat":
                    mailbox.expect_news()
                mailbox.send(encode(kind, **message))
            if not mailbox.pause and not _deliver(mailbox, worker):
                return
        say(f"the worker {describe_status(worker.stop())}")
        mailbox.send(encode("ended", status=worker.stop()))
    except FileNotFoundError:
        return  # the pool has ended, and taken the mailbox with it
    finally:
        worker.stop()


def _deliver(mailbox: Mailbox, worker: WorkerProcess) -> bool:
    for line in mailbox.receive():
        match decode(line):
            case {"korch": "leave"}:
                return False
            case {"korch": "stack"}:
                worker.show_stack()
            case _:
                worker.send(line + b"\n")
    return True


def main(root: str, mailbox: str, *command: str) -> int:
    try:
        with Ownership(Experiment(Path(root))).serve():
            run_worker(Path(mailbox), command)
    except KeyboardInterrupt:
        return 130
    except (KorchError, OSError) as error:
        say(f"error: {explain(error)}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
