"""`tensorboard/`: the records as TensorBoard's events, if the `tensorboard` extra is installed."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from importlib.util import find_spec
from typing import BinaryIO, NamedTuple

from orchestrator.experiment.history import measure
from orchestrator.experiment.paths import Experiment
from orchestrator.monitor.status import Status
from orchestrator.monitor.usage import shares_of

_PREFIX = "events.out.tfevents."


class _Point(NamedTuple):
    step: int
    """The number of iterations that are done."""
    time: float
    values: tuple[tuple[str, float], ...]


class EventLog:
    """One file, which only grows, as a live TensorBoard expects. If the past changes, it is replaced."""

    def __init__(self, experiment: Experiment) -> None:
        self._directory = experiment.root / "tensorboard"
        self._name = ""
        self._written: set[_Point] = set()

    def update(self, status: Status) -> None:
        # A folder of that name beside the Snakefile is found too, but has no origin.
        if not ((package := find_spec("tensorboard")) and package.origin):
            return
        points = set(_points(status))
        if not (self._name and self._written <= points and (self._directory / self._name).exists()):
            for path in self._directory.glob(f"{_PREFIX}*.korch"):
                path.unlink()
            self._name, self._written = f"{_PREFIX}{time.time():.6f}.{os.getpid()}.korch", set()
        if news := sorted(points - self._written):
            self._directory.mkdir(exist_ok=True)
            name, self._name = self._name, ""  # so that a file is not added to once a write has failed
            with (self._directory / name).open("ab") as stream:
                _write(stream, news)
            self._name, self._written = name, points


def _write(stream: BinaryIO, points: list[_Point]) -> None:
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.summary.writer.record_writer import RecordWriter

    events = []
    if not stream.tell():
        # The second makes a TensorBoard that has read an earlier file forget it.
        events.append(Event(wall_time=points[0].time, file_version="brain.Event:2"))
        events.append(
            Event(wall_time=points[0].time, step=0, session_log=SessionLog(status=SessionLog.START))
        )
    for point in points:
        events.append(Event(wall_time=point.time, step=point.step))
        for tag, value in point.values:
            events[-1].summary.value.add(tag=tag, simple_value=value)
    writer = RecordWriter(stream)
    for event in events:
        writer.write(event.SerializeToString())


def _points(status: Status) -> Iterator[_Point]:
    for account in status.accounts:
        row, seconds = status.schedule[account["iteration"]], Counter[str]()
        for slot in account["slots"]:
            seconds.update(slot["seconds"])
        frames, wall = sum(slot["frames"] for slot in account["slots"]), account["end"] - account["start"]
        values = {
            "train/objective": account["objective"],
            "train/jobs": row.jobs,
            "train/learning_rate": row.learning_rate,
            "train/frames_per_second": frames / wall if wall > 0 else None,
            **{f"time_shares/{cause}": share for cause, share in shares_of(seconds).items()},
        }
        yield _point(row.iteration + 1, account["end"], values)
    for each in {each["iteration"]: each for each in status.evaluations}.values():
        values = {"dev/objective": each["objective"], f"dev/{measure(each).lower()}": each["wer"]}
        yield _point(each["iteration"], each.get("end", 0.0), values)


def _point(step: int, when: float, values: dict[str, float | None]) -> _Point:
    return _Point(step, when, tuple((tag, value) for tag, value in values.items() if value is not None))
