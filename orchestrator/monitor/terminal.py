"""A status, or several side by side, as plain text."""

import re
from collections.abc import Callable, Iterator, Sequence
from textwrap import fill
from typing import Any

from orchestrator.base.console import format_table
from orchestrator.base.wording import counted, format_duration, gibibytes
from orchestrator.experiment.history import Record, basis, measure
from orchestrator.monitor.status import Status
from orchestrator.monitor.usage import LEAST_SHARE_SHOWN, percent
from orchestrator.monitor.verdict import SUMMARIES
from orchestrator.options import show
from orchestrator.slots.timesheet import COMPUTE

_BAR_COLUMNS = 30
# What a terminal would obey, and bytes that are no UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def headline(status: Status) -> str:
    run = status.run
    where = {"alive": "in", "stopped": "before", "dead": "in"}.get(run.state)
    if run.stage == "train" and status.iteration:
        where = "in"
    return run.state + (f", {where} stage {run.stage}" if where and run.stage else "")


def describe(status: Status, columns: int = 100) -> str:
    top = [f"{status.experiment.root}: {headline(status)}", *filter(None, [status.run.reason])]
    parts = [
        "\n".join(top),
        format_table(list(_progress(status))),
        fill(status.verdict.text, columns, break_on_hyphens=False, break_long_words=False),
        _shares(status),
        format_table(slot_rows(status)) if status.slots else "",
    ]
    return _printable("\n\n".join(filter(None, parts)))


def _printable(text: str) -> str:
    """Names, options and errors quote the user's files."""
    return _UNPRINTABLE.sub("?", text)


def _progress(status: Status) -> Iterator[list[str]]:
    if status.schedule:
        text = f"{status.iteration:,} of {len(status.schedule):,}"
        if status.accounts:
            text += f", in {format_duration(status.usage.wall_seconds)}"
        if status.seconds_left:
            text += f"; about {format_duration(status.seconds_left)} left"
        yield ["iterations", text + ("; stopped early" if status.stopped_early else "")]
    if status.objective is not None:
        yield ["training objective", f"{status.objective:.4f}"]
    if status.evaluations and (latest := status.evaluations[-1])["objective"] is not None:
        text = f"{latest['objective']:.4f} after {counted(latest['iteration'], 'iteration')}"
        yield ["dev objective", text + format_basis(latest, "objective")]
    if (scored := status.latest_wer) and (best := status.best_evaluation):
        text = f"{format_wer(scored['wer'])} after {counted(scored['iteration'], 'iteration')}"
        if best["wer"] != scored["wer"]:
            text += f"; best {format_wer(best['wer'])} after {best['iteration']:,}"
        yield [f"dev {status.dev_measure}", text + format_basis(scored, "wer")]
    for name, fields in status.scores.items():
        text = f"{format_wer(fields['wer'])} [ {fields['errors']} / {fields['words']} ]"
        yield [f"final {measure(fields)} of {name}", f"{text} {status.warnings.get(name, '')}".rstrip()]
    if (paths := status.usage.fast_paths) is not None:
        yield ["fast paths", ", ".join(paths) or "none"]
    if status.experiment.report.exists():
        yield ["report", str(status.experiment.report)]


def format_wer(wer: float | None) -> str:
    return "-" if wer is None else f"{wer:.2f}%"


def _format_score(record: Record | None) -> str:
    """For a row that experiments with either measure share."""
    return format_wer(record["wer"]) + " CER" * (measure(record) == "CER") if record else "-"


def format_basis(evaluation: Record | None, figure: str) -> str:
    """To follow a dev figure."""
    return f" (from {found})" if evaluation and (found := basis(evaluation, figure)) else ""


def _shares(status: Status) -> str:
    shares = sorted(status.usage.device_shares.items(), key=lambda item: -item[1])
    rows = [
        [status.usage.labels[cause], f"{share:6.1%}", "#" * round(share * _BAR_COLUMNS)]
        for cause, share in shares
        if share >= LEAST_SHARE_SHOWN
    ]
    return format_table([["the slots' time", " share", ""], *rows]) if rows else ""


def slot_rows(status: Status) -> list[list[str]]:
    """With a header, and without the columns that no slot has a figure for."""
    rows = [["slot", "now", "jobs", "compute", "frames/s", "GPU busy", "GPU memory", "host CPU"]]
    for slot in status.slots:
        now = f"{slot['doing']}, {format_duration(slot['for_seconds'])}" if slot["doing"] else ""
        figures: tuple[tuple[Any, Callable[[Any], str]], ...] = (
            (slot["jobs"], "{:,}".format),
            (slot["time_shares"].get(COMPUTE) if slot["gpu_busy"] is None else None, percent),
            (slot["frames_per_second"], "{:,.0f}".format),
            (slot["gpu_busy"], percent),
            (slot.get("gpu_memory"), gibibytes),
            (slot.get("host_cpu"), "{:.0f}%".format),
        )
        rows.append([slot["name"], now, *("" if value is None else word(value) for value, word in figures)])
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*columns, strict=True)]


def differing_options(statuses: Sequence[Status]) -> list[str]:
    """An option that an older experiment did not have is no difference."""
    settings = [status.run.options for status in statuses]
    names = dict.fromkeys(name for options in settings for name in options if name != "exp")
    return [name for name in names if len({show(each[name]) for each in settings if name in each}) > 1]


def compare(statuses: Sequence[Status]) -> str:
    sets = dict.fromkeys(name for status in statuses for name in status.scores)
    columns = [dict(_summary(status, list(sets))) for status in statuses]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    rows = [row for row in rows if set(row[1:]) != {"-"}]
    differing = differing_options(statuses)
    rows.append([""] * len(rows[0]))
    for name in differing:
        values = (status.run.options.get(name) for status in statuses)
        rows.append([name, *("-" if value in (None, []) else show(value) for value in values)])
    return _printable(format_table(rows) + ("" if differing else "\nTheir options are the same."))


def _summary(status: Status, sets: Sequence[str]) -> Iterator[tuple[str, str]]:
    usage, best = status.usage, status.best_evaluation
    yield "", str(status.experiment.root)
    yield "state", headline(status)
    yield "iterations", f"{status.iteration:,} of {len(status.schedule):,}" if status.schedule else "-"
    yield "training objective", "-" if status.objective is None else f"{status.objective:.4f}"
    yield "best dev WER", _format_score(best) + (" (sample)" if best and basis(best, "wer") else "")
    for name in sets:
        remark = " (flattered)" if name in status.warnings else ""
        yield f"final WER of {name}", _format_score(status.scores.get(name)) + remark
    spent = f"{format_duration(usage.wall_seconds)} on {counted(len(usage.slots), 'slot')}"
    yield "training time", spent if status.accounts else "-"
    yield "time left", format_duration(status.seconds_left) if status.seconds_left else "-"
    yield "frames/s, overall", f"{status.frames_per_second:,.0f}" if status.frames_per_second else "-"
    yield "time in compute", percent(usage.device_shares[COMPUTE]) if usage.shares else "-"
    yield "verdict", SUMMARIES[status.verdict.cause]
