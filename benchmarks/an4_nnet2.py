"""A Kaldi recipe's directory for AN4, in which Kaldi and korch both train, and Kaldi judges their models."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import kaldi_environment, shared_data
from orchestrator.cli.flags import as_flags
from orchestrator.corpus.table import read_table
from orchestrator.experiment.model_file import read_model
from orchestrator.kaldi.nnet2 import Nnet2, write_nnet2
from orchestrator.kaldi.transitions import read_transition_model
from orchestrator.objectives.nnet2.export import preconditioning_of
from orchestrator.objectives.nnet2.weights import reordered
from orchestrator.options import Options
from tests.kaldi.archives import read_matrices

ALI = "exp/tri3_ali"
ALIGNMENTS = f"'ark:gunzip -c {ALI}/ali.*.gz |'"
SRE10_NETWORK = {
    "splice_indexes": "layer0/-2:-1:0:1:2 layer1/-1:2 layer3/-3:3 layer4/-7:2",
    "num_hidden_layers": 6,
    "pnorm_input_dim": 3500,
    "pnorm_output_dim": 350,
    "minibatch_size": 512,
}


def features(name: str, listing: str = "feats.scp") -> str:
    data = f"data/{name}"
    return f"apply-cmvn --utt2spk=ark:{data}/utt2spk scp:{data}/cmvn.scp scp:{data}/{listing} ark:- |"


def korch_arguments(settings: dict[str, Any], exp: str) -> list[str]:
    flags = as_flags({"feat_type": "raw", "dev": "data/dev", "wer_every": 0, "use_gpu": "no", **settings})
    return [*flags, "data/train", "data/lang", ALI, exp]


class Recipe:
    """It becomes the working directory. `data/dev` has three of AN4's training speakers."""

    def __init__(self, directory: Path) -> None:
        an4, self.environment = shared_data() / "kaldi-an4", kaldi_environment()
        source = an4 / "data/train_hires"
        os.chdir(directory)
        speakers = read_table(source / "utt2spk", str)
        held_out = sorted(set(speakers.values()))[12::25]
        for name in ("train", "dev"):
            Path("data", name).mkdir(parents=True)
            for file in ("text", "utt2spk", "feats.scp", "cmvn.scp"):
                table = read_table(source / file, lambda value: value.replace("data/", f"{an4}/data/"))
                own = [key for key in table if (speakers.get(key, key) in held_out) == (name == "dev")]
                Path("data", name, file).write_text("".join(f"{key} {table[key]}\n" for key in own))
        Path("exp").mkdir()
        for name in (ALI, "data/lang"):
            Path(name).symlink_to(an4 / name)
        listing = self.run(f"ali-to-pdf {ALI}/final.mdl {ALIGNMENTS} ark,t:-").splitlines()
        self.pdfs = {key: np.array(pdfs, int) for key, *pdfs in map(str.split, listing)}

    def run(self, line: str) -> str:
        """What a line of Kaldi's programs prints."""
        command = ["bash", "-o", "pipefail", "-c", line]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        # A program may stop reading once it has all that it needs.
        if done.returncode not in (0, 128 + signal.SIGPIPE):
            sys.exit(f"{line} failed:\n{done.stderr[-3000:]}")
        return done.stdout

    def blas_kernel(self) -> str:
        """OpenBLAS picks the widest that the CPU has, as nothing in the environment holds it back."""
        said = self.run("OPENBLAS_VERBOSE=2 nnet-am-info --help 2>&1").splitlines()
        return next((line.removeprefix("Core: ") for line in said if line.startswith("Core: ")), "unknown")

    def export(self, checkpoint: Path, options: Options, rate: float = 0.0) -> Path:
        model, path = read_model(checkpoint), checkpoint.with_suffix(".mdl")
        shape, transitions = model.fields["network"], read_transition_model(Path(ALI, "final.mdl"))
        tensors = reordered(shape, model.tensors, for_kaldi=True)
        write_nnet2(path, Nnet2(transitions, shape, tensors), rate, preconditioning_of(options))
        return path

    def held_out_objective(self, model: Path | str) -> float:
        """The mean log-probability of the labels of `data/dev`."""
        self.run(f"nnet-am-compute --apply-log=true {model} 'ark:{features('dev')}' ark:posteriors.ark")
        scores = [
            rows[np.arange(len(rows)), self.pdfs[key]] for key, rows in read_matrices(Path("posteriors.ark"))
        ]
        return float(np.concatenate(scores).mean(dtype=np.float64))
