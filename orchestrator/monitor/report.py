"""`report.html`: an experiment on one page, which has no script and asks nothing of the network."""

import re
import time
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import jinja2

from orchestrator.base.files import write_text
from orchestrator.base.wording import counted, format_duration
from orchestrator.experiment.history import basis, measure, with_wer
from orchestrator.experiment.paths import DEV, Experiment
from orchestrator.monitor.charts import CHART_SIZE, Series, chart
from orchestrator.monitor.status import RunState, Status
from orchestrator.monitor.terminal import format_basis, format_wer, headline, slot_rows
from orchestrator.monitor.timeline import OVERVIEW_SIZE, close_ups, overview
from orchestrator.monitor.usage import LEAST_SHARE_SHOWN, percent
from orchestrator.monitor.verdict import HEALTHY, UNKNOWN
from orchestrator.options import Options, show, unused_by
from orchestrator.registry import OBJECTIVES
from orchestrator.slots.timesheet import COMPUTE

REFRESH_SECONDS = 30

_MOST_ROWS = 40


def write_report(
    experiment: Experiment, options: Options, sets: Sequence[str], blocks: int = 1, *, queued: bool = False
) -> None:
    """As a run's last step."""
    run = RunState(
        "finished", options=options.model_dump(mode="json"), sets=sets, blocks=blocks, queued=queued
    )
    write_text(experiment.report, render_report(Status(experiment, run)))


def render_report(status: Status) -> str:
    wers = {name: status.experiment.wer(name) for name in _sets(status)}
    page = _template().render(
        status=status,
        run=status.run,
        name=status.experiment.root.resolve().name,
        headline=headline(status),
        as_of=time.strftime("As of %F %T %Z", time.localtime(status.time)),
        mood={HEALTHY: "good", UNKNOWN: "open"}.get(status.verdict.cause, "bad"),
        figures=_figures(status),
        time=status.accounts and status.usage.shares and _time(status),
        training=status.schedule and _training(status),
        wer_lines={
            name: path.read_text().partition("\n")[0] if path.exists() else "" for name, path in wers.items()
        },
        setup=_setup(status),
    )
    # A name that is no UTF-8 must not spoil the page.
    return f"<!doctype html>\n{page}\n".encode(errors="replace").decode()


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"format": format, "counted": counted, "wer": format_wer, "css": "{:.2%}".format}
    constants = {
        "style": Path(__file__).with_name("report.css").read_text(),
        "DEV": DEV,
        "REFRESH_SECONDS": REFRESH_SECONDS,
        "MOST_WORDS": 200,
        "CHART_SIZE": CHART_SIZE,
        "OVERVIEW_SIZE": OVERVIEW_SIZE,
    }
    source = Path(__file__).with_name("report.html.j2").read_text()
    return environment.from_string(re.sub(r"\n\s*", "", source), constants)


def _sets(status: Status) -> list[str]:
    """The test sets first."""
    return sorted(status.scores, key=lambda name: name == DEV)


def _figures(status: Status) -> Iterator[tuple[str, str]]:
    usage = status.usage
    for name in _sets(status):
        warning = f", {status.warnings[name]}" if name in status.warnings else ""
        yield format_wer(status.scores[name]["wer"]), f"{measure(status.scores[name])} of {name}{warning}"
    if not status.scores and (best := status.best_evaluation):
        yield format_wer(best["wer"]), f"best dev {status.dev_measure} so far" + format_basis(best, "wer")
    if status.schedule:
        done, planned = status.iteration, len(status.schedule)
        count = f"{done:,}" if done == planned else f"{done:,} / {planned:,}"
        remark = "stopped early" if status.stopped_early else counted(usage.jobs, "job")
        yield count, f"iterations, {remark}"
    if status.accounts and usage.shares:
        yield format_duration(usage.wall_seconds), f"training on {counted(len(usage.slots), 'slot')}"
        label = "of the time computing"
        if usage.on_gpus:
            label = "of the time in steps" if usage.gpu_busy is None else "of the time the GPUs compute"
        yield percent(usage.device_shares[COMPUTE]), label
    if status.seconds_left:
        yield format_duration(status.seconds_left), "of training left"
    elif status.frames_per_second:
        yield f"{status.frames_per_second:,.0f}", "frames a second"


def _time(status: Status) -> dict[str, object]:
    usage = status.usage
    shares = [(cause, usage.labels[cause], share) for cause, share in usage.device_shares.items()]
    return {
        "shares": [each for each in shares if each[-1] >= LEAST_SHARE_SHOWN],
        "overview": overview(status),
        "close_ups": close_ups(status),
        "slots": slot_rows(status),
    }


def _training(status: Status) -> dict[str, object]:
    schedule, accounts, evaluations = status.schedule, status.accounts, status.evaluations
    count = len(schedule)

    def measured(name: str) -> list[tuple[float, float]]:
        return [(each["iteration"], each[name]) for each in evaluations]

    def planned(name: str) -> list[Series]:
        """In steps, with what is still to come in a fainter line."""
        steps = [(row.iteration + edge, getattr(row, name)) for row in schedule for edge in (0, 1)]
        done = 2 * status.iteration
        return [Series("", steps[:done]), Series("to come", steps[done:], "planned")]

    objectives = [
        Series("training", [(each["iteration"] + 1, each["objective"]) for each in accounts]),
        Series("dev", measured("objective"), "second", dotted=True),
    ]
    charts = [
        chart("Objective", objectives, count),
        chart(
            f"Dev {status.dev_measure}", [Series("", measured("wer"), "second", dotted=True)], count, unit="%"
        ),
        chart("Jobs", planned("jobs"), count, least_step=1),
        chart("Learning rate", planned("learning_rate"), count),
    ]
    # Thinned apart, or the rare WERs would be lost among the objectives.
    listed = {
        each["iteration"]: each
        for kind in (evaluations, with_wer(evaluations))
        for each in kind[:: -max(1, len(kind) // _MOST_ROWS)]
    }
    checkpoints = [
        (
            each["iteration"],
            *("" if each[name] is None else f"{each[name]:.4g}" for name in ("wer", "objective")),
        )
        for _, each in sorted(listed.items())
    ]
    notes = [
        f"The dev {name} is from {found}."
        for name, figure in (("objective", "objective"), (status.dev_measure, "wer"))
        if evaluations and (found := basis(evaluations[-1], figure))
    ]
    return {"charts": charts, "notes": notes, "checkpoints": checkpoints}


def _setup(status: Status) -> dict[str, dict[str, str]]:
    options, machine = status.run.options, status.environment
    unused = unused_by(options["objective"]) if options.get("objective") in OBJECTIVES else set()
    settings = {name: value for name, value in options.items() if name not in unused}
    gpus = list(machine.get("gpus", {}).values())
    hardware = {
        **{name: machine.get(name) for name in ("host", "platform", "cpu", "cores")},
        "gpus": ", ".join(f"{gpus.count(model)} x {model}" for model in dict.fromkeys(gpus)) or None,
        "slots on": sorted({slot["host"] for slot in status.slots if slot["host"]}),
    }
    parts = {"Options": settings, "Versions": machine.get("versions", {}), "Hardware": hardware}
    return {
        title: {name: show(value) for name, value in values.items() if value not in (None, [])}
        for title, values in parts.items()
    }
