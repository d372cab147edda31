"""`report.html`: an experiment's results, schedule and options on one self-contained page."""

import csv
from collections.abc import Iterable, Sequence
from html import escape
from statistics import fmean

from orchestrator.evaluation.history import History
from orchestrator.experiment import Experiment
from orchestrator.files import write_text
from orchestrator.options import Options, show
from orchestrator.records import read_records

_MOST_ROWS = 40
_STYLE = (
    "body{font:16px/1.5 system-ui,sans-serif;max-width:50rem;margin:auto;padding:1rem}"
    "table{border-collapse:collapse}"
    "td,th{text-align:left;padding:.2rem .8rem;border-bottom:1px solid #ccc;overflow-wrap:anywhere}"
)


def write_report(experiment: Experiment, options: Options, sets: Sequence[str]) -> None:
    results = [(name, experiment.wer(name).read_text().splitlines()[0]) for name in sets]
    settings = [(name, show(value)) for name, value in options.model_dump(mode="json").items()]
    title = escape(experiment.root.resolve().name)
    write_text(
        experiment.report,
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>{title}</title>'
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style><h1>{title}</h1>\n'
        + _table("Word error rates", ("set", "result"), results)
        + _table("Training", ("iteration", "jobs", "rate", "objective"), _training(experiment))
        + _table("Checkpoints on the dev set", ("iterations", "WER", "objective"), _checkpoints(experiment))
        + _table("Options", ("option", "value"), (row for row in settings if row[1] not in ("None", "")))
        + "</html>\n",
    )


def _training(experiment: Experiment) -> Iterable[Sequence[object]]:
    schedule = list(csv.DictReader(experiment.schedule.read_text().splitlines(), delimiter="\t"))
    # A job that has run again counts by its last record.
    latest = {(each["iteration"], each["job"]): each["objective"] for each in read_records(experiment.jobs)}
    for row in reversed(schedule[:: -max(1, len(schedule) // _MOST_ROWS)]):
        iteration, jobs, rate = int(row["iteration"]), int(row["jobs"]), float(row["learning_rate"])
        values = [latest.get((iteration, job)) for job in range(1, jobs + 1)]
        known = [value for value in values if value is not None]
        yield iteration, jobs, f"{rate:.3g}", f"{fmean(known):.4f}" if known else ""


def _checkpoints(experiment: Experiment) -> Iterable[Sequence[object]]:
    records = History(experiment).comparable()
    for each in reversed(records[:: -max(1, len(records) // _MOST_ROWS)]):
        yield (
            each["iteration"],
            *("" if each[name] is None else f"{each[name]:.4g}" for name in ("wer", "objective")),
        )


def _table(heading: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>\n"

    body = "".join(line("td", row) for row in rows)
    return f"<h2>{heading}</h2><table>\n{line('th', columns)}{body}</table>\n"
