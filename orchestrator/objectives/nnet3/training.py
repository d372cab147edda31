"""nnet3 in the driver: train.py's schedule, its final combination, and the files that it leaves."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.base.console import say
from orchestrator.base.files import atomic_writer, write_text
from orchestrator.errors import KorchError
from orchestrator.experiment.checkpoints import Checkpoints
from orchestrator.experiment.model_file import read_model
from orchestrator.experiment.paths import DEV, Experiment
from orchestrator.kaldi.nnet3.model import read_nnet3
from orchestrator.kaldi.nnet3.weights import with_tensors
from orchestrator.objectives.nnet3 import Nnet3Options
from orchestrator.objectives.nnet3.inputs import FIRST_MODEL, ChainEgs
from orchestrator.objectives.nnet3.logs import write_accuracy_report
from orchestrator.objectives.nnet3.rules import MinibatchSizes
from orchestrator.options import Options
from orchestrator.slots.pool import Job, Pool
from orchestrator.stages import facts
from orchestrator.stages.step import Context, Step
from orchestrator.stages.train import COMBINE
from orchestrator.train.plan import Amounts, TrainingPlan
from orchestrator.train.schedule import make_schedule
from orchestrator.train.tasks import ExamplesTask, ValidateTask

# What decoding needs to know of the features.
_EGS_PROPERTIES = (
    "cmvn_opts",
    "splice_opts",
    "info/final.ie.id",
    "final.mat",
    "global_cmvn.stats",
    "online_cmvn",
)


class CombineTask(ExamplesTask):
    work = "orchestrator.objectives.nnet3.criterion:combine"

    models: list[Path]
    """The newest first."""
    output: Path

    def awaited(self) -> Sequence[Path]:
        return self.models


class DiagnoseTask(ValidateTask):
    work = "orchestrator.objectives.nnet3.criterion:write_diagnostics"


def chain_steps(usual: list[Step], options: Options) -> Iterator[Step]:
    """Those of training alone, and then the files for Kaldi."""
    kept = {step.name: step for step in usual if step.stage in ("train", "combine", "report")}
    model = [Experiment(options.exp).kaldi_model]
    for name, step in kept.items():
        after = [each for each in step.after if each in kept]
        yield replace(step, after=after, reads=[facts.OWN_EXAMPLES] if step.on_slots else [])
        if name == COMBINE:
            files: dict[str, Any] = {"reads": [facts.INIT_MODEL], "outputs": model, "places": model}
            yield Step("export.nnet3", "combine", export, step.facts, [name], [name], light=True, **files)


def plan_chain(options: Options, amounts: Amounts) -> TrainingPlan:
    """An epoch reads each archive once for each frame shift."""
    own = Nnet3Options.of(options)
    pieces = amounts.utterances * own.frame_subsampling_factor
    if options.num_jobs_final > pieces:
        raise KorchError(
            f"num_jobs_final={options.num_jobs_final} is above the {pieces} pieces of an epoch, which are "
            "the archives at each frame shift. Lower it, or make more archives with a lower "
            "--trainer.frames-per-iter."
        )
    largest = MinibatchSizes.parse(own.num_chunk_per_minibatch).most
    schedule = make_schedule(options.model_copy(update={"minibatch_size": largest}), pieces)
    iterations = len(schedule)
    # Models from half of the last epoch, or else as many as may be combined.
    most = options.max_models_combine if own.do_final_combination else 1
    span = min(max(pieces // (2 * options.num_jobs_final) + 1, most), iterations // 2) if most > 1 else 1
    step = max(1, span // most)
    late = range(iterations - max(0, span - 1) // step * step, iterations + 1, step)
    frames = amounts.frames * own.frame_subsampling_factor
    return TrainingPlan(frames, pieces, schedule, late, reported=_reported(iterations))


def _reported(iterations: int) -> list[int]:
    """The models whose objectives chain_dir_info.pl shows."""
    return sorted({int((iterations - 1) * 0.666), iterations - 1})


def combine_chain(experiment: Experiment, options: Options, late: range, pool: Pool) -> None:
    checkpoints = Checkpoints(experiment.models)

    def diagnosis(model: Path) -> Job:
        task = DiagnoseTask(
            options=options, egs=experiment.egs, features=experiment.features(DEV), model=model
        )
        return Job(task.payload(), experiment.logs / f"diagnose.{model.stem}.log")

    task = CombineTask(
        options=options,
        egs=experiment.egs,
        features=experiment.features(DEV),
        models=list(map(checkpoints.model, reversed(late))),
        output=experiment.final,
    )
    # The background evaluator may have passed over those.
    reported = filter(Path.exists, map(checkpoints.model, _reported(late[-1])))
    jobs = [Job(task.payload(), experiment.logs / "combine.log"), *map(diagnosis, reported)]
    combined = {outcome.index: outcome.result for outcome in pool.run(jobs)}[0]["models"]
    (final,) = pool.run([diagnosis(experiment.final)])
    say(
        f"{experiment.final} is the mean of the last {combined} of {late[-1]} models: "
        f"held-out objective {final.result['objective']:.4f}"
    )


def export(context: Context) -> list[Path]:
    """`final.mdl`, and the files that Kaldi's scripts look for beside it."""
    experiment, options = context.experiment, context.options
    own, egs, root = Nnet3Options.of(options), ChainEgs.of(options), experiment.root
    schedule = plan_chain(options, egs.amounts()).schedule
    model = with_tensors(
        read_nnet3(root / FIRST_MODEL), read_model(experiment.final).tensors, schedule[-1].learning_rate
    )
    numbers = {
        "frame_subsampling_factor": own.frame_subsampling_factor,
        "srand": options.seed,
        "num_iters": len(schedule),
    }
    for name, number in numbers.items():
        write_text(root / name, f"{number}\n")
    # They go with their model: an `online_cmvn` that stayed would mislead the next one's decoder.
    sources = filter(Path.is_file, map(egs.directory.joinpath, _EGS_PROPERTIES))
    copies = [shutil.copyfile(source, root / source.name) for source in sources]
    write_accuracy_report(experiment)
    with atomic_writer(experiment.kaldi_model) as stream:
        stream.write(model.encode())
    say(f"{experiment.kaldi_model} is ready for Kaldi's decoders")
    if own.remove_egs and not own.cegs_dir and not (egs.directory / ".nodelete").exists():
        for archive in egs.archives():
            # Recipes spread them over several disks, with links.
            archive.resolve().unlink(missing_ok=True)
            archive.unlink(missing_ok=True)
    return [experiment.kaldi_model, *map(root.joinpath, numbers), *copies]
