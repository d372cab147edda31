"""Jobs on slots: the whole run, and a few iterations close up. Neither picture grows with the run."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from orchestrator.experiment.timings import Record, read_jobs
from orchestrator.monitor.charts import Labels, round_ticks
from orchestrator.monitor.status import Status
from orchestrator.monitor.usage import CAUSES
from orchestrator.slots.timesheet import COMPUTE, CORE_WAIT, INPUT, LOAD, ORCHESTRATION, SAVE

_COLUMNS = 160
_MOST_ROWS = 24
OVERVIEW_SIZE = _WIDTH, _HEIGHT = 4000, 100
_WAVES_CLOSE_UP = 8
_MOST_JOBS_CLOSE_UP = 400
_TICK_UNITS = (86400, 3600, 60, 1)


class Timeline(NamedTuple):
    rows: Sequence[tuple[str, object]]
    axis: Labels


class Bar(NamedTuple):
    """In shares of its row. A job has a name, and a merge has none."""

    left: float
    width: float
    title: str
    name: str = ""
    top: float = 0.0
    height: float = 1.0
    phases: Sequence[tuple[str, float]] = ()


def overview(status: Status) -> Timeline:
    """A row for each slot. In each column, a colour's height is its share of the slot's time."""
    edges, columns = _columns(status.accounts)
    slots = status.slots
    size = -(-len(slots) // _MOST_ROWS)
    rows = []
    for group in (slots[start : start + size] for start in range(0, len(slots), size)):
        name = group[0]["name"] if len(group) == 1 else f"slots {group[0]['slot']} to {group[-1]['slot']}"
        spent = [sum((column[slot["slot"]] for slot in group), Counter[str]()) for column in columns]
        rows.append((name, list(_layers(edges, spent))))
    return Timeline(rows, _axis(edges[-1]))


def close_ups(status: Status) -> dict[str, tuple[str, Timeline | None]]:
    """Each with its caption."""
    windows = _windows(status)
    jobs = read_jobs(status.experiment, {each["iteration"] for window in windows.values() for each in window})
    panels = {}
    for name, window in windows.items():
        first, last = window[0]["iteration"], window[-1]["iteration"]
        caption = f"Iteration {first:,}" if first == last else f"Iterations {first:,} to {last:,}"
        panels[name] = caption, _close_up(status, window, jobs)
    return panels


def _columns(accounts: Sequence[Record]) -> tuple[list[float], list[dict[int, Counter[str]]]]:
    """Whole iterations, in columns of about equal time. Pauses between runs take no room."""
    ends = list(accumulate(max(each["end"] - each["start"], 1e-6) for each in accounts))
    edges, columns = [0.0], []
    for _, members in groupby(range(len(ends)), lambda index: int(_COLUMNS * ends[index] / ends[-1] - 1e-9)):
        column: dict[int, Counter[str]] = defaultdict(Counter)
        for index in members:
            for slot in accounts[index]["slots"]:
                spent = column[slot["slot"]]
                for cause, seconds in slot["seconds"].items():
                    spent[cause] = spent.get(cause, 0) + seconds
        edges.append(ends[index])
        columns.append(column)
    return edges, columns


def _layers(edges: Sequence[float], spent: Sequence[Counter[str]]) -> Iterator[tuple[str, str, str]]:
    """From the top down. Each reaches to the floor, and the next one covers its lower part."""
    totals = [sum(each.values()) or 1.0 for each in spent]
    below = [float(sum(each[cause] for cause in CAUSES)) for each in spent]
    rights = [round(_WIDTH * edge / edges[-1]) for edge in edges[1:]]
    for cause in reversed(CAUSES):
        tops = [round(_HEIGHT * (1 - part / total)) for part, total in zip(below, totals, strict=True)]
        below = [part - each[cause] for part, each in zip(below, spent, strict=True)]
        if any(each[cause] > total / _HEIGHT / 4 for each, total in zip(spent, totals, strict=True)):
            runs = groupby(zip(tops, rights, strict=True), lambda pair: pair[0])
            steps = "".join(f"V{top}H{list(run)[-1][1]}" for top, run in runs)
            yield cause, CAUSES[cause], f"M0 {_HEIGHT}{steps}V{_HEIGHT}z"


def _windows(status: Status) -> dict[str, list[Record]]:
    accounts = status.accounts
    latest = _window(accounts[::-1])[::-1]
    windows = {"Start": _window(accounts), "Middle": _window(accounts[len(accounts) // 2 :])}
    distinct = {
        name: each for name, each in windows.items() if each[-1]["iteration"] < latest[0]["iteration"]
    }
    return {**distinct, "Latest": latest}


def _window(accounts: Sequence[Record]) -> list[Record]:
    """As many of the first as fit, and no further than a pause."""
    chosen: list[Record] = []
    waves = jobs = 0
    for account in accounts:
        counts = [slot["jobs"] for slot in account["slots"]]
        waves, jobs = waves + max([1, *counts]), jobs + sum(counts)
        if chosen:
            pause = max(account["start"] - chosen[-1]["end"], chosen[-1]["start"] - account["end"])
            if waves > _WAVES_CLOSE_UP or jobs > _MOST_JOBS_CLOSE_UP or pause > 1:
                break
        chosen.append(account)
    return chosen


def _close_up(status: Status, window: Sequence[Record], jobs: Mapping[int, list[Record]]) -> Timeline | None:
    shown = [job for each in window for job in jobs.get(each["iteration"], []) if job["end"] > each["start"]]
    if not shown:
        return None
    start = min(job["start"] for job in shown)
    length = max(window[-1]["end"] - start, 1e-6)

    def between(early: float, late: float) -> tuple[float, float]:
        return (early - start) / length, (late - early) / length

    merges = []
    for account in window:
        if ends := [job["end"] for job in shown if job["iteration"] == account["iteration"]]:
            title = (
                f"iteration {account['iteration']}: merging and saving, {account['end'] - max(ends):.3g} s"
            )
            merges.append(Bar(*between(max(ends), account["end"]), title))
    names = {slot["slot"]: slot["name"] for slot in status.slots}
    rows = []
    slots = sorted({each["slot"] for account in window for each in account["slots"]})
    for slot in slots[:_MOST_JOBS_CLOSE_UP]:
        lanes = _lanes([job for job in shown if job["slot"] == slot])
        bars = [
            _bar(job, between(job["start"], job["end"]), lane, len(lanes))
            for lane, members in enumerate(lanes)
            for job in members
        ]
        rows.append((names[slot], merges + bars))
    return Timeline(rows, _axis(length))


def _lanes(jobs: Sequence[Record]) -> list[list[Record]]:
    """Jobs that share a GPU lie above each other."""
    lanes: list[list[Record]] = []
    for job in sorted(jobs, key=lambda job: job["start"]):
        if (free := next((lane for lane in lanes if lane[-1]["end"] <= job["start"]), None)) is None:
            lanes.append(free := [])
        free.append(job)
    return lanes


def _bar(job: Record, span: tuple[float, float], lane: int, lanes: int) -> Bar:
    whole = max(job["end"] - job["start"], 1e-6)
    seconds = {**job["seconds"], ORCHESTRATION: whole - sum(job["seconds"].values())}
    phases = [
        (phase, seconds[phase] / whole)
        for phase in (LOAD, COMPUTE, INPUT, CORE_WAIT, SAVE, ORCHESTRATION)
        if seconds.get(phase, 0) > whole / 1000
    ]
    name = f"{job['iteration']}.{job['job']}"
    return Bar(
        *span, f"job {name}: {whole:.3g} s, {job['frames']:,} frames", name, lane / lanes, 1 / lanes, phases
    )


def _axis(seconds: float) -> Labels:
    unit = next((unit for unit in _TICK_UNITS if seconds >= 3 * unit), 1)
    suffix = {86400: "d", 3600: "h", 60: "min", 1: "s"}[unit]
    ticks = [tick for tick in round_ticks(0, seconds / unit, 5) if tick * unit <= seconds]
    texts = [*(f"{tick:.4g}" for tick in ticks[:-1]), f"{ticks[-1]:.4g} {suffix}"]
    return [(tick * unit / seconds, text) for tick, text in zip(ticks, texts, strict=True)]
