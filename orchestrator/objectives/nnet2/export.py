"""The final model as `final.mdl`, with the files that Kaldi's decoding scripts look for beside it."""

from pathlib import Path

from orchestrator.base.console import say
from orchestrator.base.files import atomic_writer, write_text
from orchestrator.corpus.cmvn_opts import CMVN_OPTS, PER_UTTERANCE, format_cmvn_opts
from orchestrator.experiment.model_file import read_model
from orchestrator.experiment.paths import Experiment
from orchestrator.kaldi.nnet2 import Nnet2, write_nnet2
from orchestrator.kaldi.transitions import read_transition_model
from orchestrator.objectives.nnet2 import Nnet2Options
from orchestrator.objectives.nnet2.egs import TRANSITIONS
from orchestrator.objectives.nnet2.weights import reordered
from orchestrator.optimizers import NaturalSgdOptions
from orchestrator.options import Options


def preconditioning_of(options: Options) -> dict[str, int | float]:
    own = NaturalSgdOptions.of(options)
    return {
        "RankIn": own.precondition_rank_in,
        "RankOut": own.precondition_rank_out,
        "UpdatePeriod": own.update_period,
        "NumSamplesHistory": own.num_samples_history,
        "Alpha": own.alpha,
        "MaxChangePerSample": own.max_change_per_sample,
    }


def write_kaldi_model(experiment: Experiment, egs: Path, options: Options) -> None:
    model = read_model(experiment.final)
    shape = model.fields["network"]
    transitions = read_transition_model(egs / TRANSITIONS)
    nnet2 = Nnet2(transitions, shape, reordered(shape, model.tensors, for_kaldi=True))
    rate = options.final_effective_lrate * options.num_jobs_final
    write_nnet2(experiment.kaldi_model, nnet2, rate, preconditioning_of(options))
    write_text(
        experiment.root / CMVN_OPTS, f"{format_cmvn_opts(options.cmvn, Nnet2Options.of(options).norm_vars)}\n"
    )


def export_nnet2(experiment: Experiment, options: Options) -> list[Path]:
    ali, _ = Nnet2Options.of(options).kaldi_dirs()
    write_kaldi_model(experiment, experiment.egs, options)
    cmvn_opts = experiment.root / CMVN_OPTS
    if options.cmvn == "utterance":
        say(
            f"Kaldi's scripts take the speaker's mean, so they stop at {PER_UTTERANCE} in {cmvn_opts}. "
            "To decode with them, make each utterance its own speaker, and leave that word out of a copy."
        )
    elif options.cmvn == "sliding":
        say(f"To feed the model in Kaldi, use `apply-cmvn-sliding $(cat {cmvn_opts})`, as sid/'s scripts do.")
    written = [experiment.kaldi_model, cmvn_opts]
    for name in ("tree", "phones.txt"):
        if (ali / name).exists():
            with atomic_writer(experiment.root / name) as stream:
                stream.write((ali / name).read_bytes())
            written.append(experiment.root / name)
    return written
