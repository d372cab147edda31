"""Keeps `report.html` and the TensorBoard events current, from the driver, which has nothing else to do."""

import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Self

from orchestrator.base.console import say, warn
from orchestrator.base.files import atomic_writer
from orchestrator.errors import KorchError, explain
from orchestrator.experiment.paths import Experiment
from orchestrator.experiment.stamps import Stamps
from orchestrator.monitor.events import EventLog
from orchestrator.monitor.report import REFRESH_SECONDS, render_report
from orchestrator.monitor.run_state import find_run_state
from orchestrator.monitor.status import Status

if TYPE_CHECKING:
    from orchestrator.stages.step import Step

_FIRST_SECONDS = 5.0
# A long run's page takes a second, and is then made more rarely.
_MOST_SHARE_OF_A_CORE = 0.005


class Publisher:
    """A context manager around a run that has work to do. No fault in here stops the run."""

    def __init__(self, experiment: Experiment, report: "Step", *, trains: bool) -> None:
        self._experiment, self._report, self._trains = experiment, report, trains
        self._events = EventLog(experiment)
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_publishing, daemon=True)
        self._is_quiet = False

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._ended.set()
        self._thread.join()
        self._is_quiet |= bool(failure)  # a full disk has been reported already
        self._publish(ended=True, aloud=self._trains and not failure)

    def _keep_publishing(self) -> None:
        pause = _FIRST_SECONDS
        while not self._ended.wait(pause):
            start = time.thread_time()
            self._publish(ended=False)
            pause = max(REFRESH_SECONDS, (time.thread_time() - start) / _MOST_SHARE_OF_A_CORE)

    def _publish(self, *, ended: bool, aloud: bool = False) -> None:
        try:
            status = Status(self._experiment, find_run_state(self._experiment, ended=ended))
            if aloud and status.accounts:
                say(status.verdict.text)
            self._write_page(status, ended)
            self._events.update(status)
        except Exception as error:
            if not self._is_quiet:
                cause = explain(error) if isinstance(error, KorchError | OSError) else repr(error)
                warn(f"the report cannot be refreshed: {cause}")
            self._is_quiet = True

    def _write_page(self, status: Status, ended: bool) -> None:
        """The report's own step has the last word, since its stamp holds the page's digest."""
        stamps = Stamps(self._experiment)
        awaited = [self._report.name] if ended else self._report.after

        def is_taken_over() -> bool:
            return stamps.path(self._report.name).exists() or all(stamps.path(n).exists() for n in awaited)

        if is_taken_over():
            return
        with suppress(InterruptedError), atomic_writer(self._experiment.report, durable=False) as stream:
            stream.write(render_report(status).encode())
            if is_taken_over():
                raise InterruptedError
