"""A step of a run, and what its work is given.

The file of each stage lists its steps and has their work. Work imports what it needs late, since a job's
process runs one step, and most are over within a second.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from orchestrator.corpus.data_dir import split_words
from orchestrator.corpus.table import read_table
from orchestrator.experiment.live_slots import LiveSlots
from orchestrator.experiment.paths import DEV, TRAIN, Experiment
from orchestrator.options import STAGES, Options, Stage
from orchestrator.slots.timesheet import Timesheet

if TYPE_CHECKING:
    from orchestrator.slots.pool import Pool
    from orchestrator.stages.run_plan import RunPlan


class Position(NamedTuple):
    """A place in a run, as `stage=` names it. Positions compare in the order in which a run passes them."""

    rank: int
    iteration: int = 0

    @property
    def stage(self) -> Stage:
        return STAGES[self.rank]


def position(stage: Stage | int) -> Position:
    if isinstance(stage, str):
        return Position(STAGES.index(stage))
    # Kaldi's numbers: the egs are -3, and the first network is -2.
    if stage < -2:
        return position("egs" if stage == -3 else "data")
    return Position(STAGES.index("train"), max(stage, 0))


TRAINING_START = position("train")


@dataclass(frozen=True)
class Step:
    name: str
    stage: Stage
    work: Callable[["Context"], list[Path]]
    """Returns the files that it wrote."""
    facts: Sequence[str] = ()
    """All that the result depends on, also by way of earlier steps."""
    after: Sequence[str] = ()
    follows: Sequence[str] = ()
    """Steps that may not give the same bits twice, so that this one is redone whenever they are."""
    reads: Sequence[str] = ()
    """The facts whose own files it opens. It stops if they are no longer as the run found them."""
    outputs: Sequence[Path] = ()
    """The files that a user's rule can name. The work always writes them."""
    places: Sequence[Path] = ()
    """The files and folders that it writes, of those that not every run has."""
    set: str = ""
    part: int = 0
    parts: int = 1
    """The work of a set, or the training, is cut into this many parts."""
    part_of: str | None = None
    """The only step that reads the result. While that one stands, its work may be cut into other parts."""
    on_slots: bool = False
    light: bool = False
    """It takes a second or two, which is less than a trip through a cluster's queue."""

    @property
    def is_block(self) -> bool:
        return self.stage == "train" and self.on_slots


@dataclass(frozen=True)
class Outline:
    """What the list of steps takes from the corpus."""

    sizes: dict[str, int] = field(default_factory=lambda: {TRAIN: 1, DEV: 1})
    """The number of utterances, by set."""
    searches: dict[str, int] = field(default_factory=dict)
    """The number of jobs that a set's search is cut into."""
    guesses: bool = False
    """Whether there are words to find pronunciations for."""

    def scored(self, options: Options) -> list[str]:
        return [name for name in self.sizes if name != TRAIN and options.decodes]


class Context:
    def __init__(self, experiment: Experiment, plan: "RunPlan", name: str, threads: int = 1) -> None:
        self.experiment, self.plan, self.options, self._threads = experiment, plan, plan.options, threads
        self.step = plan.steps[name]
        self.notes: dict[str, Any] = {}
        """For the step's stamp."""

    def text(self, name: str) -> dict[str, tuple[str, ...]]:
        return read_table(self.experiment.data(name) / "text", split_words)

    @cached_property
    def timesheet(self) -> Timesheet:
        return Timesheet(LiveSlots(self.experiment).post)

    def pool(self, max_jobs: int, *, announce: bool = False, min_jobs: int = 1) -> "Pool":
        from orchestrator.slots.pool import SlotRequest
        from orchestrator.stages.pools import open_pool

        request = SlotRequest(
            gpus=self.plan.gpus,
            cpus=self._threads,
            label=str(self.experiment.root.resolve()),
            max_jobs=max_jobs,
            min_jobs=min_jobs,
            announce=announce,
            **self.options.model_dump(include={"use_gpu", "jobs_per_gpu", "hang_timeout"}),
        )
        return open_pool(self.experiment, self.step.name, request, self.plan.ledger, self.timesheet)
