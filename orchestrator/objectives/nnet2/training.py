"""nnet2 in the driver: the script's schedule, and its final combination."""

from collections.abc import Sequence
from pathlib import Path

from orchestrator.base.console import say
from orchestrator.errors import KorchError
from orchestrator.experiment.model_file import read_model, write_model
from orchestrator.experiment.paths import DEV, TRAIN, Experiment
from orchestrator.objectives.nnet2 import Nnet2Options, PnormOptions
from orchestrator.options import Options
from orchestrator.slots.pool import Job, Pool
from orchestrator.train.combine import validation
from orchestrator.train.plan import Amounts, TrainingPlan
from orchestrator.train.schedule import count_iterations, iteration_at, make_schedule
from orchestrator.train.tasks import ExamplesTask


def plan_nnet2(options: Options, amounts: Amounts) -> TrainingPlan:
    """That of train_multisplice_accel2.sh. Where the script would stop, pieces are made smaller."""
    own, network = Nnet2Options.of(options), PnormOptions.of(options)
    layers, period = 0 if options.init_model else options.num_hidden_layers, network.add_layers_period
    asked = _kaldi_pieces(options, amounts.frames + amounts.held_out_frames)
    pieces = max(asked, options.num_jobs_final)
    shortfall = f"the data suffices for {options.num_jobs_final} jobs" if pieces > asked else ""
    while True:
        iterations = count_iterations(options, pieces)
        halfway = iteration_at(options, 0.5, iterations)
        if layers * period < halfway < iterations - 1 or pieces * own.shared_labels > amounts.frames:
            break
        pieces += 1
        shortfall = "the network is whole before half of the data has been seen"
    if pieces * own.shared_labels > amounts.frames:
        raise KorchError(
            f"{amounts.frames:,} aligned frames cannot be cut into the {pieces:,} pieces or more that "
            "an epoch needs. Add data, raise num_epochs and samples_per_iter, or lower num_jobs_final."
        )
    new_layers = range(period, layers * period, period)
    schedule = make_schedule(options, pieces, {0, *new_layers})
    combined = max(options.max_models_combine, pieces // options.num_jobs_final)
    combined = max(1, min(combined, (iterations - halfway - 1) * 2 // 3))
    growth = {0: {"layers": 1, "mix_up": 0}}
    growth |= {first: {"layers": count, "mix_up": 0} for count, first in enumerate(new_layers, 2)}
    notes = [f"hidden layers are added in iterations {', '.join(map(str, new_layers))}"] if new_layers else []
    if network.mix_up:
        notes.append(f"the softmax is mixed up before iteration {halfway + 1:,}")
        growth[halfway + 1] = {"layers": 1 + len(new_layers), "mix_up": network.mix_up}
    return TrainingPlan(
        amounts.frames,
        pieces,
        schedule,
        range(iterations - combined + 1, iterations + 1),
        shortfall,
        4 * network.pnorm_output_dim * (len(new_layers) * network.pnorm_input_dim + network.mix_up),
        growth,
        notes,
    )


def _kaldi_pieces(options: Options, frames: int) -> int:
    """As get_egs2.sh: archives, times the labels of an example. With one archive, examples get shorter."""
    needed = frames // options.samples_per_iter + 1
    per_eg = Nnet2Options.of(options).frames_per_eg
    return needed if needed <= per_eg else -(-needed // per_eg) * per_eg


class FitTask(ExamplesTask):
    work = "orchestrator.objectives.nnet2.combine:fit_combination"

    models: list[Path]
    dev_features: Path
    output: Path

    def awaited(self) -> Sequence[Path]:
        return self.models


def fitted_sum(experiment: Experiment, options: Options, late: range, pool: Pool) -> None:
    """A weight for each layer of each model, fitted on some training data."""
    checkpoints = experiment.checkpoints
    if options.num_epochs:
        task = FitTask(
            options=options,
            egs=experiment.egs,
            features=experiment.features(TRAIN),
            dev_features=experiment.features(DEV),
            models=list(map(checkpoints.model, late)),
            output=experiment.final,
        )
        (fit,) = pool.run([Job(task.payload(), experiment.logs / "combine.log")])
        origin = f"combines the last {fit.result['models']} of {late[-1]} models"
    else:
        model = read_model(checkpoints.model(0))
        write_model(experiment.final, model.tensors, model.fields, durable=True)
        origin = f"is {options.init_model}"
    (outcome,) = pool.run([validation(experiment, options, experiment.final, "compute_prob_valid.final.log")])
    say(f"{experiment.final} {origin}: dev objective {outcome.result['objective']:.4f}")
