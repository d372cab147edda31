"""The pool for a step, on this host, in the queue or across an allocation."""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from orchestrator.base.latency import await_file
from orchestrator.cluster.allocation import AllocationSlots, reaches_other_hosts
from orchestrator.cluster.ledger import Ledger
from orchestrator.cluster.queue import Queue
from orchestrator.cluster.workers import QueueSlots
from orchestrator.experiment.paths import Experiment
from orchestrator.slots.pool import Job, Outcome, Pool, SlotRequest
from orchestrator.slots.source import SlotSource
from orchestrator.slots.timesheet import Timesheet

_PYTHON = (sys.executable, "-P", "-m")


class _PatientPool(Pool):
    def run(self, jobs: Sequence[Job]) -> Iterator[Outcome]:
        """A job is done once its output can be seen from here."""
        for outcome in super().run(jobs):
            if output := jobs[outcome.index].payload.get("output"):
                await_file(Path(output))
            yield outcome


def worker_command(experiment: Experiment, step: str) -> list[str]:
    return [*_PYTHON, "orchestrator.workflow.worker", str(experiment.root), step]


def open_pool(
    experiment: Experiment,
    step: str,
    request: SlotRequest,
    ledger: Ledger | None,
    timesheet: Timesheet | None = None,
) -> Pool:
    worker = worker_command(experiment, step)
    source: SlotSource | None = None
    if ledger:
        source = QueueSlots(
            request,
            Queue(ledger.site, f"{step}.{ledger.family}"),
            [*_PYTHON, "orchestrator.cluster.relay", str(experiment.root)],
            worker,
            mail=experiment.mail / f"{step}.{os.urandom(4).hex()}",
            logs=experiment.queue_logs / step,
        )
    elif reaches_other_hosts():
        source = AllocationSlots(request)
    return _PatientPool(worker, request, experiment.logs, source, timesheet)
