"""`korch chain`: Kaldi's steps/nnet3/chain/train.py, as a way into the workflow."""

from typing import Any

from orchestrator.base.console import say
from orchestrator.cli.flags import Machine
from orchestrator.errors import KorchError

USAGE = """usage: korch chain --dir DIR [train.py's options]

Takes the place of Kaldi's steps/nnet3/chain/train.py, with its options, and leaves DIR/final.mdl.
From --stage 0 it needs no Kaldi, only 0.mdl, den.fst and the egs.
A stopped run carries on if --stage is left out, or is below 0.

  --stage N                 below 0, make what is outdated from there on; else redo from iteration N
  --gpus N, --cores N       use no more than these (default: all)
  --profile DIR             a Snakemake profile, for a cluster
  --optimizer muon          korch's own optimiser, in place of Kaldi's update

Other options of korch work too, such as --precision fp32. See docs/reference/nnet3.md."""


def main(arguments: list[str]) -> int:
    if arguments and not {"-h", "--help"} & set(arguments):
        machine, values = prepare(arguments)
        machine.become_snakemake(values)
    print(USAGE)
    return 0 if arguments else 2


def prepare(arguments: list[str]) -> tuple[Machine, dict[str, Any]]:
    """Runs the stages before 0, and gives the options for the rest."""
    from orchestrator.cli.chain_script import read_script_call
    from orchestrator.experiment.lock import Ownership
    from orchestrator.experiment.paths import Experiment
    from orchestrator.objectives.nnet3.kaldi_stages import KaldiStages
    from orchestrator.recipe.resolve import resolve_options
    from orchestrator.registry import OBJECTIVES

    call = read_script_call(arguments)
    options = resolve_options(call.values)
    OBJECTIVES[options.objective].check_needs(options)
    experiment, stages = Experiment(options.exp), KaldiStages(call.given)
    # Kaldi's early stages leave a log of that name too.
    taken = [path for path in experiment.occupied(has_corpus=False) if path.name != "nnet_init.log"]
    if taken and not experiment.stamps.exists():
        raise KorchError(
            f"korch did not write {taken[0]}, and would overwrite it. Give a new --dir, or move away "
            + ", ".join(str(path.relative_to(experiment.root)) for path in taken[:4])
            + (" and the other logs of training." if taken[4:] else ".")
        )
    for note in call.notes:
        say(f"note: {note}")
    with Ownership(experiment).own():
        stages.run(retrains="stage" in call.values)
    return call.machine, {**call.values, "remove_egs": call.removes_egs and stages.made_egs()}
