"""A Kaldi recipe's directory that needs nothing of Kaldi's: some digits, and alignments by loudness."""

import gzip
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from orchestrator.cli.flags import as_flags
from orchestrator.cli.kaldi_script import read_script_call
from orchestrator.corpus.audio import AudioReader
from orchestrator.corpus.data_dir import read_data_dir, write_data_dir
from orchestrator.features.compute import FeatureComputer
from orchestrator.features.config import read_feature_config
from orchestrator.kaldi.matrix import encode_matrix, write_entry
from orchestrator.kaldi.stream import BINARY_MARK
from orchestrator.kaldi.table import write_table
from orchestrator.kaldi.transitions import HmmState, TransitionModel
from orchestrator.staleness.run import Run
from tests.workflow.in_process import carry_out
from tests.workflow.project import DIGITS, ROOT

FBANK = read_feature_config("fbank", ROOT / "conf/fbank.conf")
MFCC = read_feature_config("mfcc", ROOT / "conf/mfcc_hires.conf")
PHONES = 6
TINY = {
    "splice_indexes": "layer0/-1:0:1",
    "num_hidden_layers": 1,
    "pnorm_input_dim": 32,
    "pnorm_output_dim": 8,
    "optimizer": "sgd",
    "num_epochs": 2,
    "num_jobs_final": 1,
    "samples_per_iter": 500,
    "prior_subset_size": 50,
    "precision": "fp32",
    "wer_every": 0,
}


@cache
def digits(name="train"):
    """4 utterances of each of 5 speakers."""
    return [each for each in read_data_dir(DIGITS / name)[:65] if int(each.id[-2:]) < 4]


def compute(config, name="train"):
    computer, reader = FeatureComputer(config), AudioReader()
    return {
        each.id: computer.compute(reader.read(each).resampled(config.sample_rate), "another dither")
        for each in digits(name)
    }


def write_matrices(stem, matrices):
    """An archive and its list. Returns the places."""
    path = Path(stem).absolute().with_suffix(".ark")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as archive:
        places = {key: f"{path}:{write_entry(archive, key, encode_matrix(m))}" for key, m in matrices.items()}
    write_table(path.with_suffix(".scp"), places.items())
    return places


def write_features(directory, matrices, name="train", keeps_audio=False):
    places, silent = write_matrices(f"{directory}/feats", matrices), {"audio": None, "segment": None}
    utterances = [
        replace(each, features=places[each.id], **({} if keeps_audio else silent))
        for each in digits(name)
        if each.id in places
    ]
    write_data_dir(Path(directory), utterances)
    return utterances


def statistics(matrices):
    """By speaker, as compute-cmvn-stats makes them."""
    sums = {}
    for key, matrix in matrices.items():
        wide = matrix.astype(np.float64)
        own = np.array([[*wide.sum(0), len(wide)], [*np.square(wide).sum(0), 0]])
        sums[key[:-3]] = sums.get(key[:-3], 0) + own
    return sums


def write_recipe(config=MFCC):
    """In the working directory. Returns the features."""
    write_features("data/train", matrices := compute(config))
    write_matrices("data/train/cmvn", statistics(matrices))
    Path("lang/phones").mkdir(parents=True)
    Path("lang/phones/silence.csl").write_text("1\n")
    phones, hmm = range(1, PHONES + 1), [HmmState(0, 0, [(0, 0.5), (1, 0.5)]), HmmState(-1, -1, [])]
    states = [(phone, 0, phone - 1, phone - 1) for phone in phones]
    log_probabilities = np.log([1, *[0.5] * 2 * PHONES], dtype=np.float32)
    model = TransitionModel([hmm], dict.fromkeys(phones, 0), states, log_probabilities)
    Path("ali").mkdir()
    Path("ali/final.mdl").write_bytes(BINARY_MARK + model.encode())
    lines = []
    for key, energies in compute(FBANK).items():
        ranks = energies.mean(1).argsort().argsort()
        lines.append(f"{key} {' '.join(map(str, 2 + 2 * (ranks * PHONES // len(ranks))))}\n")
    Path("ali/ali.1.gz").write_bytes(gzip.compress("".join(lines).encode()))
    return matrices


def plan(exp="exp", data="data/train", **flags):
    return Run(read_script_call([*as_flags(TINY | flags), data, "lang", "ali", exp]).options)


def run(exp="exp", **flags):
    """Returns the names of the steps that ran."""
    return carry_out(plan(exp, **flags))
