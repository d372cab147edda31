"""All that is known of an experiment at one moment, from its files alone. Looking changes nothing."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from orchestrator.base.files import read_record_or_empty
from orchestrator.experiment.history import History, measure, ranked, with_wer
from orchestrator.experiment.live_slots import LiveSlots
from orchestrator.experiment.paths import DEV, Experiment
from orchestrator.experiment.timings import Record, read_accounts, since_resuming
from orchestrator.monitor.usage import CAUSES, SlotUsage, Usage, shares_of
from orchestrator.monitor.verdict import Setting, Verdict, judge, judge_wait
from orchestrator.options import STAGES
from orchestrator.slots.timesheet import BUSY, SLOT_WAIT, STARTUP
from orchestrator.train.schedule import read_schedule

FORMAT_VERSION = 1
# The newest version of `environment.json` and `scores.json` that is understood here.
_READ_VERSION = 1

_ITERATIONS_FOR_PACE = 20
# A GPU that changes hands is waited for briefly.
_WAIT_WORTH_A_WORD_SECONDS = 2.0

State = Literal["alive", "finished", "stopped", "dead"]


@dataclass(frozen=True)
class RunState:
    """What only the workflow knows of the latest run."""

    state: State
    stage: str | None = None
    """The first that is not done."""
    reason: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    sets: Sequence[str] = ()
    """Those that it scores."""
    blocks: int = 1
    queued: bool = False
    since: float = 0.0
    """When it began, in Unix seconds."""


class Status:
    def __init__(self, experiment: Experiment, run: RunState) -> None:
        self.experiment, self.run, self.time = experiment, run, time.time()
        self.schedule = read_schedule(experiment.schedule)
        kept = experiment.checkpoints.kept()
        # The checkpoints tell how far training stands, also after `stage=`. They may be deleted later.
        reached = kept[-1] if kept else len(self.schedule) if experiment.final.exists() else 0
        self.accounts = read_accounts(experiment, min(reached, len(self.schedule)))
        self.iteration = reached if kept else len(self.accounts)
        self.evaluations = [each for each in History(experiment).comparable() if each["iteration"] <= reached]
        live_slots = LiveSlots(experiment).read() if run.state == "alive" else {}
        self._live = {each["slot"]: each for each in live_slots.get("slots", [])}
        self._obstacles: list[str] = live_slots.get("obstacles", [])
        self.usage = Usage(self.accounts, self._stalls() if run.stage == "train" else ())

    @cached_property
    def verdict(self) -> Verdict:
        run = self.run
        if (waited := max(self._stalls(), default=0)) >= _WAIT_WORTH_A_WORD_SECONDS:
            return judge_wait(waited, self._obstacles, queued=run.queued)
        jobs = [row.jobs for row in self.schedule]
        # The options and the machine may have changed between runs, as on the verdict's own advice.
        recent = since_resuming(self.accounts)
        usage = self.usage if 0 < len(recent) == len(self.accounts) else Usage(recent)
        return judge(usage, Setting(run.options, jobs, run.blocks, run.queued))

    @property
    def objective(self) -> float | None:
        return self.accounts[-1]["objective"] if self.accounts else None

    @property
    def frames_per_second(self) -> float | None:
        return self.usage.frames / self.usage.wall_seconds if self.usage.wall_seconds > 0 else None

    @cached_property
    def seconds_left(self) -> float | None:
        """Of training, at the pace of the latest waves, on as many slots as are at work now."""
        if self._is_trained:
            return 0.0 if self.accounts else None
        recent = [each for each in self.accounts[-_ITERATIONS_FOR_PACE:] if _working(each)]
        if not recent:
            return None
        waves = sum(-(-sum(slot["jobs"] for slot in each["slots"]) // _working(each)) for each in recent)
        pace = sum(map(_running_seconds, recent)) / waves
        slots = sum(slot["jobs"] > 0 or SLOT_WAIT not in slot["seconds"] for slot in recent[-1]["slots"])
        return pace * sum(-(-row.jobs // slots) for row in self.schedule[self.iteration :])

    @property
    def stopped_early(self) -> bool:
        return bool(self.run.options.get("early_stopping")) and (
            self._is_trained and self.iteration < len(self.schedule)
        )

    @property
    def _is_trained(self) -> bool:
        """An earlier stage may be open in the midst of training, as for a new test set."""
        stage = self.run.stage
        return stage != "train" and (
            stage not in STAGES[: STAGES.index("train")] or self.experiment.final.exists()
        )

    @cached_property
    def scores(self) -> dict[str, Record]:
        """By set, for those that are scored."""
        paths = {name: self.experiment.decoding(name) / "scores.json" for name in self.run.sets}
        found = {name: read_record_or_empty(path, _READ_VERSION) for name, path in paths.items()}
        return {name: _headline(fields) for name, fields in found.items() if fields}

    @property
    def dev_measure(self) -> str:
        return measure(self.latest_wer or self.scores.get(DEV, {}))

    @property
    def warnings(self) -> dict[str, str]:
        """By set, why its WER is better than it should be."""
        return {name: fields["warning"] for name, fields in self.scores.items() if "warning" in fields}

    @cached_property
    def environment(self) -> Record:
        return read_record_or_empty(self.experiment.environment, _READ_VERSION)

    @cached_property
    def slots(self) -> list[Record]:
        used = {slot.number: slot for slot in self.usage.slots}
        numbers = sorted({*used, *self._live})
        return [
            self._describe(used.get(each) or SlotUsage(each), self._live.get(each, {})) for each in numbers
        ]

    @property
    def best_evaluation(self) -> Record | None:
        return next(iter(ranked(with_wer(self.evaluations))), None)

    @property
    def latest_wer(self) -> Record | None:
        """The objective is measured more often."""
        return next(reversed(with_wer(self.evaluations)), None)

    def as_json(self) -> dict[str, Any]:
        def brief(evaluation: Record | None) -> Record | None:
            names = ("iteration", "wer", "objective", "sample")
            return evaluation and {name: evaluation.get(name) for name in names}

        return {
            "format_version": FORMAT_VERSION,
            "exp": str(self.experiment.root),
            **{name: getattr(self.run, name) for name in ("state", "reason", "stage")},
            "iteration": self.iteration,
            "iterations": len(self.schedule) if self.schedule else None,
            "seconds_left": self.seconds_left,
            "objective": self.objective,
            "dev": brief(self.evaluations[-1] if self.evaluations else None),
            "dev_wer": brief(self.latest_wer),
            "best_dev": brief(self.best_evaluation),
            "wer": {name: fields["wer"] for name, fields in self.scores.items()},
            "measures": {DEV: self.dev_measure} | {name: measure(each) for name, each in self.scores.items()},
            "wer_warnings": self.warnings,
            "wall_seconds": self.usage.wall_seconds,
            "frames_per_second": self.frames_per_second,
            "time_shares": self.usage.shares,
            "slot_seconds": self.usage.seconds,
            "gpu_busy": self.usage.gpu_busy,
            "fast_paths": self.usage.fast_paths,
            "estimated": self.usage.is_estimated,
            "verdict": self.verdict.text,
            "cause": self.verdict.cause,
            "advice": self.verdict.changes,
            "slots": self.slots,
            "options": dict(self.run.options),
        }

    def _stalls(self) -> list[float]:
        """For each slot, how long it has been waited for, if the run has none at all."""
        run, marks = self.run, [each["since"] for each in self._live.values()]
        if any(each["doing"] != SLOT_WAIT for each in self._live.values()):
            return []
        # A block that has started would have posted its slots.
        if not marks and run.queued and (run.state, run.stage) == ("alive", "train") and self.schedule:
            marks = [max(run.since, self.experiment.schedule.stat().st_mtime)]
        since = max([*marks, *(each["end"] for each in self.accounts[-1:])], default=0)
        return [max(0.0, self.time - since)] * len(marks)

    def _describe(self, used: SlotUsage, live: Record) -> Record:
        name, host, device = (live.get(key) or getattr(used, key) for key in ("name", "host", "device"))
        doing = live.get("doing")
        return {
            "slot": used.number,
            "name": self.usage.place(used.number, name, host),
            "host": host or None,
            "device": device or None,
            "doing": doing and (live["job"] if doing == BUSY else CAUSES.get(doing, doing)),
            "for_seconds": max(0.0, self.time - live["since"]) if live else None,
            "jobs": used.jobs,
            "frames_per_second": used.frames_per_second,
            "time_shares": shares_of(used.seconds),
            "gpu_busy": used.gpu_busy,
            **used.gauges,
        }


def _headline(scores: Record) -> Record:
    """With the counts of the figure that the set is judged by."""
    if measure(scores) == "WER":
        return scores
    return scores | {
        "wer": scores["cer"],
        "errors": scores["character_errors"],
        "words": scores["characters"],
    }


def _working(account: Record) -> int:
    return sum(slot["jobs"] > 0 for slot in account["slots"])


def _running_seconds(account: Record) -> float:
    delays = (
        slot["seconds"].get(STARTUP, 0) + slot["seconds"].get(SLOT_WAIT, 0) for slot in account["slots"]
    )
    return float(account["end"] - account["start"] - min(delays))
