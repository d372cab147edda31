"""`stamps/slots.json`: what each slot is doing at this moment, for other processes and hosts to see."""

import json
import time
from contextlib import suppress
from typing import Any

from orchestrator.base.files import atomic_writer, read_record_or_empty
from orchestrator.experiment.paths import Experiment
from orchestrator.slots.timesheet import IDLE, Timesheet

FORMAT_VERSION = 1

_SECONDS_BETWEEN_POSTS = 1.0


class LiveSlots:
    def __init__(self, experiment: Experiment) -> None:
        self._path = experiment.stamps / "slots.json"
        self._next_post = 0.0
        self._posted: dict[str, Any] = {}
        self._phase, self._phase_began = "", 0.0

    def post(self, sheet: Timesheet) -> None:
        """The observer of a timesheet. Training goes on if the file cannot be written."""
        if not any(line.state for line in sheet.lines.values()):
            if self._posted:
                self.clear()
            return
        if not self._is_due(sheet.idle_cause):
            return
        self._next_post = time.monotonic() + _SECONDS_BETWEEN_POSTS
        slots = [
            {
                "slot": number,
                "doing": sheet.idle_cause if line.state == IDLE else line.state,
                **{name: getattr(line, name) for name in ("job", "since", "name", "host", "device")},
            }
            for number, line in sorted(sheet.lines.items())
            if line.state
        ]
        fields = {"format_version": FORMAT_VERSION, "slots": slots, "obstacles": sheet.obstacles}
        if fields != self._posted:
            with suppress(OSError), atomic_writer(self._path, durable=False) as stream:
                stream.write(json.dumps(fields).encode())
            self._posted = fields

    def _is_due(self, phase: str) -> bool:
        """Also when a long phase ends, since nothing calls `post` during the merge that follows the jobs."""
        now = time.monotonic()
        if phase != self._phase:
            lasted, self._phase, self._phase_began = now - self._phase_began, phase, now
            if lasted >= _SECONDS_BETWEEN_POSTS:
                return True
        return now >= self._next_post

    def clear(self) -> None:
        self._posted = {}
        with suppress(OSError):
            self._path.unlink()

    def read(self) -> dict[str, Any]:
        return read_record_or_empty(self._path, FORMAT_VERSION)
