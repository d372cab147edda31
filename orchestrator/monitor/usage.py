"""The accounts of many iterations added up: the time shares, and how each slot has done."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from statistics import median_low

from orchestrator.experiment.timings import MERGE, SLOWEST_JOB, UNFILLED_WAVE, Record, combine_gauges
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

# In the order in which they are shown.
CAUSES = {
    COMPUTE: "compute",
    INPUT: "waiting for input",
    CORE_WAIT: "waiting for a core",
    LOAD: "loading the model",
    SAVE: "saving",
    MERGE: "merging",
    ORCHESTRATION: "orchestration",
    SLOWEST_JOB: "waiting for the slowest job",
    UNFILLED_WAVE: "unfilled wave",
    STARTUP: "start-up",
    SLOT_WAIT: "waiting for a GPU or the queue",
    FAILED: "jobs that failed",
}
# Where a GPU's own time is known, it takes the place of the host's in these phases.
HOST_BOUND = "host_bound"
_STEPPING = (COMPUTE, INPUT, CORE_WAIT)
_ON_A_GPU = {COMPUTE: "the GPU computes", HOST_BOUND: "host-bound steps"}

# A slow slot takes so many times as long in all. Warming up, a stall or chance gives no such row as this.
_SLOW_FACTOR = 1.3
_SLOW_ITERATIONS_IN_A_ROW, _SLOW_FACTOR_IN_EACH = 5, 1.2
# Jobs that share a GPU get more out of it, so slots compare only if they run about as many at once.
_MOST_UNEVEN_SHARING = 1.15
# An iteration also lacks its record for an instant after its checkpoint, or for good if killed just then.
_NEGLIGIBLE_SHARE_OF_ESTIMATES = 0.1

LEAST_SHARE_SHOWN = 0.0005


def shares_of(seconds: Mapping[str, float]) -> dict[str, float]:
    total = sum(seconds.values())
    return {cause: seconds.get(cause, 0.0) / total for cause in CAUSES} if total > 0 else {}


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.0995 else f"{share:.1%}"


@dataclass
class SlotUsage:
    number: int
    name: str = ""
    host: str = ""
    device: str = ""
    jobs: int = 0
    frames: int = 0
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    readings: list[dict[str, float]] = field(default_factory=list)
    watched_seconds: float = 0.0
    """Of the host in steps, in those iterations in which the GPU's time is known."""
    gpu_seconds: float = 0.0

    def watch_gpu(self, entry: Record) -> None:
        """Not in a worker's first jobs, where the card waits for kernels to be compiled and checked."""
        seconds, timed = entry["seconds"], entry.get("device_seconds")
        gauge = entry.get("gauges", {}).get("gpu_utilisation")
        if STARTUP in seconds or (timed is None and gauge is None):
            return
        stepping = seconds.get(COMPUTE, 0.0) + seconds.get(INPUT, 0.0) + seconds.get(CORE_WAIT, 0.0)
        # Steps that share a card overlap, so their times do not add up.
        if timed is None or ("at_once" in entry and gauge is not None):
            busy = gauge / 100 * (stepping + seconds.get(LOAD, 0.0) + seconds.get(SAVE, 0.0))
        else:
            busy = timed / entry.get("at_once", 1)
        self.watched_seconds += stepping
        self.gpu_seconds += min(busy, stepping)

    @property
    def gpu_busy(self) -> float | None:
        return _gpu_busy([self], shares_of(self.seconds))

    @cached_property
    def gauges(self) -> dict[str, float]:
        return combine_gauges(self.readings)

    @property
    def frames_per_second(self) -> float | None:
        """While it computes."""
        return self.frames / spent if (spent := self.seconds.get(COMPUTE)) else None


def _gpu_busy(slots: Sequence[SlotUsage], shares: Mapping[str, float]) -> float | None:
    """The share of all their time in which the cards compute. Unwatched steps count as the others."""
    if not (watched := sum(slot.watched_seconds for slot in slots)):
        return None
    return sum(slot.gpu_seconds for slot in slots) / watched * sum(shares[cause] for cause in _STEPPING)


@dataclass(frozen=True)
class Straggler:
    place: str
    factor: float
    """How many times as long it takes for a frame as the typical slot."""
    lost_seconds: float


class Usage:
    def __init__(self, accounts: Sequence[Record], stalled: Sequence[float] = ()) -> None:
        """`stalled` has each slot's seconds since the last account, if all of them were spent waiting."""
        self.accounts = accounts
        slots: dict[int, SlotUsage] = {}
        for account in accounts:
            for entry in account["slots"]:
                slot = slots.get(entry["slot"]) or slots.setdefault(entry["slot"], SlotUsage(entry["slot"]))
                for cause, spent in entry["seconds"].items():
                    slot.seconds[cause] += spent
                slot.name = entry.get("name") or slot.name
                if entry["jobs"]:
                    slot.jobs += entry["jobs"]
                    slot.frames += entry["frames"]
                    slot.host, slot.device = entry["host"], entry["device"]
                    slot.watch_gpu(entry)
                if "gauges" in entry:
                    slot.readings.append(entry["gauges"])
        self.slots = [slots[number] for number in sorted(slots)]
        self.seconds = {cause: sum(slot.seconds.get(cause, 0.0) for slot in self.slots) for cause in CAUSES}
        self.seconds[SLOT_WAIT] += sum(stalled)
        self.shares = shares_of(self.seconds)
        self.gpu_busy = _gpu_busy(self.slots, self.shares)
        self.labels = CAUSES if self.gpu_busy is None else CAUSES | _ON_A_GPU
        self.wall_seconds: float = sum(each["end"] - each["start"] for each in accounts)
        self.wall_seconds += max(stalled, default=0)
        self.jobs, self.frames = sum(s.jobs for s in self.slots), sum(s.frames for s in self.slots)
        self.gauges = combine_gauges([slot.gauges for slot in self.slots])
        self.on_gpus = any(slot.device not in ("", "cpu") for slot in self.slots)
        self.on_several_hosts = len({slot.host for slot in self.slots} - {""}) > 1
        estimates = sum("estimated" in each for each in accounts)
        self.is_estimated = estimates > _NEGLIGIBLE_SHARE_OF_ESTIMATES * len(accounts)

    @cached_property
    def device_shares(self) -> dict[str, float]:
        """As `shares`, but by the time that the GPUs compute, where that is known."""
        if (busy := self.gpu_busy) is None:
            return self.shares
        compute, waiting = self.shares[COMPUTE], self.shares[INPUT] + self.shares[CORE_WAIT]
        found = {COMPUTE: busy, HOST_BOUND: max(0.0, compute - busy)}
        found |= {cause: share for cause, share in self.shares.items() if cause != COMPUTE}
        # A wait of the host costs nothing while the card works through earlier steps.
        if busy > compute and waiting:
            for cause in (INPUT, CORE_WAIT):
                found[cause] *= max(0.0, 1 - (busy - compute) / waiting)
        return found

    @property
    def fast_paths(self) -> list[str] | None:
        """Those that every GPU took in the latest iteration that tells."""
        for account in reversed(self.accounts if self.on_gpus else []):
            if taken := [set(each["fast_paths"]) for each in account["slots"] if "fast_paths" in each]:
                return sorted(set.intersection(*taken))
        return None

    def straggler(self) -> Straggler | None:
        """The slowest device, if it is clearly and steadily slower than the others."""
        spent: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
        names = {}
        for worked in filter(None, map(_comparable, self.accounts)):
            # Only within an iteration is a frame the same work for all.
            typical = median_low([each["seconds"][COMPUTE] / each["frames"] for each in worked])
            for each in worked:
                # A GPU may be another slot in the next block.
                key = each["host"], each["slot"] if each["device"] == "cpu" else each["device"]
                spent[key].append((each["seconds"][COMPUTE], typical * each["frames"]))
                names[key] = each
        totals = {key: tuple(map(sum, zip(*pairs, strict=True))) for key, pairs in spent.items()}
        factors = {key: own / typical for key, (own, typical) in totals.items()}
        for key in sorted(factors, key=factors.__getitem__, reverse=True):
            factor, entry = factors[key] / median_low(factors.values()), names[key]
            if factor >= _SLOW_FACTOR and _is_steadily_slow(spent[key]):
                place = self.place(entry["slot"], entry.get("name", ""), entry["host"])
                return Straggler(place, factor, totals[key][0] * (1 - 1 / factor))
        return None

    def place(self, number: int, name: str, host: str) -> str:
        return (name or f"slot {number}") + (f" on {host}" if host and self.on_several_hosts else "")


def _comparable(account: Record) -> list[Record]:
    """The slots that worked, or none if they did so on unequal terms. A worker's first job is slow."""
    worked = [each for each in account["slots"] if each["frames"] and each["seconds"].get(COMPUTE)]
    if len(worked) < 2 or any(STARTUP in each["seconds"] for each in worked):
        return []
    at_once = [each.get("at_once", 1) for each in worked]
    return worked if max(at_once) <= _MOST_UNEVEN_SHARING * min(at_once) else []


def _is_steadily_slow(seconds: Sequence[tuple[float, float]]) -> bool:
    """From its own and the typical seconds in each iteration."""
    rows = groupby(own >= _SLOW_FACTOR_IN_EACH * typical for own, typical in seconds)
    return any(slow and len(list(row)) >= _SLOW_ITERATIONS_IN_A_ROW for slow, row in rows)
