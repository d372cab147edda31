"""`report.html`: an experiment on one page, which has no script and asks nothing of the network."""

import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.base.files import write_text
from orchestrator.base.wording import counted, format_duration
from orchestrator.experiment.history import basis, with_wer
from orchestrator.experiment.paths import DEV, Experiment
from orchestrator.experiment.timings import Record
from orchestrator.monitor.charts import Series, chart
from orchestrator.monitor.markup import Html, join, table, tag
from orchestrator.monitor.status import Standing, Status
from orchestrator.monitor.terminal import format_basis, format_wer, headline, slot_rows
from orchestrator.monitor.timeline import close_ups, overview
from orchestrator.monitor.usage import LEAST_SHARE_SHOWN, percent
from orchestrator.monitor.verdict import HEALTHY, UNKNOWN
from orchestrator.options import Options, show, unused_by
from orchestrator.registry import OBJECTIVES
from orchestrator.slots.stopwatch import COMPUTE

REFRESH_SECONDS = 30

_MOST_ROWS = 40
_UTTERANCES_IN_VIEW = 4
_MOST_WORDS = 200
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def write_report(
    experiment: Experiment, options: Options, sets: Sequence[str], blocks: int = 1, *, queued: bool = False
) -> None:
    """As a run's last step."""
    standing = Standing(
        "finished", options=options.model_dump(mode="json"), sets=sets, blocks=blocks, queued=queued
    )
    write_text(experiment.report, render_report(Status(experiment, standing)))


def render_report(status: Status) -> str:
    name, alive = status.experiment.root.resolve().name, status.standing.state == "alive"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", http_equiv="refresh", content=REFRESH_SECONDS) if alive else None,
        tag("link", rel="icon", href="data:,"),
        tag("title", f"{name}: {status.standing.state}"),
        tag("style", Html(Path(__file__).with_name("report.css").read_text())),
    )
    sections = [
        _top(status, name),
        _time(status) if status.accounts and status.usage.shares else None,
        _training(status) if status.schedule else None,
        *(_errors(status, each) for each in _sets(status)),
        _setup(status),
    ]
    page = tag("html", head, tag("body", tag("main", *sections)), lang="en")
    # A name that is no UTF-8 must not spoil the page.
    return f"<!doctype html>\n{page}\n".encode(errors="replace").decode()


def _sets(status: Status) -> list[str]:
    """The test sets first."""
    return sorted(status.scores, key=lambda name: name == DEV)


def _top(status: Status, name: str) -> Html:
    standing, verdict = status.standing, status.verdict
    mood = {HEALTHY: "good", UNKNOWN: "open"}.get(verdict.cause, "bad")
    finding, stop, remedy = verdict.text.partition(". ")
    return tag(
        "header",
        tag("div.title", tag("h1", name), tag(f"span.state.{standing.state}", headline(status))),
        tag("p.note", time.strftime("As of %F %T %Z", time.localtime(status.time))),
        tag(f"p.reason.{standing.state}", standing.reason) if standing.reason else None,
        tag(f"p.verdict.{mood}", tag("b", finding + stop), remedy),
        tag(
            "div.figures",
            *(tag("div", tag("b", value), tag("span", label)) for value, label in _figures(status)),
        ),
    )


def _figures(status: Status) -> Iterator[tuple[str, str]]:
    usage = status.usage
    for name in _sets(status):
        yield format_wer(status.scores[name]["wer"]), f"WER of {name}"
    if not status.scores and (best := status.best_evaluation):
        yield format_wer(best["wer"]), "best dev WER so far" + format_basis(best, "wer")
    if status.schedule:
        done, planned = status.iteration, len(status.schedule)
        count = f"{done:,}" if done == planned else f"{done:,} / {planned:,}"
        yield (
            count,
            "iterations, stopped early"
            if status.stopped_early
            else f"iterations, {counted(usage.jobs, 'job')}",
        )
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


def _time(status: Status) -> Html:
    usage, labels = status.usage, status.usage.labels
    shares = {cause: share for cause, share in usage.device_shares.items() if share >= LEAST_SHARE_SHOWN}
    bar = [
        tag(f"i.{cause}", style=f"width:{share:.2%}", title=labels[cause]) for cause, share in shares.items()
    ]
    keys = [
        tag("li", tag(f"i.{cause}"), tag("span", labels[cause]), tag("b", f"{share:.1%}"))
        for cause, share in shares.items()
    ]
    estimate = "Some jobs have only their start and end on record, and count as compute throughout."
    by_host = "The timelines go by the host's clock: their compute is the time in steps, host-bound or not."
    header, *rows = slot_rows(status)
    return tag(
        "section",
        tag("h2", "Where the time goes"),
        tag("div.bar", *bar),
        tag("ul.legend", *keys),
        tag("p.note", estimate) if usage.is_estimated else None,
        tag("p.note", by_host) if usage.on_gpus else None,
        tag("h3", "The whole training"),
        overview(status),
        tag("h3", "Job by job"),
        close_ups(status),
        tag("details", tag("summary", "Each slot"), table(header, rows), open="" if len(rows) <= 8 else None),
    )


def _training(status: Status) -> Html:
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
        chart("Dev WER", [Series("", measured("wer"), "second", dotted=True)], count, unit="%"),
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
    listing = table(("iterations", "WER", "objective"), checkpoints)
    notes = [
        f"The dev {name} is from {found}. "
        for name, figure in (("objective", "objective"), ("WER", "wer"))
        if evaluations and (found := basis(evaluations[-1], figure))
    ]
    return tag(
        "section",
        tag("h2", "Training, by iteration"),
        tag("div.charts", *charts),
        tag("p.note", *notes) if notes else None,
        tag("details", tag("summary", "Checkpoints on the dev set"), listing) if checkpoints else None,
    )


def _errors(status: Status, name: str) -> Html:
    scores, path = status.scores[name], status.experiment.wer(name)
    line = path.read_text().partition("\n")[0] if path.exists() else ""
    low, high = scores["interval"]
    facts = f"95% interval {low:.2f} to {high:.2f}; CER {format_wer(scores['cer'])}; "
    facts += f"{scores['wrong_sentences']:,} of {counted(scores['sentences'], 'utterance')} wrong."
    worst = list(map(_utterance, scores["worst"]))
    in_view = 0 if name == DEV and len(status.scores) > 1 else _UTTERANCES_IN_VIEW
    rest = worst[in_view:]
    summary = f"{len(rest)} more" if in_view else "The worst utterances"
    return tag(
        "section",
        tag("h2", f"Errors on {name}"),
        tag("p", tag("code", line)),
        tag(
            "p.note",
            facts,
            " In the worst ones, what was said stands above what was recognised." if worst else None,
        ),
        *worst[:in_view],
        tag("details", tag("summary", summary), *rest) if rest else None,
    )


def _utterance(worst: Record) -> Html:
    words = []
    for said, heard in worst["alignment"][:_MOST_WORDS]:
        kind = (
            "right"
            if said == heard
            else "inserted"
            if not said
            else "deleted"
            if not heard
            else "substituted"
        )
        title = None if kind == "right" else kind
        words.append(
            tag(f"span.word.{kind}", tag("bdi", said or "***"), tag("bdi", heard or "***"), title=title)
        )
    more = len(worst["alignment"]) - _MOST_WORDS
    counts = f"{counted(worst['errors'], 'error')} in {counted(worst['words'], 'word')}"
    return tag(
        "div.utterance",
        tag("p", tag("b", worst["utterance"]), tag("span.note", counts)),
        tag("div.words", *words, tag("span.note", f"and {more:,} more") if more > 0 else None),
    )


def _setup(status: Status) -> Html:
    options, machine = status.standing.options, status.environment
    unused = unused_by(options["objective"]) if options.get("objective") in OBJECTIVES else set()
    settings = {name: value for name, value in options.items() if name not in unused}
    gpus = list(machine.get("gpus", {}).values())
    hardware = {
        **{name: machine.get(name) for name in ("host", "platform", "cpu", "cores")},
        "gpus": ", ".join(f"{gpus.count(model)} x {model}" for model in dict.fromkeys(gpus)) or None,
        "slots on": sorted({slot["host"] for slot in status.slots if slot["host"]}),
    }
    parts = {"Options": settings, "Versions": machine.get("versions", {}), "Hardware": hardware}
    return tag("section", tag("h2", "Set-up"), *(_pairs(title, values) for title, values in parts.items()))


def _pairs(title: str, values: Mapping[str, Any]) -> Html | None:
    pairs = [
        tag("div", tag("dt", name), tag("dd", show(value)))
        for name, value in values.items()
        if value not in (None, [])
    ]
    return join([tag("h3", title), tag("dl", *pairs)]) if pairs else None
