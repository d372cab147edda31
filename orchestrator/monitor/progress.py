"""Training's progress: a live bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from orchestrator.base.console import say
from orchestrator.base.wording import counted, format_duration
from orchestrator.train.schedule import Iteration

_SECONDS_BETWEEN_LINES = 5.0

Report = Callable[[Iteration, float], None]


class _Describer:
    def __init__(self, schedule: Sequence[Iteration], remark: Callable[[], str]) -> None:
        self._remark = remark
        self._iterations = len(schedule)
        self.pieces = sum(row.jobs for row in schedule)
        self._first: tuple[float, int] | None = None

    def describe(self, row: Iteration, objective: float) -> str:
        """The pace is taken from the end of the first iteration, since that one includes start-up."""
        now, done = time.monotonic(), row.first_piece + row.jobs
        jobs = counted(row.jobs, "job")
        text = f"iteration {row.iteration + 1}/{self._iterations}, {jobs}, objective {objective:.4f}"
        if remark := self._remark():
            text += f" ({remark})"
        if self._first is None or done <= self._first[1]:
            self._first = now, done
            return text
        pace = (now - self._first[0]) / (done - self._first[1])
        return f"{text}, {format_duration(pace * (self.pieces - done))} left"


@contextmanager
def show_progress(schedule: Sequence[Iteration], remark: Callable[[], str] = str) -> Iterator[Report]:
    display = _live_bar if sys.stderr.isatty() else _plain_lines
    with display(_Describer(schedule, remark)) as report:
        yield report


@contextmanager
def _plain_lines(describer: _Describer) -> Iterator[Report]:
    next_line = 0.0

    def report(row: Iteration, objective: float) -> None:
        nonlocal next_line
        text = describer.describe(row, objective)
        if time.monotonic() >= next_line or row.first_piece + row.jobs == describer.pieces:
            next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            say(text)

    yield report


@contextmanager
def _live_bar(describer: _Describer) -> Iterator[Report]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = TextColumn("korch: {task.description}", markup=False), BarColumn(bar_width=None)
    progress = Progress(*columns, console=Console(stderr=True), refresh_per_second=2)
    task = progress.add_task("", total=describer.pieces)

    def report(row: Iteration, objective: float) -> None:
        text = describer.describe(row, objective)
        progress.update(task, description=text, completed=row.first_piece + row.jobs)
        # Only now, so that a block with nothing left to do shows no bar.
        progress.start()

    try:
        yield report
    finally:
        if progress.live.is_started:
            progress.stop()
