"""The steps of a run, and what the driver tells its jobs."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from orchestrator.base.files import read_record, write_record
from orchestrator.cluster.ledger import Ledger
from orchestrator.errors import KorchError
from orchestrator.experiment.last_run import FORMAT_VERSION
from orchestrator.experiment.paths import Experiment
from orchestrator.features.config import FeatureConfig
from orchestrator.options import Options
from orchestrator.registry import OBJECTIVES
from orchestrator.stages import data, decode, egs, features, graph, report, train
from orchestrator.stages.step import Outline, Step
from orchestrator.units import Spelling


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
        write_record(experiment.run_plan, FORMAT_VERSION, fields)

    @staticmethod
    def read(experiment: Experiment) -> "RunPlan":
        fields = read_record(experiment.run_plan, FORMAT_VERSION)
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
