"""What the driver tells its jobs, and what a failed job tells the driver."""

from dataclasses import asdict, dataclass
from pathlib import Path

from orchestrator.experiment import Experiment
from orchestrator.features.config import FeatureConfig
from orchestrator.files import read_record, write_record, write_text
from orchestrator.options import Options
from orchestrator.workflow.steps import Step

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Orders:
    options: Options
    steps: list[Step]
    lexicon: Path
    lm: Path
    feature_config: FeatureConfig
    gpus: int | None

    def write(self, experiment: Experiment) -> None:
        fields: dict[str, object] = {
            "options": self.options.model_dump(mode="json"),
            "steps": [asdict(step) | {"facts": []} for step in self.steps],
            "lexicon": str(self.lexicon),
            "lm": str(self.lm),
            "feature_config": asdict(self.feature_config),
            "gpus": self.gpus,
        }
        write_record(experiment.stamps / "orders.json", FORMAT_VERSION, fields)

    @staticmethod
    def read(experiment: Experiment) -> "Orders":
        fields = read_record(experiment.stamps / "orders.json", FORMAT_VERSION)
        return Orders(
            Options(**fields["options"]),
            [Step(**step) for step in fields["steps"]],
            Path(fields["lexicon"]),
            Path(fields["lm"]),
            FeatureConfig(**fields["feature_config"]),
            fields["gpus"],
        )


def report_failure(experiment: Experiment, step: str, message: str) -> None:
    write_text(experiment.stamps / f"{step}.error", message)


def read_failures(experiment: Experiment) -> list[str]:
    return list(dict.fromkeys(path.read_text(errors="replace") for path in _failure_files(experiment)))


def clear_failures(experiment: Experiment) -> None:
    for path in _failure_files(experiment):
        path.unlink()


def _failure_files(experiment: Experiment) -> list[Path]:
    return sorted(experiment.stamps.glob("*.error"))
