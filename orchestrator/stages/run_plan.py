"""The steps of a run, what the driver tells its jobs, and what a failed job tells the driver."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from orchestrator.base.files import read_record, write_record, write_text
from orchestrator.cluster.ledger import Ledger
from orchestrator.errors import KorchError
from orchestrator.experiment.paths import Experiment
from orchestrator.features.config import FeatureConfig
from orchestrator.options import Options
from orchestrator.registry import OBJECTIVES
from orchestrator.stages import data, decode, egs, features, graph, report, train
from orchestrator.stages.step import Outline, Step
from orchestrator.units import Spelling

FORMAT_VERSION = 1
# The exit code of a job that has reported its failure, so that a report which is late is waited for.
EXIT_REPORTED = 3


def plan_steps(options: Options, outline: Outline) -> list[Step]:
    """In an order that they can run in."""
    experiment, stages = Experiment(options.exp), (data, features, egs, graph, train, decode, report)
    steps: list[Step] = [step for stage in stages for step in stage.steps(experiment, options, outline)]
    steps = list(OBJECTIVES[options.objective].steps(steps, options, outline))
    if len({step.name for step in steps}) < len(steps):
        names = ", ".join(outline.sizes)
        raise KorchError(f"two of the sets {names} have names that are too alike. Rename one.")
    return steps


@dataclass(frozen=True)
class RunPlan:
    options: Options
    outline: Outline
    spelling: Spelling | None
    lm: Path | None
    feature_config: FeatureConfig
    gpus: int | None
    ledger: Ledger | None
    lists: str = ""
    """The `digest_lists` of the sets, if the data stage is to run."""
    decoding_bytes: int = 0
    """What the checkpoints have to leave free."""

    @cached_property
    def steps(self) -> dict[str, Step]:
        return {step.name: step for step in plan_steps(self.options, self.outline)}

    @staticmethod
    def path(experiment: Experiment) -> Path:
        return experiment.stamps / "orders.json"

    def write(self, experiment: Experiment) -> None:
        fields: dict[str, object] = {
            "options": self.options.model_dump(mode="json"),
            "outline": asdict(self.outline),
            # For `korch status`.
            "steps": [{"name": s.name, "stage": s.stage, "part_of": s.part_of} for s in self.steps.values()],
            "spelling": self.spelling and asdict(self.spelling),
            "lm": self.lm and str(self.lm),
            "feature_config": asdict(self.feature_config),
            "gpus": self.gpus,
            "lists": self.lists,
            "decoding_bytes": self.decoding_bytes,
            "enrolment": self.ledger and asdict(self.ledger),
        }
        write_record(self.path(experiment), FORMAT_VERSION, fields)

    @staticmethod
    def read(experiment: Experiment) -> "RunPlan":
        fields = read_record(RunPlan.path(experiment), FORMAT_VERSION)
        return RunPlan(
            Options(**fields["options"]),
            Outline(**fields["outline"]),
            fields["spelling"] and Spelling(**fields["spelling"]),
            fields["lm"] and Path(fields["lm"]),
            FeatureConfig(**fields["feature_config"]),
            fields["gpus"],
            fields["enrolment"] and Ledger.from_fields(fields["enrolment"]),
            fields["lists"],
            fields["decoding_bytes"],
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
