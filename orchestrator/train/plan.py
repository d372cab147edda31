"""The schedule that the options give for some data, and how the network grows along it."""

from dataclasses import dataclass

from orchestrator.base.wording import counted, counted_span
from orchestrator.egs.index import StoredEgs
from orchestrator.errors import KorchError
from orchestrator.experiment.checkpoints import late_models
from orchestrator.experiment.paths import DEV, TRAIN, Experiment
from orchestrator.options import Options
from orchestrator.train.schedule import Iteration, count_iterations, count_pieces, iteration_at, make_schedule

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
    new_layers: range = range(0)
    """The iterations that each add a hidden layer to the first."""
    mix_up: tuple[int, int] = 0, 0
    """From which iteration on the softmax has how many units."""
    least_model_bytes: int = 0
    """Of the grown network, which the first checkpoint does not show."""

    @property
    def grows(self) -> bool:
        return bool(self.new_layers or self.mix_up[1])

    @property
    def most_jobs(self) -> int:
        return max((row.jobs for row in self.schedule), default=1)

    def size(self, iteration: int) -> dict[str, int]:
        """For `Network.grown`."""
        layers = 1 + sum(added <= iteration for added in self.new_layers)
        return {"layers": layers, "mix_up": self.mix_up[1] if iteration >= self.mix_up[0] else 0}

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
        return preserved + len(self.late) + 2 + 2 * self.most_jobs + _HELD_FOR_EVALUATION


def plan_training(experiment: Experiment, options: Options) -> TrainingPlan:
    egs = StoredEgs(experiment.egs, TRAIN)
    held_out = 0 if options.dev else StoredEgs(experiment.egs, DEV).count_frames()
    return plan_for(options, Amounts(len(egs), egs.count_frames(), held_out))


def plan_for(options: Options, amounts: Amounts) -> TrainingPlan:
    if not options.num_epochs:
        return TrainingPlan(amounts.frames, 1, [], range(1))
    return _PLANNERS[options.objective](options, amounts)


def _plan_utterances(options: Options, amounts: Amounts) -> TrainingPlan:
    pieces = count_pieces(options, amounts.frames, amounts.utterances)
    schedule = make_schedule(options, pieces)
    short = pieces > amounts.frames // options.samples_per_iter + 1
    shortfall = f"the data suffices for {options.num_jobs_final} jobs" if short else ""
    late = late_models(len(schedule), options.max_models_combine)
    return TrainingPlan(amounts.frames, pieces, schedule, late, shortfall)


def _plan_nnet2(options: Options, amounts: Amounts) -> TrainingPlan:
    """That of train_multisplice_accel2.sh. Where the script would stop, pieces are made smaller."""
    layers, period = 0 if options.init_model else options.num_hidden_layers, options.add_layers_period
    asked = _kaldi_pieces(options, amounts.frames + amounts.held_out_frames)
    pieces = max(asked, options.num_jobs_final)
    shortfall = f"the data suffices for {options.num_jobs_final} jobs" if pieces > asked else ""
    while True:
        iterations = count_iterations(options, pieces)
        halfway = iteration_at(options, 0.5, iterations)
        if layers * period < halfway < iterations - 1 or pieces * options.shared_labels > amounts.frames:
            break
        pieces += 1
        shortfall = "the network is whole before half of the data has been seen"
    if pieces * options.shared_labels > amounts.frames:
        raise KorchError(
            f"{amounts.frames:,} aligned frames cannot be cut into the {pieces:,} pieces or more that "
            "an epoch needs. Add data, raise num_epochs and samples_per_iter, or lower num_jobs_final."
        )
    new_layers = range(period, layers * period, period)
    schedule = make_schedule(options, pieces, {0, *new_layers})
    combined = max(options.max_models_combine, pieces // options.num_jobs_final)
    combined = max(1, min(combined, (iterations - halfway - 1) * 2 // 3))
    return TrainingPlan(
        amounts.frames,
        pieces,
        schedule,
        range(iterations - combined + 1, iterations + 1),
        shortfall,
        new_layers,
        (halfway + 1, options.mix_up),
        4 * options.pnorm_output_dim * (len(new_layers) * options.pnorm_input_dim + options.mix_up),
    )


def _kaldi_pieces(options: Options, frames: int) -> int:
    """As get_egs2.sh: archives, times the labels of an example. With one archive, examples get shorter."""
    needed = frames // options.samples_per_iter + 1
    return (
        needed
        if needed <= options.frames_per_eg
        else -(-needed // options.frames_per_eg) * options.frames_per_eg
    )


_PLANNERS = {"ctc": _plan_utterances, "ce": _plan_nnet2, "lfmmi": _plan_utterances}
