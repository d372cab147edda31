"""The schedule that the options give for an experiment's egs."""

from dataclasses import dataclass

from orchestrator.egs.index import read_egs
from orchestrator.experiment import TRAIN, Experiment
from orchestrator.options import Options
from orchestrator.schedule import Iteration, count_pieces, make_schedule
from orchestrator.train.shelf import late_models


@dataclass(frozen=True)
class TrainingPlan:
    frames: int
    pieces_per_epoch: int
    schedule: list[Iteration]
    late: range

    def describe(self, options: Options) -> str:
        piece = self.frames // self.pieces_per_epoch
        text = (
            f"{len(self.schedule):,} iterations of {self.schedule[0].jobs} to {self.schedule[-1].jobs} jobs, "
            f"each job on about {piece:,} frames"
        )
        if self.pieces_per_epoch > self.frames // options.samples_per_iter + 1:
            text += (
                f": less than samples_per_iter, so that the data suffices for {options.num_jobs_final} jobs"
            )
        return text

    def most_models_on_disk(self, preserve_model_interval: int) -> int:
        preserved = len(self.schedule) // preserve_model_interval + 1
        # An iteration's jobs can finish while those of the one before are still being removed.
        return preserved + len(self.late) + 2 + 2 * self.schedule[-1].jobs


def plan_training(experiment: Experiment, options: Options) -> TrainingPlan:
    egs = read_egs(experiment.egs, TRAIN)
    frames = int(egs.frames.sum())
    pieces = count_pieces(options, frames, len(egs.frames))
    schedule = make_schedule(options, pieces)
    return TrainingPlan(frames, pieces, schedule, late_models(len(schedule), options.max_models_combine))
