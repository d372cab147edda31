"""The schedule that the options give for some data, and how the network grows along it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from orchestrator.base.wording import counted, counted_span
from orchestrator.egs.index import StoredEgs
from orchestrator.experiment.checkpoints import late_models
from orchestrator.experiment.paths import DEV, TRAIN, Experiment
from orchestrator.options import Options
from orchestrator.registry import OBJECTIVES
from orchestrator.train.schedule import Iteration, count_pieces, make_schedule

# The best checkpoint, the one being scored, and the next.
_HELD_FOR_EVALUATION = 3


@dataclass(frozen=True)
class Amounts:
    utterances: int
    frames: int
    held_out_frames: int = 0


@dataclass(frozen=True)
class TrainingPlan:
    frames: int
    pieces_per_epoch: int
    schedule: list[Iteration]
    late: range
    shortfall: str = ""
    """Why pieces are smaller than the options ask for."""
    least_model_bytes: int = 0
    """Of the grown network, which the first checkpoint does not show."""
    growth: Mapping[int, dict[str, int]] = field(default_factory=dict)
    """The network's size, for `Network.grown`, from each of these iterations on."""
    notes: Sequence[str] = ()
    """The same, for `korch plan`."""
    reported: Sequence[int] = ()
    """Models that are measured once training is over, so clean-up spares them, as it does the late ones."""

    @property
    def spared(self) -> set[int]:
        return {*self.late, *self.reported}

    @property
    def most_jobs(self) -> int:
        return max((row.jobs for row in self.schedule), default=1)

    def size(self, iteration: int) -> dict[str, int]:
        return next((size for first, size in reversed([*self.growth.items()]) if first <= iteration), {})

    def describe(self) -> str:
        if not self.schedule:
            return "no iterations"
        text = (
            f"{counted(len(self.schedule), 'iteration')} of "
            f"{counted_span(self.schedule[0].jobs, self.schedule[-1].jobs, 'job')}, "
            f"each job on about {self.frames // self.pieces_per_epoch:,} frames"
        )
        return text + (self.shortfall and f": less than samples_per_iter, so that {self.shortfall}")

    def most_models_on_disk(self, preserve_model_interval: int) -> int:
        preserved = len(self.schedule) // preserve_model_interval + 1
        # An iteration's jobs can finish while those of the one before are still being removed.
        return preserved + len(self.spared) + 2 + 2 * self.most_jobs + _HELD_FOR_EVALUATION


def plan_training(experiment: Experiment, options: Options) -> TrainingPlan:
    return plan_for(options, OBJECTIVES[options.objective].amounts(experiment, options))


def stored_amounts(experiment: Experiment, options: Options) -> Amounts:
    egs = StoredEgs(experiment.egs, TRAIN)
    held_out = 0 if options.dev else StoredEgs(experiment.egs, DEV).count_frames()
    return Amounts(len(egs), egs.count_frames(), held_out)


def plan_for(options: Options, amounts: Amounts) -> TrainingPlan:
    if not options.num_epochs:
        return TrainingPlan(amounts.frames, 1, [], range(1))
    return OBJECTIVES[options.objective].plan(options, amounts)


def plan_utterances(options: Options, amounts: Amounts) -> TrainingPlan:
    pieces = count_pieces(options, amounts.frames, amounts.utterances)
    schedule = make_schedule(options, pieces)
    short = pieces > amounts.frames // options.samples_per_iter + 1
    shortfall = f"the data suffices for {options.num_jobs_final} jobs" if short else ""
    late = late_models(len(schedule), options.max_models_combine)
    return TrainingPlan(amounts.frames, pieces, schedule, late, shortfall)
