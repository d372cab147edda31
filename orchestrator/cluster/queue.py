"""A family of jobs in the queue. Their names end in the family's, which is how they are told from others.

Unlike an id, a name is known before the job is submitted, so no crash can leave a job unaccounted for.
"""

import shlex
import threading
import time
from dataclasses import dataclass

from orchestrator.base.console import warn
from orchestrator.cluster.gridengine import GridEngine
from orchestrator.cluster.scheduler import Entry, Scheduler, SchedulerError
from orchestrator.cluster.slurm import Slurm
from orchestrator.errors import KorchError

SCHEDULERS: dict[str, type[Scheduler]] = {"slurm": Slurm, "gridengine": GridEngine}


@dataclass(frozen=True)
class Site:
    """A site's settings, as its profile gives them. None of them changes a result."""

    scheduler: str
    all_jobs: str = ""
    cpu_jobs: str = ""
    gpu_jobs: str = ""
    poll_seconds: float = 10

    def __post_init__(self) -> None:
        if self.scheduler not in SCHEDULERS:
            raise KorchError(
                f"the profile has korch-scheduler: {self.scheduler}. Give {' or '.join(SCHEDULERS)}."
            )
        for kind, words in {"all": self.all_jobs, "cpu": self.cpu_jobs, "gpu": self.gpu_jobs}.items():
            try:
                shlex.split(words)
            except ValueError as error:
                raise KorchError(f"the profile has korch-{kind}-jobs: {words}. {error}.") from None

    def request(self, *, gpu: bool) -> list[str]:
        return [*shlex.split(self.all_jobs), *shlex.split(self.gpu_jobs if gpu else self.cpu_jobs)]


@dataclass(frozen=True)
class Listing:
    asked_at: float  # by the monotonic clock
    entries: dict[str, Entry]  # by id


class Queue:
    def __init__(self, site: Site, family: str) -> None:
        self.site, self.family = site, family
        self.scheduler = SCHEDULERS[site.scheduler](site.request(gpu=False), site.request(gpu=True))
        self._listing = Listing(float("-inf"), {})
        self._next_look = 0.0
        self._unanswered = False

    def name(self, member: str) -> str:
        return f"{member}.{self.family}"

    def submit_line(self, member: str, *, gpu: bool) -> list[str]:
        return self.scheduler.submit_line(self.name(member), self.site.request(gpu=gpu))

    def submit(self, member: str, script: str, *, gpu: bool) -> str:
        return self.scheduler.submit(self.name(member), self.site.request(gpu=gpu), script)

    def listing(self) -> Listing:
        """The latest. One question covers all jobs, and is put in the background, as it can take a while."""
        if time.monotonic() >= self._next_look:
            self._next_look = float("inf")
            threading.Thread(target=self._look, daemon=True).start()
        return self._listing

    def members(self) -> list[Entry]:
        entries = self.scheduler.entries()
        return [entry for entry in entries if entry.in_queue and entry.name.endswith(f".{self.family}")]

    def cancel(self, ids: list[str] | None = None) -> bool:
        """These jobs, or the whole family. False, after a warning, if some may be left."""
        try:
            if ids := [entry.id for entry in self.members()] if ids is None else ids:
                self.scheduler.cancel(ids)
        except SchedulerError as error:
            warn(f"jobs named *.{self.family} may be left in the queue: {error}")
            return False
        return True

    def _look(self) -> None:
        asked_at = time.monotonic()
        try:
            self._listing = Listing(asked_at, {entry.id: entry for entry in self.scheduler.entries()})
            self._unanswered = False
        except SchedulerError as error:
            # Jobs go on while the scheduler restarts, and their logs still tell when they end.
            if not self._unanswered:
                warn(f"cannot list the queue, and will keep trying: {error}")
            self._unanswered = True
        finally:
            self._next_look = time.monotonic() + self.site.poll_seconds
