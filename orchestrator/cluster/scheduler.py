"""What korch needs of a scheduler. Every request is in the site's own words, and is passed on as it is."""

import os
import re
import shlex
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from orchestrator.errors import KorchError

_ANSWER_SECONDS = 120


class State(Enum):
    WAITING = auto()
    RUNNING = auto()
    ENDED = auto()  # and only its log can tell how
    INTERRUPTED = auto()  # through no fault of its own, so another try may succeed
    STOPPED = auto()  # on purpose, or for a reason that another try would meet again


@dataclass(frozen=True)
class Entry:
    """A job as the scheduler lists it."""

    id: str
    name: str
    state: State
    words: str  # what has happened to it, to follow "it"
    in_queue: bool = True  # SLURM also lists the jobs that have recently left
    may_be_failed_start: bool = False  # which it is, if its script never began


class SchedulerError(KorchError):
    """One of the scheduler's programs is missing, or has refused."""


class Scheduler(ABC):
    @abstractmethod
    def __init__(self, *requests: Sequence[str]) -> None:
        """All that its jobs may ask for."""

    @abstractmethod
    def submit_line(self, name: str, request: Sequence[str]) -> list[str]:
        """A command that reads a job script from its standard input, and prints the job's id first."""

    def submit(self, name: str, request: Sequence[str], script: str) -> str:
        line = self.submit_line(name, request)
        answer = self.ask(line, script)
        # A site's wrapper may greet first, and SLURM may add the cluster's name.
        if not (found := re.search(r"^\d+(;\S+)?$", answer, re.MULTILINE)):
            raise SchedulerError(f"{line[0]} printed no job id, but: {answer.strip()[:200]}")
        return found[0]

    @abstractmethod
    def check(self, request: Sequence[str]) -> None:
        """Raise if such a job could never run."""

    @abstractmethod
    def entries(self) -> list[Entry]:
        """This user's jobs."""

    @abstractmethod
    def cancel(self, ids: Sequence[str]) -> None: ...

    def time_limit(self, request: Sequence[str]) -> float | None:
        """In seconds, where the scheduler will not say that it ended a job for its time."""
        return None

    def environment(self) -> dict[str, str]:
        """For its programs, which pass it on to jobs. This host's devices mean nothing on another."""
        ours = ("CUDA_VISIBLE_DEVICES", "KORCH_HELD_GPUS")
        return {name: value for name, value in os.environ.items() if name not in ours}

    def ask(self, command: Sequence[str], script: str = "") -> str:
        try:
            # In a session of its own, so that Ctrl-C cannot cut a cancellation short.
            answer = subprocess.run(
                command,
                input=os.fsencode(script),
                capture_output=True,
                env=self.environment(),
                timeout=_ANSWER_SECONDS,
                start_new_session=True,
            )
        except FileNotFoundError:
            raise SchedulerError(
                f"{command[0]} is not on the PATH of {os.uname().nodename}. "
                "Run this where jobs are submitted, or load the scheduler's module."
            ) from None
        except subprocess.TimeoutExpired:
            raise SchedulerError(f"{command[0]} gave no answer in {_ANSWER_SECONDS} s.") from None
        if answer.returncode:
            words = (answer.stderr + answer.stdout).decode(errors="replace").strip().splitlines()
            raise SchedulerError("\n  ".join([f"`{shlex.join(command)}` says:", *words[:20]]))
        return answer.stdout.decode(errors="replace")
