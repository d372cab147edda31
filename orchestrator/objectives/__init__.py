"""What training maximises, and all that follows from that choice. The stages reach it by the registry."""

import pkgutil
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from orchestrator.experiment.paths import Experiment
from orchestrator.options import Options, Part, Section
from orchestrator.options.core import SpeechOptions, StepOptions

if TYPE_CHECKING:
    from orchestrator.slots.pool import Pool
    from orchestrator.train.criterion import Criterion
    from orchestrator.train.plan import Amounts, TrainingPlan

Description = Mapping[str, Any]


class Objective(Part):
    """The driver's side. As it stands, it trains on transcripts, with a blank besides their units.

    Methods import what they need, since most jobs call none of them.
    """

    sections: tuple[type[Section], ...] = SpeechOptions, StepOptions
    module: str
    """The `Criterion`, which is the worker's side, as `module:Class`."""
    has_kernel = False
    """Whether that has one, so that a GPU without it is slower than it should be."""

    @cached_property
    def criterion(self) -> "Criterion":
        made: Criterion = pkgutil.resolve_name(self.module)()
        return made

    def output_dim(self, description: Description) -> int:
        return len(self.output_names(description))

    def output_names(self, description: Description) -> list[str]:
        """Fine-tuning keeps the outputs whose names both models have."""
        return ["", *description["units"]]

    def decodes(self, options: Options) -> bool:
        return True

    def amounts(self, experiment: Experiment, options: Options) -> "Amounts":
        """Of the examples, once they are made."""
        from orchestrator.train.plan import stored_amounts

        return stored_amounts(experiment, options)

    def plan(self, options: Options, amounts: "Amounts") -> "TrainingPlan":
        from orchestrator.train.plan import plan_utterances

        return plan_utterances(options, amounts)

    def combine(
        self, experiment: Experiment, options: Options, late: range, pool: "Pool", features: Description
    ) -> None:
        """Writes the final model, from the `late` checkpoints."""
        from orchestrator.train.combine import best_mean

        best_mean(experiment, options, late, pool, features)
