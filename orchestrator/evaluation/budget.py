"""The evaluator's CPU seconds: what it has earned, what it has spent, and what it may do next."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from orchestrator.base.records import append_record, read_records, write_records
from orchestrator.experiment.paths import Experiment
from orchestrator.options import Options
from orchestrator.slots.timesheet import CORE_WAIT, SLOT_WAIT, STARTUP
from orchestrator.train.schedule import Iteration

OBJECTIVE, WER, OVERHEAD = "objective", "wer", "overhead"

# Of the slots' time in training.
SHARE = 0.02
# For measuring, where early stopping needs a process whose start takes all that.
_LEAST_SHARE = 0.007
_USUAL_START_SECONDS = 2.0
# The samples are sized for so many points in a run.
_POINTS = {OBJECTIVE: 25, WER: 5}
# They grow no further with a longer or wider run. So its first points come soon, and each fits into a block.
_MOST_SECONDS_PLANNED = 1200.0
_MOST_SLOTS_PLANNED = 4


class _Earning(NamedTuple):
    """Of one iteration."""

    slot_seconds: float
    slots: int
    jobs: int


class Budget:
    """It lasts through blocks and resumes, as it is all in the training's accounts and in a ledger."""

    def __init__(self, experiment: Experiment, options: Options, schedule: Sequence[Iteration]) -> None:
        self._experiment, self._options, self._schedule = experiment, options, schedule
        self._earnings: dict[int, _Earning] = {}
        self._bytes_read = 0
        self._spent: dict[str, float] = defaultdict(float)
        self._last_cost: dict[str, float] = {}

    def resume(self, iteration: int) -> None:
        """Forget what came after this checkpoint."""
        ledger = self._experiment.evaluator_ledger
        entries = [each for each in read_records(ledger) if iteration and each["iteration"] <= iteration]
        if ledger.exists():
            write_records(ledger, entries)
        self._spent, self._last_cost = defaultdict(float), {}
        for each in entries:
            self._count(each["cpu_seconds"])
        self._earnings, self._bytes_read = {}, 0
        self._read_accounts()
        self._earnings = {k: each for k, each in self._earnings.items() if k < iteration}
        self._bytes_read = 0  # the accounts are about to be rewound too

    def charge(self, iteration: int, seconds: Mapping[str, float]) -> None:
        self._count(seconds)
        rounded = {kind: round(each, 3) for kind, each in seconds.items()}
        append_record(self._experiment.evaluator_ledger, {"iteration": iteration, "cpu_seconds": rounded})

    def has_pace(self) -> bool:
        """Whether an iteration has been accounted for. Nothing can be planned before that."""
        self._read_accounts()
        return bool(self._earnings)

    def last_cost(self, kind: str) -> float:
        return self._last_cost.get(kind, 0.0)

    def balance(self) -> float:
        self._read_accounts()
        return SHARE * self._earned() - sum(self._spent.values())

    def affords_start(self, iteration: int, end: int) -> bool:
        """Whether a process that lives for these iterations leaves as much for measuring as it costs."""
        pace = min(each.slot_seconds / each.jobs for each in self._earnings.values())
        to_come = pace * sum(row.jobs for row in self._schedule[iteration:end])
        return self.balance() + SHARE * to_come >= 2 * _USUAL_START_SECONDS

    def slots(self) -> int:
        """Those at work in the latest iteration."""
        return self._earnings[max(self._earnings)].slots

    def grant(self) -> dict[str, float]:
        """What to measure now, if anything, with the CPU seconds to which a first sample is to be sized."""
        part = 0.5 if self._options.decodes else 1.0
        planned = min(self._allowance(self._forecast()), _MOST_SECONDS_PLANNED)
        aims = {kind: part * planned / self._points(kind) for kind in _POINTS}
        # A measurement begins once half of it is earned, which centres the points on the run.
        cost = {kind: self._last_cost.get(kind, aims[kind]) for kind in aims}
        owed = {kind: self._spent[kind] + cost[kind] / 2 for kind in aims}
        allowance = self._allowance(self._earned())
        if self._spent[OBJECTIVE] and owed[OBJECTIVE] > part * allowance:
            return {}
        if self._options.decodes and owed[OBJECTIVE] + owed[WER] <= allowance:
            return aims
        return {OBJECTIVE: aims[OBJECTIVE]}

    def _count(self, seconds: Mapping[str, float]) -> None:
        for kind, each in seconds.items():
            self._spent[kind] += each
        self._last_cost |= seconds

    def _allowance(self, slot_seconds: float) -> float:
        overhead = self._spent[OVERHEAD] or _USUAL_START_SECONDS
        return max(SHARE * slot_seconds - overhead, _LEAST_SHARE * slot_seconds)

    def _points(self, kind: str) -> float:
        iterations, patience = len(self._schedule), self._options.early_stopping
        wanted = max(_POINTS[kind], iterations / patience if patience else 0)
        return max(1, min(wanted, iterations / self._options.wer_every))

    def _earned(self) -> float:
        return sum(each.slot_seconds for each in self._earnings.values())

    def _forecast(self) -> float:
        """The whole training's slot time, at the best pace so far: the first iterations are slow."""
        pace = min(
            each.slot_seconds * min(1, _MOST_SLOTS_PLANNED / each.slots) / each.jobs
            for each in self._earnings.values()
        )
        return pace * sum(row.jobs for row in self._schedule)

    def _read_accounts(self) -> None:
        """Only those that are new. Time in which a slot could not have trained earns nothing."""
        path = self._experiment.iterations
        start, self._bytes_read = self._bytes_read, path.stat().st_size if path.exists() else 0
        for account in read_records(path, start):
            if working := [slot for slot in account["slots"] if slot["jobs"]]:
                seconds = sum(
                    spent
                    for slot in working
                    for cause, spent in slot["seconds"].items()
                    if cause not in (STARTUP, SLOT_WAIT, CORE_WAIT)
                )
                jobs = sum(slot["jobs"] for slot in working)
                self._earnings[account["iteration"]] = _Earning(seconds, len(working), jobs)
