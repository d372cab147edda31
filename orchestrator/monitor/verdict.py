"""Names the largest loss of slot time, with its figure and its remedy, or calls the run healthy."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from orchestrator.base.wording import counted, format_duration
from orchestrator.experiment.timings import MERGE, SLOWEST_JOB, UNFILLED_WAVE, Record
from orchestrator.monitor.usage import HOST_BOUND, Usage, percent
from orchestrator.networks.user.source import is_user_module
from orchestrator.options import option_fields
from orchestrator.registry import OBJECTIVES
from orchestrator.slots.timesheet import (
    COMPUTE,
    CORE_WAIT,
    FAILED,
    INPUT,
    LOAD,
    ORCHESTRATION,
    SAVE,
    SLOT_WAIT,
    STARTUP,
)
from orchestrator.train.schedule import in_whole_waves

HEALTHY, UNKNOWN, SLOW_SLOT, GPU_UNDERUSED = "healthy", "unknown", "slow_slot", "gpu_underused"

# In a few words, for a table.
SUMMARIES = {
    HEALTHY: "healthy",
    UNKNOWN: "none yet",
    SLOT_WAIT: "slots are missing",
    INPUT: "slow input",
    CORE_WAIT: "too few cores",
    MERGE: "short iterations",
    UNFILLED_WAVE: "unfilled waves",
    SLOW_SLOT: "a slow slot",
    SLOWEST_JOB: "uneven jobs",
    GPU_UNDERUSED: "host-bound steps",
    STARTUP: "short blocks",
    FAILED: "failed jobs",
}

# A run is healthy if no cause takes this share of the slots' time, and all of them together leave that one.
_LOSS_WORTH_A_WORD = 0.10
_LEAST_HEALTHY_COMPUTE = 0.75
# Less than this, of each slot, may be warming up or a hiccup of the host. Such a loss has to be gross.
_SECONDS_WORTH_A_WORD = 5.0
_GROSS_LOSS = 0.30
_LEAST_TOLERABLE_COMPUTE = 0.50
# These causes are counted, and chance has no part in them.
_GROSS_COUNTED_LOSSES = {UNFILLED_WAVE: 0.15, SLOT_WAIT: 0.15}
_ITERATIONS_AFTER_A_WAIT = 3
_MOST_MINIBATCH_GROWTH = 4
# What an iteration costs, however short it is; and the share of the compute that the advice brings it to.
_FIXED_COSTS = (MERGE, SAVE, LOAD, ORCHESTRATION)
_FIXED_SHARE_AIMED_AT = 0.04
_LEAST_USEFUL_GROWTH = 1.3
_MOST_READERS_ADVISED = 16
# Those that are not simply a cause of the accounts.
_LOSSES = {MERGE: "merging, saving and loading", SLOW_SLOT: "a slow slot", GPU_UNDERUSED: "host-bound steps"}


@dataclass(frozen=True)
class Verdict:
    cause: str
    text: str
    changes: dict[str, Any] = field(default_factory=dict)
    """The options that the text advises."""


@dataclass(frozen=True)
class Setting:
    """What the remedies depend on."""

    options: Mapping[str, Any]
    jobs: Sequence[int]
    """In each iteration of the schedule."""
    blocks: int = 1
    queued: bool = False


def judge(usage: Usage, setting: Setting) -> Verdict:
    if not usage.shares:
        return Verdict(UNKNOWN, "No iteration has finished, so there is nothing to judge yet.")
    verdict = _Judge(usage, setting).verdict()
    if verdict.cause == SLOT_WAIT and (later := _after_waiting(usage.accounts)):
        # What can still be mended matters more than a wait that is over.
        present = _Judge(Usage(later), setting).verdict()
        return verdict if present.cause == HEALTHY else present
    return verdict


def judge_wait(seconds: float, obstacles: Sequence[str], *, queued: bool) -> Verdict:
    """For a run that has no slot at this moment."""
    return _waiting(
        f"The run has waited {format_duration(seconds)} for {_awaited(queued)}", obstacles, queued
    )


def _after_waiting(accounts: Sequence[Record]) -> Sequence[Record]:
    """The last ones, in which no slot was waited for, unless they are too few to say that it is over."""
    first = len(accounts)
    while first and not any(SLOT_WAIT in slot["seconds"] for slot in accounts[first - 1]["slots"]):
        first -= 1
    return accounts[first:] if len(accounts) - first >= _ITERATIONS_AFTER_A_WAIT else []


def _awaited(queued: bool) -> str:
    return "the queue" if queued else "a GPU"


def _waiting(lead: str, obstacles: Sequence[str], queued: bool) -> Verdict:
    text = lead + (f": {'; '.join(obstacles[:2])}" if obstacles else "")
    if queued:
        remedy = "Ask for fewer workers with --jobs, or train inside one allocation."
    else:
        remedy = "Free the card (`korch gpus` shows who holds it), or ask for fewer with --resources gpu=N."
    return Verdict(SLOT_WAIT, f"{text}. {remedy}")


def _with_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    """For those that an older experiment lacks, or that a cut or an edit of `config.yaml` has spoilt."""
    found = {name: option.default for name, option in option_fields().items()}
    counts = {name: value for name, value in options.items() if isinstance(value, int) and value > 0}
    return found | counts | {"jobs_per_gpu": options.get("jobs_per_gpu", found["jobs_per_gpu"])}


def _set(changes: Mapping[str, object]) -> str:
    return "Set " + " ".join(f"{name}={value}" for name, value in changes.items())


class _Judge:
    def __init__(self, usage: Usage, setting: Setting) -> None:
        self._usage, self._shares = usage, usage.device_shares
        self._setting, self._options = setting, _with_defaults(setting.options)
        self._straggler = usage.straggler()
        first = usage.accounts[0]["iteration"] if usage.accounts else 0
        self._since = f" since iteration {first:,}" if first else ""
        # An iteration whose jobs an earlier run had finished has no slots.
        self._slots = next((len(each["slots"]) for each in reversed(usage.accounts) if each["slots"]), 1)
        # Starting once is no fault, however short the run.
        self._restarts = setting.blocks > 1 and sum(each["opens_block"] for each in usage.accounts) > 1
        self._running = 1.0 if self._restarts else max(1 - self._shares[STARTUP], 1e-9)

    def verdict(self) -> Verdict:
        explanations = {
            SLOT_WAIT: self._slot_wait,
            INPUT: self._input,
            CORE_WAIT: self._core_wait,
            MERGE: self._short_iterations,
            UNFILLED_WAVE: self._unfilled_waves,
            SLOW_SLOT: self._slow_slot,
            SLOWEST_JOB: self._uneven_jobs,
            GPU_UNDERUSED: self._host_bound,
            STARTUP: self._startup,
            FAILED: self._failures,
        }
        losses = self._losses()
        ranked = sorted(losses, key=losses.__getitem__, reverse=True)
        # A missing slot also leaves the others' waves uneven, so it comes first.
        for cause in (SLOT_WAIT, *ranked):
            if self._is_worth_a_word(cause, losses[cause]):
                return explanations[cause]()
        largest = losses[ranked[0]]
        least = _LEAST_TOLERABLE_COMPUTE if self._is_brief(largest) else _LEAST_HEALTHY_COMPUTE
        if largest and self._shares[COMPUTE] < least * self._running:
            return explanations[ranked[0]]()
        return self._healthy(ranked[0], largest)

    def _is_brief(self, share: float) -> bool:
        return share * self._usage.wall_seconds < _SECONDS_WORTH_A_WORD

    def _is_worth_a_word(self, cause: str, share: float) -> bool:
        gross = _GROSS_COUNTED_LOSSES.get(cause, _GROSS_LOSS)
        return share >= (gross if self._is_brief(share) else _LOSS_WORTH_A_WORD) * self._running

    def _losses(self) -> dict[str, float]:
        shares = self._shares
        losses = {cause: shares[cause] for cause in (SLOT_WAIT, INPUT, CORE_WAIT, UNFILLED_WAVE, FAILED)}
        losses[MERGE] = sum(shares[cause] for cause in _FIXED_COSTS)
        losses[STARTUP] = shares[STARTUP] if self._restarts else 0.0
        if self._straggler:
            slowness = self._straggler.lost_seconds / sum(self._usage.seconds.values())
            losses[SLOW_SLOT] = shares[SLOWEST_JOB] + slowness
        else:
            losses[SLOWEST_JOB] = shares[SLOWEST_JOB]
        losses[GPU_UNDERUSED] = shares.get(HOST_BOUND, 0.0)
        return losses

    def _lead(self, subject: str, *causes: str) -> str:
        share = sum(self._shares[cause] for cause in causes)
        once_started = f" ({percent(share / self._running)} after start-up)" if self._running < 0.95 else ""
        return f"{subject} {percent(share)} of the time{self._since}{once_started}"

    def _healthy(self, cause: str, loss: float) -> Verdict:
        if self._usage.is_estimated:
            lead = self._lead("Healthy, as far as the jobs' records tell: slots run jobs", COMPUTE)
            return Verdict(HEALTHY, f"{lead}. Those do not show what a job waits for.")
        if self._usage.on_gpus and self._usage.gpu_busy is None:
            lead = self._lead("Healthy, as far as the host can tell: it runs steps", COMPUTE)
            return Verdict(HEALTHY, f"{lead}. How long the GPUs compute has not been measured.")
        text = self._lead(f"Healthy: {'the GPUs' if self._usage.on_gpus else 'slots'} compute", COMPUTE)
        named = _LOSSES.get(cause) or self._usage.labels[cause]
        if loss >= _LOSS_WORTH_A_WORD * self._running:
            seconds = f"{loss * self._usage.wall_seconds:.1f} s"
            return Verdict(HEALTHY, f"{text}. The largest loss ({named}) comes to only {seconds}.")
        return Verdict(
            HEALTHY, f"{text}. The largest loss is {percent(loss)} ({named})." if loss else f"{text}."
        )

    def _slot_wait(self) -> Verdict:
        met: list[str] = next(
            (each["obstacles"] for each in reversed(self._usage.accounts) if each["obstacles"]), []
        )
        queued = self._setting.queued
        if not queued and (later := _after_waiting(self._usage.accounts)):
            text = self._lead("Slots waited for a GPU", SLOT_WAIT) + "".join(
                f': "{each}"' for each in met[:1]
            )
            return Verdict(
                SLOT_WAIT, f"{text}. None has been missing since iteration {later[0]['iteration']:,}."
            )
        return _waiting(self._lead(f"Slots wait for {_awaited(queued)}", SLOT_WAIT), met, queued)

    def _input(self) -> Verdict:
        readers, shares = self._options["num_readers"], self._shares
        text = self._lead("Slots wait for input", INPUT)
        text += f": {counted(readers, 'reader')} for each job cannot keep up"
        if (rate := self._usage.gauges.get("disk_bytes", 0) / self._usage.wall_seconds / 1e6) >= 1:
            text += f", at {rate:,.0f} MB/s from disk"
        if readers >= _MOST_READERS_ADVISED:
            return Verdict(INPUT, f"{text}. Put exp= and the features on a faster disk.")
        needed = readers * (1 + shares[INPUT] / max(shares[COMPUTE], 1e-9))
        changes = {"num_readers": min(round(2 * needed), _MOST_READERS_ADVISED)}
        return Verdict(INPUT, f"{text}. {_set(changes)}, or put exp= on a faster disk.", changes)

    def _core_wait(self) -> Verdict:
        text = self._lead("Jobs wait for a CPU core", CORE_WAIT) + ": the cores are oversubscribed"
        if "host_cpu" in self._usage.gauges:
            text += f", and the host is {self._usage.gauges['host_cpu']:.0f}% busy"
        remedy = "give the run a core or two for each GPU job" if self._usage.on_gpus else "lower --cores"
        otherwise = f", or {remedy}" if self._usage.on_gpus or self._slots > 1 else ""
        return Verdict(CORE_WAIT, f"{text}. Stop other work on them{otherwise}.")

    def _short_iterations(self) -> Verdict:
        usage, jobs = self._usage, max(1, self._usage.jobs)
        subject = "Merging, saving and loading models take"
        if usage.on_gpus:
            subject = "The GPUs wait for the hand-over of models (merging, saving and loading)"
        seconds = self._shares[COMPUTE] * sum(usage.seconds.values()) / jobs
        text = self._lead(subject, *_FIXED_COSTS)
        text += f": iterations are too short, with {seconds:.2g} s of compute in a job"
        fixed = sum(self._shares[cause] for cause in _FIXED_COSTS)
        wanted = fixed / max(self._shares[COMPUTE], 1e-9) / _FIXED_SHARE_AIMED_AT
        # An epoch keeps a piece for each job of the widest iteration.
        room = sum(self._setting.jobs) / max(1, self._options["num_epochs"]) / self._options["num_jobs_final"]
        if min(wanted, room) < _LEAST_USEFUL_GROWTH:
            return Verdict(
                MERGE, f"{text}. There is too little data for longer ones, unless num_jobs_final is lower."
            )
        changes = {"samples_per_iter": int(float(f"{min(wanted, room) * usage.frames / jobs:.2g}"))}
        return Verdict(MERGE, f"{text}. {_set(changes)}.", changes)

    def _unfilled_waves(self) -> Verdict:
        slots = self._slots
        counts = [self._setting.jobs[each["iteration"]] for each in self._usage.accounts]
        text = self._lead("Slots stand idle in unfilled waves", UNFILLED_WAVE)
        uneven = sorted({count for count in counts if count % slots})
        if not uneven:
            return Verdict(UNFILLED_WAVE, f"{text}: the run had other slots than now. Keep to these {slots}.")
        jobs = counted(uneven[0], "job") if len(uneven) == 1 else f"{uneven[0]} to {uneven[-1]} jobs"
        if max(self._setting.jobs) < slots:
            fewer = "--resources gpu" if self._usage.on_gpus else "--cores"
            remedy = f"Give the run fewer with {fewer}, or raise num_jobs_initial and num_jobs_final"
            text += f": {jobs} cannot fill {slots} slots. {remedy}, at some cost in accuracy."
            return Verdict(UNFILLED_WAVE, text)
        changes = in_whole_waves(self._options, slots)
        remedy = _set(changes) if changes else f"The later iterations are multiples of {slots}"
        if changes.get("num_jobs_initial", 0) >= 2 * self._options["num_jobs_initial"]:
            remedy += ", at some cost in accuracy"
        return Verdict(
            UNFILLED_WAVE, f"{text}: {jobs} cannot be split evenly among {slots} slots. {remedy}.", changes
        )

    def _slow_slot(self) -> Verdict:
        slow = self._straggler
        assert slow
        text = f"{slow.place} takes {slow.factor:.1f} times as long as the others for its work"
        text += self._lead(", and slots wait for the slowest job", SLOWEST_JOB)
        if self._usage.on_several_hosts:
            remedy = "keep the run off that node"
        else:
            remedy = "leave it out with " + (
                "CUDA_VISIBLE_DEVICES" if self._usage.on_gpus else "taskset and --cores"
            )
        return Verdict(SLOW_SLOT, f"One slot is slow: {text}. Find what throttles it, or {remedy}.")

    def _uneven_jobs(self) -> Verdict:
        text = self._lead("Slots wait for the slowest job", SLOWEST_JOB)
        remedy = "Stop other work on these machines, or raise samples_per_iter so that jobs even out."
        return Verdict(SLOWEST_JOB, f"{text}: jobs vary in length, and no slot is steadily slow. {remedy}")

    def _startup(self) -> Verdict:
        changes = {
            "num_blocks": max(1, int(self._setting.blocks * _FIXED_SHARE_AIMED_AT / self._shares[STARTUP]))
        }
        text = f": each of the {self._setting.blocks} blocks starts its workers anew. {_set(changes)}."
        return Verdict(STARTUP, self._lead("Start-up takes", STARTUP) + text, changes)

    def _failures(self) -> Verdict:
        remedy = "Their logs say why; jobs.jsonl marks them with more than one attempt."
        return Verdict(FAILED, f"{self._lead('Jobs that failed and ran again take', FAILED)}. {remedy}")

    def _host_bound(self) -> Verdict:
        busy, lost = self._shares[COMPUTE], self._shares[HOST_BOUND]
        text = self._lead("The GPUs compute only", COMPUTE) + f": host-bound steps take {percent(lost)}"
        growth = 2 ** math.ceil(math.log2(min(1 + lost / max(busy, 1e-9), _MOST_MINIBATCH_GROWTH)))
        changes: dict[str, Any] = {"minibatch_size": self._options["minibatch_size"] * growth}
        remedy = f"{_set(changes)} and retune the learning rate"
        if self._options["jobs_per_gpu"] == 1 and fmean(self._setting.jobs) > self._slots:
            remedy = f"Set jobs_per_gpu=auto, or {remedy.removeprefix('Set ')}"
            changes = {"jobs_per_gpu": "auto"}
        if fallback := self._fallback():
            text, remedy = f"{text}, {fallback[0]}", f"{fallback[1]}; or else {remedy[0].lower()}{remedy[1:]}"
        return Verdict(GPU_UNDERUSED, f"{text}. {remedy}.", changes)

    def _fallback(self) -> tuple[str, str] | None:
        """What the steps run without, and what to do about it."""
        taken, options = self._usage.fast_paths, self._setting.options
        expected = {"graph": "a CUDA graph"}
        objective = options.get("objective", OBJECTIVES.default)
        if objective in OBJECTIVES and OBJECTIVES[objective].has_kernel:
            expected["kernel"] = "the forward-backward kernel"
        if taken is None or not (missing := [name for path, name in expected.items() if path not in taken]):
            return None
        if options.get("fast_paths") is False:
            return "as fast_paths=false", "Leave that out"
        # A worker chooses its paths in its first job.
        opening = max((each["iteration"] for each in self._usage.accounts if each["opens_block"]), default=0)
        remedy = f"See log/train.{opening}.*.log for why"
        if "graph" not in taken and is_user_module(str(options.get("model"))):
            remedy = f"Give the module's class `capturable = True`, and if it has that, s{remedy[1:]}"
        return f"as they run without {' or '.join(missing)}", remedy
