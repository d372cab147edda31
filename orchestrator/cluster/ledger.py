"""`stamps/queue.json`: which jobs in the queue are this experiment's. It outlasts a run that is killed."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from orchestrator.base.console import say
from orchestrator.base.files import read_record_or_empty, write_record
from orchestrator.base.wording import counted
from orchestrator.cluster.queue import Queue, Site
from orchestrator.cluster.scheduler import SchedulerError
from orchestrator.experiment.paths import Experiment

FORMAT_VERSION = 1

_LEAVING_SECONDS = 60


@dataclass(frozen=True)
class Ledger:
    site: Site
    family: str
    """How the names of the run's jobs end."""

    @staticmethod
    def new(site: Site) -> "Ledger":
        return Ledger(site, f"korch-{os.urandom(5).hex()}")

    @staticmethod
    def from_fields(fields: dict[str, Any]) -> "Ledger":
        return Ledger(Site(**fields["site"]), fields["family"])

    @contextmanager
    def recorded(self, experiment: Experiment) -> Iterator[None]:
        """On the way out, whatever the run still has in the queue is cancelled."""
        write_record(_path(experiment), FORMAT_VERSION, {**asdict(self), "place": _place(experiment)})
        try:
            yield
        finally:
            if Queue(self.site, self.family).cancel():
                _forget(experiment)


def cancel_leftovers(experiment: Experiment) -> None:
    """The jobs of a run that died. Call it as the experiment's owner."""
    if not (fields := read_record_or_empty(_path(experiment), FORMAT_VERSION)):
        return
    # A copy of a running experiment must leave the original's jobs alone.
    if fields["place"] == _place(experiment):
        dead = Ledger.from_fields(fields)
        queue = Queue(dead.site, dead.family)
        with suppress(SchedulerError):
            if left := queue.members():
                say(f"cancelling {counted(len(left), 'job')} that an earlier run left in the queue")
        if not queue.cancel():
            return
        # Where locks do not reach across hosts, only the scheduler knows when they have stopped writing.
        deadline = time.monotonic() + _LEAVING_SECONDS
        with suppress(SchedulerError):
            while queue.members() and time.monotonic() < deadline:
                time.sleep(1)
    _forget(experiment)


def _forget(experiment: Experiment) -> None:
    shutil.rmtree(experiment.mail, ignore_errors=True)
    _path(experiment).unlink(missing_ok=True)


def _path(experiment: Experiment) -> Path:
    return experiment.stamps / "queue.json"


def _place(experiment: Experiment) -> int:
    """The same after a move and from any host, but not in a copy."""
    return experiment.stamps.stat().st_ino
