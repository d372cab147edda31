"""`iterations.jsonl`: for each iteration, where every second of every slot went."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from statistics import fmean
from typing import Any

from orchestrator.base.records import append_record, drop_torn_line, read_records, write_records
from orchestrator.experiment.paths import Experiment
from orchestrator.slots.timesheet import COMPUTE, IDLE, ORCHESTRATION, SAVE, SLOT_WAIT, STARTUP, Timesheet

MERGE, SLOWEST_JOB, UNFILLED_WAVE = "merge", "slowest_job", "unfilled_wave"

# In an estimate, a longer pause between iterations is taken for one between runs.
_LONGEST_MERGE_SECONDS = 60.0
_FEWEST_ITERATIONS_OF_A_RUN = 3

Record = dict[str, Any]


class TimingLog:
    """The training loop tells it what keeps the slots idle, and when an iteration is over."""

    def __init__(
        self, experiment: Experiment, sheet: Timesheet, *, due: float | None = None, queued: bool = False
    ) -> None:
        """`due` is when this step could have begun. Since then it was starting, or `queued`."""
        self._path, self._sheet = experiment.iterations, sheet
        self._due, self._delay_cause = due, SLOT_WAIT if queued else STARTUP
        self._start = sheet.opened
        self._opening = True
        # Each run writes its options as it begins.
        self._run = experiment.config.stat().st_mtime if experiment.config.exists() else None

    def resume(self, iteration: int) -> None:
        """Training goes on from this checkpoint. All that the slots did so far was to get here."""
        records = list(read_records(self._path))
        kept = [each for each in records if each["iteration"] < iteration]
        if len(kept) < len(records):
            write_records(self._path, kept)
        drop_torn_line(self._path)
        if self._due and kept:
            self._due = max(self._due, kept[-1]["end"])
        self._sheet.write_off(STARTUP)

    def running_jobs(self) -> None:
        self._sheet.idle_as(IDLE)

    def merging(self) -> None:
        self._sheet.idle_as(MERGE)

    def saving(self) -> None:
        self._sheet.idle_as(SAVE)

    def tidying(self) -> None:
        self._sheet.idle_as(ORCHESTRATION)

    def close(self, iteration: int, objective: float, jobs: Sequence[Record]) -> None:
        """`jobs` are the records of those that have just run, without any that an earlier run left."""
        (seconds, obstacles), end = self._sheet.take(), time.time()
        if self._opening and self._due and (delay := self._start - self._due) > 0:
            self._start = self._due
            for spent in seconds.values():
                spent[self._delay_cause] = spent.get(self._delay_cause, 0.0) + delay
        record = account_for(iteration, self._start, end, objective, jobs, seconds)
        for slot in record["slots"]:
            slot["name"] = self._sheet.line(slot["slot"]).name
        record |= {"run": self._run, "opens_block": self._opening, "obstacles": obstacles}
        append_record(self._path, record)
        self._start, self._opening = end, False


def read_accounts(experiment: Experiment, iterations: int) -> list[Record]:
    """Those of the first `iterations`. One without a record is estimated from its jobs' starts and ends."""
    found = {each["iteration"]: each for each in read_records(experiment.iterations)}
    if missing := set(range(iterations)) - found.keys():
        jobs = read_jobs(experiment, missing)
        # A slot that sat out an iteration left no trace in it.
        slots: set[int] = set()
        for iteration in sorted(jobs):
            slots |= {job["slot"] for job in jobs[iteration]}
            found[iteration] = _estimate(iteration, jobs[iteration], slots, jobs.get(iteration + 1))
    return [found[iteration] for iteration in range(iterations) if iteration in found]


def since_resuming(accounts: Sequence[Record]) -> Sequence[Record]:
    """From the start of the latest run that has enough of them to judge by."""
    starts = {each["run"]: index for index, each in reversed(list(enumerate(accounts))) if each.get("run")}
    latest = len(accounts) - _FEWEST_ITERATIONS_OF_A_RUN
    return accounts[max((index for index in starts.values() if index <= latest), default=0) :]


def read_jobs(experiment: Experiment, iterations: Collection[int]) -> dict[int, list[Record]]:
    """By iteration. A job that has run again counts by its last record."""
    latest: dict[int, dict[int, Record]] = defaultdict(dict)
    for record in read_records(experiment.jobs):
        if record["iteration"] in iterations:
            latest[record["iteration"]][record["job"]] = record
    return {iteration: list(jobs.values()) for iteration, jobs in latest.items()}


def _estimate(iteration: int, jobs: list[Record], slots: set[int], following: list[Record] | None) -> Record:
    known = [job["objective"] for job in jobs if job["objective"] is not None]
    jobs = _last_sitting(jobs)
    start, end = jobs[0]["start"], max(job["end"] for job in jobs)
    pause = min(job["start"] for job in following) - end if following else 0.0
    pause = pause if 0 < pause < _LONGEST_MERGE_SECONDS else 0.0
    busy, reached = dict.fromkeys(slots, 0.0), dict.fromkeys(slots, float(start))
    for job in jobs:  # which overlap, if they share a GPU
        slot = job["slot"]
        busy[slot] += max(0.0, job["end"] - max(job["start"], reached[slot]))
        reached[slot] = max(reached[slot], job["end"])
    seconds = {slot: {COMPUTE: busy[slot], IDLE: end - start - busy[slot], MERGE: pause} for slot in slots}
    record = account_for(iteration, start, end + pause, fmean(known) if known else None, jobs, seconds)
    return {**record, "opens_block": False, "obstacles": [], "estimated": True}


def _last_sitting(jobs: list[Record]) -> list[Record]:
    """In the order of their starts, without those that ran before an interruption."""
    jobs = sorted(jobs, key=lambda job: job["start"])
    first, reached = 0, jobs[0]["end"]
    for index, job in enumerate(jobs):
        if job["start"] - reached > _LONGEST_MERGE_SECONDS:
            first = index
        reached = max(reached, job["end"])
    return jobs[first:]


def account_for(
    iteration: int,
    start: float,
    end: float,
    objective: float | None,
    jobs: Sequence[Record],
    seconds: Mapping[int, dict[str, float]],
) -> Record:
    by_slot = defaultdict(list)
    for job in jobs:
        by_slot[job["slot"]].append(job)
    _explain_idleness(seconds, jobs, {slot: len(by_slot[slot]) for slot in seconds})
    return {
        "iteration": iteration,
        "start": start,
        "end": end,
        "objective": objective,
        "slots": [_describe(slot, spent, by_slot[slot]) for slot, spent in sorted(seconds.items())],
    }


def _explain_idleness(
    seconds: Mapping[int, dict[str, float]], jobs: Sequence[Record], counts: Mapping[int, int]
) -> None:
    """Replaces the time for which a slot stood idle while the iteration's jobs ran by its causes."""
    idle = {slot: spent.pop(IDLE, 0.0) for slot, spent in seconds.items()}
    present = [
        slot for slot, spent in seconds.items() if counts[slot] or idle[slot] > spent.get(SLOT_WAIT, 0)
    ]
    waves = -(-len(jobs) // max(1, len(present)))
    has_gaps = waves * len(present) > len(jobs)
    job_seconds = sum(job["end"] - job["start"] for job in jobs) / max(1, len(jobs))
    # Even the slot that the others wait for is idle between its jobs.
    handover = min((idle[slot] for slot in seconds if counts[slot]), default=0.0)
    last_up = max((seconds[slot].get(STARTUP, 0.0) for slot in present), default=0.0)
    for slot, spent in seconds.items():
        left, gaps = idle[slot], max(0, waves - counts[slot]) if has_gaps else 0
        for cause, most in (
            (ORCHESTRATION, handover),
            (STARTUP, last_up - spent.get(STARTUP, 0.0)),
            (UNFILLED_WAVE, gaps * (job_seconds if counts[slot] else left)),
            (SLOWEST_JOB, left),
        ):
            if left > 0 and most > 0:
                part = min(left, most)
                spent[cause] = spent.get(cause, 0.0) + part
                left -= part


def _describe(slot: int, seconds: Mapping[str, float], jobs: Sequence[Record]) -> Record:
    described = {
        "slot": slot,
        "jobs": len(jobs),
        "frames": sum([job["frames"] for job in jobs]),
        "seconds": {cause: round(spent, 5) for cause, spent in seconds.items()},
    }
    if jobs:
        described["host"], described["device"] = jobs[-1]["host"], jobs[-1]["device"]
        span = max([job["end"] for job in jobs]) - min([job["start"] for job in jobs])
        if span and (at_once := round(sum([job["end"] - job["start"] for job in jobs]) / span, 1)) > 1:
            described["at_once"] = at_once
        if jobs[-1]["device"] != "cpu" and all("fast_paths" in job for job in jobs):
            described["fast_paths"] = sorted(set.intersection(*(set(job["fast_paths"]) for job in jobs)))
            if None not in (computed := [job["device_seconds"] for job in jobs]):
                described["device_seconds"] = round(sum(computed), 5)
    if gauges := [job["gauges"] for job in jobs if "gauges" in job]:
        described["gauges"] = combine_gauges(gauges)
    return described


def combine_gauges(gauges: Sequence[Mapping[str, float]]) -> dict[str, float]:
    readings = defaultdict(list)
    for each in gauges:
        for name, value in each.items():
            readings[name].append(value)
    ways: dict[str, Callable[[list[float]], float]] = {"disk_bytes": sum, "gpu_memory": max}
    return {name: ways[name](own) if name in ways else round(fmean(own), 1) for name, own in readings.items()}
