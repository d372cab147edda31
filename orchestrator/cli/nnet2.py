"""`korch nnet2`: Kaldi's train_multisplice_accel2.sh, as a way into the workflow."""

from typing import NoReturn

from orchestrator.base.console import say, warn

USAGE = """usage: korch nnet2 [--OPTION VALUE]... DATA LANG ALI EXP

Takes the place of Kaldi's train_multisplice_accel2.sh, with its options, and leaves EXP/final.mdl.
Run it again, without --stage, to carry on. `korch plan nnet2 ...` shows what it would do.

  --script sre10                   follow sid/nnet2's script: sliding CMVN, and no scale before the softmax
  --graph DIR --test DATA[,DATA]   also decode and score, with DIR/HCLG.fst
  --init-model FILE                start from an nnet2 final.mdl; with --num-epochs 0, only decode it
  --gpus N, --cores N              use no more than these (default: all)
  --profile DIR                    a Snakemake profile

Any other option of korch works too, such as --seed 1 or --num-jobs-step 2. See docs/kaldi.md."""


def main(arguments: list[str]) -> int:
    if arguments and not {"-h", "--help"} & set(arguments):
        _become_snakemake(arguments)
    print(USAGE)
    return 0 if arguments else 2


def _become_snakemake(arguments: list[str]) -> NoReturn:
    from orchestrator.cli.forecast import Forecast
    from orchestrator.cli.kaldi_script import read_script_call

    call = read_script_call(arguments)
    for note in call.notes:
        say(f"note: {note}")
    # With a profile, the slots are not this machine's.
    if not call.machine.profile:
        forecast = Forecast(call.options, call.machine.cores, call.machine.gpus)
        for advice in forecast.advise(forecast.slots_here):
            warn(
                advice.text
                + (f" The line to type:\n  {call.command(advice.changes)}" if advice.changes else "")
            )

    call.machine.become_snakemake(call.values)
