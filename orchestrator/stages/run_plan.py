"""The steps of a run, and what the driver tells its jobs."""

import os
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from orchestrator.base import latency
from orchestrator.base.files import read_record, write_record
from orchestrator.cluster.ledger import Ledger
from orchestrator.experiment.checkpoints import Checkpoints
from orchestrator.experiment.last_run import FORMAT_VERSION
from orchestrator.experiment.paths import Experiment
from orchestrator.experiment.stamps import Stamps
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
    return list(OBJECTIVES[options.objective].steps(steps, options, outline))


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


def await_inputs(experiment: Experiment, name: str) -> None:
    """Waits until what earlier steps wrote on other hosts can be seen on this one."""
    if latency.VARIABLE not in os.environ:
        return
    latency.await_file(experiment.run_plan)
    steps = RunPlan.read(experiment).steps
    stamps = Stamps(experiment)
    earlier = list(steps[name].after)
    for each in earlier:
        earlier += [step for step in steps[each].after if step not in earlier]
        # Blocks and shards further back have no stamp if their work was cut up differently.
        if (steps[each].is_block or steps[each].part_of) and each not in steps[name].after:
            continue
        latency.await_file(stamps.path(each))
        for product in stamps.products(each):
            latency.await_file(product)
        if (stamp := stamps.read(each)) and "end" in stamp.notes:
            _await_checkpoint(experiment.checkpoints, stamp.notes["end"])


def _await_checkpoint(checkpoints: Checkpoints, iteration: int) -> None:
    """If it stays away it has been lost since, and training goes back to an earlier one."""
    latency.eventually(lambda: max(checkpoints.kept(), default=0) >= iteration, checkpoints.model(iteration))
