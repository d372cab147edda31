"""Charges every second of every slot to exactly one cause. A pool fills it in, and its user takes it."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

COMPUTE, INPUT, LOAD, SAVE, CORE_WAIT = "compute", "input", "load", "save", "core_wait"
SLOT_WAIT, STARTUP, FAILED, ORCHESTRATION = "slot_wait", "startup", "failed", "orchestration"
# A slot's other states. Its time in them goes to a job's phases, and to what the pool's user is doing.
BUSY, IDLE = "busy", "idle"


class Stopwatch:
    """Divides a job's time among its phases, by the host's clocks alone: it never waits for the device."""

    def __init__(self, core_wait: Callable[[], float] = float) -> None:
        """`core_wait` gives the seconds for which this thread has been ready to run, and had no core."""
        self._core_wait = core_wait
        self._seconds: dict[str, float] = defaultdict(float)
        self._phase, self._since, self._waited = COMPUTE, time.perf_counter(), core_wait()

    def begin(self, phase: str) -> str:
        """Returns the phase that this ends."""
        waited, now = self._core_wait(), time.perf_counter()
        wait = min(waited - self._waited, now - self._since)
        self._seconds[CORE_WAIT] += wait
        self._seconds[self._phase] += now - self._since - wait
        ended, self._phase, self._since, self._waited = self._phase, phase, now, waited
        return ended

    def read(self) -> dict[str, float]:
        self.begin(self._phase)
        return {phase: round(seconds, 5) for phase, seconds in self._seconds.items()}


def core_wait_clock() -> Callable[[], float]:
    """For the calling thread, which keeps it for life. It stands at 0 where the kernel does not count."""
    try:
        descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    except OSError:
        return float
    # Nanoseconds on a core, nanoseconds in the run queue, turns.
    return lambda: int(os.pread(descriptor, 128, 0).split()[1]) / 1e9


@dataclass
class Line:
    """One slot."""

    sheet: "Timesheet"
    seconds: dict[str, float]
    counted_until: float
    state: str | None = IDLE
    """None once it is no longer one of the run's slots."""
    since: float = field(default_factory=time.time)
    job: str = ""
    name: str = ""
    host: str = ""
    device: str = ""

    def become(self, state: str | None, job: str = "") -> None:
        if (state, job) != (self.state, self.job):
            self.count(time.monotonic())
            self.state, self.job, self.since = state, job, time.time()

    def count(self, now: float) -> None:
        if self.state:
            cause = self.sheet.idle_cause if self.state == IDLE else self.state
            self.seconds[cause] += now - self.counted_until
        self.counted_until = now

    def itemise(self, phases: Mapping[str, float]) -> None:
        """Say what some of the busy time was."""
        for phase, seconds in phases.items():
            self.seconds[BUSY] -= seconds
            self.seconds[phase] += seconds


class Timesheet:
    def __init__(self, observer: Callable[["Timesheet"], None] = lambda _: None) -> None:
        """`observer` is called whenever the sheet may have changed, which is many times a second."""
        self.opened = time.time()
        self.lines: dict[int, Line] = {}
        self.obstacles: list[str] = []  # why slots are waited for at present
        self.idle_cause = STARTUP
        self._met: dict[str, None] = {}
        self._observer = observer
        # A slot that appears later has been as idle as this one, so that all lines cover the same time.
        self._blank = Line(self, defaultdict(float), time.monotonic())

    def line(self, number: int) -> Line:
        if number not in self.lines:
            self.lines[number] = Line(
                self, defaultdict(float, self._blank.seconds), self._blank.counted_until
            )
        return self.lines[number]

    def note_empty_slots(self, slots: int, taken: Collection[int], wanted: int, obstacles: list[str]) -> None:
        """The run has a claim to so many `slots`, has workers in those `taken`, and could use `wanted`."""
        vacant = [number for number in range(slots) if number not in taken][: max(0, slots - len(taken))]
        waiting = bool(vacant) and len(taken) < wanted
        for number in vacant:
            self.line(number).become(SLOT_WAIT if waiting else IDLE)
        for number in self.lines.keys() - {*taken, *vacant}:
            self.lines[number].become(None)
        self.obstacles = obstacles if waiting else []
        if self.obstacles:
            self._met = dict.fromkeys(self.obstacles)
        self._observer(self)

    def idle_as(self, cause: str) -> None:
        """From now on, this is why slots have nothing to do."""
        self._count()
        self.idle_cause = cause
        self._observer(self)

    def write_off(self, cause: str) -> None:
        """All the time so far was for this cause, except that of waiting for a slot."""
        self._count()
        for line in (self._blank, *self.lines.values()):
            waited = line.seconds.pop(SLOT_WAIT, 0.0)
            line.seconds = defaultdict(float, {SLOT_WAIT: waited, cause: sum(line.seconds.values())})

    def take(self) -> tuple[dict[int, dict[str, float]], list[str]]:
        """Between batches: each slot's seconds by cause since the last call, and the last obstacles met."""
        self._count()
        taken = {}
        for number, line in sorted(self.lines.items()):
            line.itemise({ORCHESTRATION: line.seconds[BUSY]})
            if seconds := {cause: spent for cause, spent in line.seconds.items() if spent > 0}:
                taken[number] = seconds
            line.seconds.clear()
        self._blank.seconds.clear()
        met, self._met = self._met, {}
        return taken, list(met)

    def close(self) -> None:
        self.note_empty_slots(0, (), 0, [])

    def _count(self) -> None:
        now = time.monotonic()
        for line in (self._blank, *self.lines.values()):
            line.count(now)
