"""A Kaldi recipe's directory with a little of AN4's chain egs."""

import shutil
from contextlib import chdir
from itertools import islice

from orchestrator.cli.chain import prepare
from orchestrator.kaldi.nnet3.cegs import read_entries
from orchestrator.recipe.resolve import resolve_options
from orchestrator.staleness.run import Run
from tests.workflow.in_process import carry_out

TDNN = "kaldi-chain-an4/exp/chain/tdnn"
# 4 iterations of 1 or 2 jobs.
TINY = {
    "dir": "exp/chain",
    "chain.xent-regularize": 0.1,
    "chain.leaky-hmm-coefficient": 0.1,
    "trainer.num-epochs": 1,
    "trainer.num-chunk-per-minibatch": "8,4",
    "trainer.optimization.num-jobs-initial": 1,
    "trainer.optimization.num-jobs-final": 2,
    "trainer.optimization.initial-effective-lrate": 0.002,
    "trainer.optimization.final-effective-lrate": 0.001,
    "use-gpu": "no",
    "wer-every": 0,
    "precision": "fp32",
}


def write_egs(entries, path):
    path.write_bytes(
        b"".join(f"{each.key} ".encode() + each.content + b"</Nnet3ChainEg> " for each in entries)
    )


def bring(tdnn, directory, archives=2, chunks=20, held_out=6):
    """What Kaldi's stages before 0 leave, with only the first chunks of each archive."""
    shutil.copytree(tdnn / "egs/info", directory / "egs/info", copy_function=shutil.copyfile)
    (directory / "egs/info").chmod(0o755)
    (directory / "egs/info/num_archives").write_text(f"{archives}\n")
    for name in ("0.mdl", "den.fst", "tree", "egs/cmvn_opts"):
        shutil.copyfile(tdnn / name, directory / name)
    sizes = dict.fromkeys(["combine.cegs", "train_diagnostic.cegs", "valid_diagnostic.cegs"], held_out)
    for name, size in (sizes | {f"cegs.{number + 1}.ark": chunks for number in range(archives)}).items():
        write_egs(islice(read_entries(tdnn / "egs" / name), size), directory / "egs" / name)


def arguments(changes=()):
    return [f"--{name}={value}" for name, value in (TINY | dict(changes)).items() if value is not None]


def train(directory, changes=()):
    """`korch chain`, in this process. Returns the names of the steps that ran."""
    with chdir(directory):
        return carry_out(Run(resolve_options(prepare(arguments(changes))[1]), 1))
