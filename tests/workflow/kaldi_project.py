"""A Kaldi recipe's directory with a little of AN4."""

import shutil
from pathlib import Path

import numpy as np

from orchestrator.cli.flags import as_flags
from orchestrator.cli.kaldi_script import read_script_call
from orchestrator.kaldi.matrix import encode_matrix, write_entry
from orchestrator.staleness.run import Run
from tests.workflow.in_process import carry_out

# 6 iterations of 2 or 3 jobs. Iteration 1 adds a layer, and iteration 4 mixes up.
TINY = {
    "feat_type": "raw",
    "splice_indexes": "layer0/-1:0:1 layer1/-1:2",
    "num_hidden_layers": 2,
    "add_layers_period": 1,
    "pnorm_input_dim": 64,
    "pnorm_output_dim": 16,
    "precondition_rank_out": 8,
    "num_epochs": 4,
    "num_jobs_initial": 2,
    "num_jobs_final": 3,
    "samples_per_iter": 1400,
    "minibatch_size": 256,
    "mix_up": 800,
    "prior_subset_size": 100,
    "precision": "fp32",
    "wer_every": 0,
}


class KaldiProject:
    def __init__(self, an4, directory):
        self.directory = directory
        for name in ("exp/tri3_ali", "exp/tri3/graph", "data/lang"):
            shutil.copytree(an4 / name, directory / name, copy_function=shutil.copyfile)
        for path in directory.rglob("*/"):
            path.chmod(0o755)
        for name, source, step in (("train", "train_hires", 50), ("test", "test_hires", 65)):
            (directory / "data" / name).mkdir()
            for file in ("text", "utt2spk", "feats.scp", "cmvn.scp"):
                lines = (an4 / "data" / source / file).read_text().replace(" data/", f" {an4}/data/")
                chosen = lines.splitlines(keepends=True)[:: 1 if file == "cmvn.scp" else step]
                (directory / "data" / name / file).write_text("".join(chosen))
        self._frames = dict(
            line.split()
            for path in an4.glob("data/*/utt2num_frames")
            for line in path.read_text().splitlines()
        )

    def arguments(self, exp="exp/nnet", **flags):
        chosen = {name: value for name, value in {**TINY, **flags}.items() if value is not None}
        return [*as_flags(chosen), "data/train", "data/lang", "exp/tri3_ali", exp]

    def plan(self, **flags):
        return Run(read_script_call(self.arguments(**flags)).options)

    def run(self, **flags):
        return carry_out(self.plan(**flags))

    def write_ivectors(self, name, seed=0, period=10):
        folder, random = Path(f"exp/ivectors_{name}"), np.random.default_rng(seed)
        folder.mkdir(exist_ok=True)
        (folder / "ivector_period").write_text("10\n")
        with (
            (folder / "ivectors.ark").open("wb") as archive,
            (folder / "ivector_online.scp").open("w") as listing,
        ):
            for key in (line.split()[0] for line in Path(f"data/{name}/text").read_text().splitlines()):
                rows = random.standard_normal((-(-int(self._frames[key]) // period), 3), np.float32)
                listing.write(f"{key} {archive.name}:{write_entry(archive, key, encode_matrix(rows))}\n")
        return str(folder)
