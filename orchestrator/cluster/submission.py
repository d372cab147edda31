"""A step in the queue: submitted, followed, and submitted again when the cluster interrupts it."""

import sys
import time
from pathlib import Path

from orchestrator.base import latency
from orchestrator.base.console import say, warn
from orchestrator.cluster.job import Ending, QueueJob
from orchestrator.cluster.queue import Queue
from orchestrator.errors import KorchError
from orchestrator.experiment.last_run import EXIT_REPORTED, failure_file
from orchestrator.experiment.paths import Experiment
from orchestrator.slots import joblog

_MOST_FRUITLESS_TRIES = 3
_QUIET_WAIT_SECONDS = 30


class Submission:
    def __init__(
        self, experiment: Experiment, queue: Queue, name: str, command: str, outputs: list[Path], *, gpu: bool
    ) -> None:
        self._experiment, self._queue, self._name, self._command = experiment, queue, name, command
        self._outputs, self._gpu = outputs, gpu
        self._furthest = self._progress()
        self._fruitless = 0
        self._ended_at: float | None = None
        self._speak_at = 0.0
        self._submit()

    def is_done(self) -> bool:
        """Raises a KorchError if it has failed. Meanwhile its output goes to the terminal."""
        sys.stderr.write("".join(f"{line}\n" for line in self.job.read_log()))
        ending = self.job.ending(latency.patience())
        if ending is None:
            if self.job.host is None and time.monotonic() > self._speak_at:
                self._speak_at = float("inf")
                say(f"{self._title} {self.job.status}")
            return False
        if ending.code == 0:
            return all(map(self._has_appeared, self._outputs))
        if ending.code == EXIT_REPORTED:
            report = failure_file(self._experiment, self._name)
            if not self._has_appeared(report):
                return False
            raise KorchError(report.read_text(errors="replace"))
        # A step that was killed outright could not cancel its workers.
        Queue(self._queue.site, self._queue.name(self._name)).cancel()
        self._try_again(ending)
        return False

    @property
    def _title(self) -> str:
        return f"{self._name} (job {self.job.id})"

    def _submit(self) -> None:
        logs = self._experiment.queue_logs
        self.job = QueueJob(self._queue, self._name, self._command, logs, gpu=self._gpu)
        self._speak_at = time.monotonic() + _QUIET_WAIT_SECONDS

    def _has_appeared(self, path: Path) -> bool:
        self._ended_at = self._ended_at or time.monotonic()
        if latency.exists(path):
            return True
        if time.monotonic() - self._ended_at > latency.patience():
            raise KorchError(latency.describe_late(path))
        return False

    def _try_again(self, ending: Ending) -> None:
        if not ending.may_retry:
            raise KorchError(
                f"{self._title} {ending.words}. Its log is {self.job.log}. "
                "The same command carries on from here."
            )
        progress = self._progress()
        self._fruitless = 0 if progress > self._furthest else self._fruitless + 1
        self._furthest = max(progress, self._furthest)
        if self._fruitless >= _MOST_FRUITLESS_TRIES:
            raise KorchError(
                f"{self._title} {ending.words}, and has got no further in {self._fruitless} tries. "
                f"See whether the profile's request suits it.\n{joblog.excerpt(self.job.log)}"
            )
        warn(f"{self._title} {ending.words}, so it is submitted again")
        self._submit()

    def _progress(self) -> tuple[int, int]:
        """The newest checkpoint, and the jobs that have finished from it. Both outlast an interruption."""
        checkpoints = self._experiment.checkpoints
        newest = max(checkpoints.kept(), default=-1)
        return newest, len(checkpoints.job_models(newest))
