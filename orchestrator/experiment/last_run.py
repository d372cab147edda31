"""What the driver of the latest run has told its jobs, and what its failed jobs have told the driver."""

from pathlib import Path
from typing import Any

from orchestrator.base.files import read_record_or_empty, write_text
from orchestrator.experiment.paths import Experiment

FORMAT_VERSION = 1
# The exit code of a job that has reported its failure, so that a report which is late is waited for.
EXIT_REPORTED = 3


def stored_plan(experiment: Experiment) -> dict[str, Any]:
    """The fields of its `RunPlan`. Empty if it has none."""
    return read_record_or_empty(experiment.run_plan, FORMAT_VERSION)


def failure_file(experiment: Experiment, step: str) -> Path:
    return experiment.stamps / f"{step}.error"


def report_failure(experiment: Experiment, step: str, message: str) -> None:
    write_text(failure_file(experiment, step), message)


def read_failures(experiment: Experiment) -> list[str]:
    return list(dict.fromkeys(path.read_text(errors="replace") for path in _failure_files(experiment)))


def clear_failures(experiment: Experiment) -> None:
    for path in _failure_files(experiment):
        path.unlink()


def _failure_files(experiment: Experiment) -> list[Path]:
    return sorted(experiment.stamps.glob("*.error"))
