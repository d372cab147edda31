"""Finds the subcommand and imports only that one, so that each starts quickly."""

import importlib
import os
import sys

from orchestrator.base.console import say
from orchestrator.errors import KorchError, explain

# Each is a module of this package, with `main(arguments: list[str]) -> int`.
COMMANDS = {
    "init": "make a working directory with the Snakefile, conf/ and recipes/",
    "check": "read a corpus, count it, and report its problems",
    "plan": "show the schedule, disk, memory and time of a run, with advice",
    "chain": "take the place of Kaldi's steps/nnet3/chain/train.py",
    "nnet2": "take the place of Kaldi's train_multisplice_accel2.sh",
    "status": "show how far a run is, where its time goes, and what to change",
    "run": "run a command as Kaldi's run.pl does, giving each job its own GPU",
    "gpus": "show each GPU, who holds it and who waits for it",
    "score": "give the WER of hypotheses, or test two systems against each other",
    "transcribe": "turn audio into text, with an experiment or an exported model",
    "align": "find when each word of a known transcript is said, and where the text does not fit",
    "export": "write a model that stands alone",
}


def main() -> int:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help"):
        print(_usage())
        return 0
    if command == "--version":
        from importlib.metadata import version

        print("korch", version("kaldi-orchestrator"))
        return 0
    if command not in COMMANDS:
        say(f"error: there is no command {command!r}\n\n{_usage()}")
        return 2
    try:
        return int(importlib.import_module(f"orchestrator.cli.{command}").main(arguments))
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python would try the rest again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (KorchError, OSError) as error:
        say(f"error: {explain(error)}")
        return 1
    except KeyboardInterrupt:
        return 130


def _usage() -> str:
    rows = "\n".join(f"  {name:<10} {summary}" for name, summary in COMMANDS.items())
    return (
        f"usage: korch COMMAND [--help] ...\n\n{rows}\n\n"
        "To train, run `snakemake --cores 64 --resources gpu=2` in a working directory."
    )
