"""What the driver tells its jobs, and what a failed job tells the driver."""

from dataclasses import asdict, dataclass
from pathlib import Path

from orchestrator.base.files import read_record, write_record, write_text
from orchestrator.cluster.ledger import Ledger
from orchestrator.experiment.paths import Experiment
from orchestrator.features.config import FeatureConfig
from orchestrator.options import Options
from orchestrator.stages.steps import Step
from orchestrator.units.alphabet import Spelling

FORMAT_VERSION = 1
# The exit code of a job that has reported its failure, so that a report which is late is waited for.
EXIT_REPORTED = 3


@dataclass(frozen=True)
class RunPlan:
    options: Options
    steps: list[Step]
    spelling: Spelling | None
    lm: Path | None
    feature_config: FeatureConfig
    gpus: int | None
    ledger: Ledger | None

    @staticmethod
    def path(experiment: Experiment) -> Path:
        return experiment.stamps / "orders.json"

    def write(self, experiment: Experiment) -> None:
        fields: dict[str, object] = {
            "options": self.options.model_dump(mode="json"),
            "steps": [asdict(step) | {"facts": []} for step in self.steps],
            "spelling": self.spelling and asdict(self.spelling),
            "lm": self.lm and str(self.lm),
            "feature_config": asdict(self.feature_config),
            "gpus": self.gpus,
            "enrolment": self.ledger and asdict(self.ledger),
        }
        write_record(self.path(experiment), FORMAT_VERSION, fields)

    @staticmethod
    def read(experiment: Experiment) -> "RunPlan":
        fields = read_record(RunPlan.path(experiment), FORMAT_VERSION)
        return RunPlan(
            Options(**fields["options"]),
            [Step(**step) for step in fields["steps"]],
            fields["spelling"] and Spelling(**fields["spelling"]),
            fields["lm"] and Path(fields["lm"]),
            FeatureConfig(**fields["feature_config"]),
            fields["gpus"],
            fields["enrolment"] and Ledger.from_fields(fields["enrolment"]),
        )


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
