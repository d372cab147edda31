"""Where a pool's slots come from, and how a worker is started in one."""

import select
import signal
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from orchestrator.errors import KorchError
from orchestrator.slots.protocol import Message


@dataclass(frozen=True)
class SlotRequest:
    """What a step of a run asks of the machine."""

    gpus: int | None  # None: every visible GPU; 0: the CPU
    cpus: int
    use_gpu: Literal["yes", "no", "wait", "optional"] | None = None  # None: wait if the host has GPUs
    jobs_per_gpu: int | Literal["auto"] = 1
    label: str = ""  # shown to waiters and by `korch gpus`
    max_jobs: int = 1  # the most jobs in one `Pool.run`
    hang_timeout: float = 600  # seconds that a job may go without a heartbeat
    announce: bool = True  # whether to say which slots these are
    busy_timeout: float = 120  # seconds of "busy or unavailable" before a GPU is left out
    min_jobs: int = 1  # so many workers start at once, even for a smaller batch

    @property
    def wants_gpus(self) -> bool:
        return self.use_gpu != "no" and self.gpus != 0

    def __post_init__(self) -> None:
        if self.gpus is not None and self.gpus < 0:
            raise KorchError(f"gpu={self.gpus} is not a number of GPUs. Give 0 for the CPU, or more.")
        if self.jobs_per_gpu != "auto" and self.jobs_per_gpu < 1:
            raise KorchError(f"jobs_per_gpu={self.jobs_per_gpu} would run nothing. Give 1 or more, or auto.")
        if self.gpus == 0 and self.use_gpu in ("yes", "wait"):
            raise KorchError(f"use_gpu={self.use_gpu} contradicts --resources gpu=0. Drop one of them.")


class Link(Protocol):
    """A pool's hold on one worker. `WorkerProcess` is the usual kind, and explains the methods."""

    log: Path
    ended: bool

    def send(self, message: bytes) -> None: ...

    def receive(self) -> list[Message]: ...

    def watch(self, poller: select.poll) -> float: ...

    def show_stack(self) -> None: ...

    def kill(self) -> None: ...

    def stop(self) -> int: ...


@dataclass(frozen=True, eq=False)
class Slot:
    """The right to start one worker. The worker says, once it is up, on which host and device it is."""

    name: str  # for messages; a slot that is offered again has the same name
    environment: Mapping[str, str] = field(default_factory=dict)
    launcher: Sequence[str] = ()  # goes in front of the worker's command, as `srun` would
    descriptors: Sequence[int] = ()  # locks that the worker inherits
    start_timeout: float = 900  # seconds; infinite for a worker that waits in a queue
    kill_signal: int = signal.SIGKILL  # a launcher may need a gentler one, to end its worker first
    link: Link | None = None  # to a worker that a scheduler has started already


class SlotSource(Protocol):
    """No method blocks. One that finds that no slot will ever come raises a KorchError."""

    def acquire(self, wanted: int) -> list[Slot]:
        """The further slots that can be had now, towards `wanted` in all. The pool keeps asking."""

    def outlook(self, wanted: int) -> tuple[int, list[str]]:
        """How many slots the run has a claim to, held or not, and what keeps any of them from it."""

    def release(self, slot: Slot) -> None:
        """Its worker has ended."""

    def owed(self, had_turn: Collection[Slot], useful: int) -> list[Slot]:
        """Between iterations: the slots that other runs should have."""
        return []

    def fault(self, slot: Slot) -> str | None:
        """Why the slot's worker should be stopped at once."""
        return None

    def memory(self, slot: Slot) -> tuple[int, int] | None:
        """Bytes used and in all on the slot's GPU, if known."""
        return None

    def rest(self, slot: Slot, seconds: float) -> None:
        """Do not offer this slot again for a while. Going through a scheduler again is rest enough."""
        return

    def condemn(self, slot: Slot, reason: str) -> None:
        """Never offer this slot again."""

    def close(self) -> None:
        """Its pool has ended."""
        return
