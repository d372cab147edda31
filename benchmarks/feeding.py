"""Frames that a worker turns into minibatches in a CPU-second, beside kaldiio's reader and torch's padding.

    .venv/bin/python -m benchmarks.feeding [REPEATS]

The utterances are about 12 s of noise, with 40 dimensions, per-speaker CMVN and made-up transcripts. korch's
time is all that a job spends on its minibatches, in any thread, and LF-MMI meets each transcript for the
first time. The peer reads Kaldi's usual compressed form, and makes no labels. The files are in memory.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from orchestrator.train.tasks import ExamplesTask

# Before numpy loads, as in a worker.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import kaldiio
import numpy as np
import soundfile
import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.harness import Comparison, alternate, run_benchmark
from orchestrator.base.heap import keep_freed_memory
from orchestrator.corpus.kaldi_inputs import Given, read_given
from orchestrator.corpus.table import read_table
from orchestrator.corpus.utterance import Utterance
from orchestrator.egs.index import write_egs, write_index
from orchestrator.experiment.paths import TRAIN
from orchestrator.features.config import FeatureConfig
from orchestrator.features.extract import write_shard
from orchestrator.features.given import index_given
from orchestrator.features.store import FeatureSet, gather
from orchestrator.objectives.lfmmi.egs import write_chain_egs
from orchestrator.options import Options
from orchestrator.registry import OBJECTIVES
from orchestrator.runtime.device import Device
from orchestrator.runtime.worker_state import WorkerState
from orchestrator.units.lexicon import Lexicon

UTTERANCES, PIECES, MINIBATCH = 512, 4, 16
# As in LibriSpeech.
WORDS, VOCABULARY, PHONES = 35, 5000, 39
CONFIG = FeatureConfig("fbank", {"num-mel-bins": 40, "dither": 0.0})
# The values of copy-feats --compression-method.
KALDI_FORMS = {"CM": 2, "CM2": 3, "CM3": 5}
IVECTOR_DIM, IVECTOR_PERIOD = 100, 10
NNET2_LABELS = 512
# All that the examples ask of a network.
NETWORK: Any = SimpleNamespace(subsampling=3, margins=(0, 0))
NNET2_NETWORK: Any = SimpleNamespace(subsampling=1, margins=(13, 9), label_stride=1)


def make_corpus(folder: Path) -> tuple[list[Utterance], Lexicon]:
    """One word in eight has a second pronunciation."""
    random = np.random.default_rng(0)
    soundfile.write(folder / "noise.wav", random.normal(0, 0.05, 14 * 16000), 16000)

    def spelling() -> tuple[str, ...]:
        return tuple(map(str, random.integers(PHONES, size=random.integers(2, 6))))

    words = {f"w{k}": [spelling() for _ in range(1 + (k % 8 == 7))] for k in range(VOCABULARY)}
    zipf = 1 / np.arange(1, VOCABULARY + 1)
    texts = random.choice(list(words), (UTTERANCES, WORDS), p=zipf / zipf.sum()).tolist()
    return [
        Utterance(
            f"{k:04}", f"{k // 32:02}", tuple(text), str(folder / "noise.wav"), (0, random.uniform(11, 13.6))
        )
        for k, text in enumerate(texts)
    ], Lexicon(words)


def store(folder: Path, utterances: Sequence[Utterance]) -> FeatureSet:
    write_shard(utterances, CONFIG, [1.0], folder, 0)
    gather(folder, 1)
    return FeatureSet(folder, "none")


def compress(stem: Path, matrices: dict[str, Any], form: str) -> dict[str, str]:
    """Where each of them is."""
    kaldiio.save_ark(f"{stem}.ark", matrices, f"{stem}.scp", compression_method=KALDI_FORMS[form])
    return read_table(Path(f"{stem}.scp"), str)


def prepare(folder: Path) -> None:
    utterances, lexicon = make_corpus(folder)
    features = store(folder / "own", utterances)
    matrices = {key: features[row] for row, key in enumerate(features.ids)}
    for form in KALDI_FORMS:
        places = compress(folder / form, matrices, form)
        ready = [replace(each, features=places[each.id]) for each in utterances]
        store(folder / form, ready)
        if form == "CM":
            store(folder / "ivectors", ready)
            index_given(folder / form, ready, read_given(folder / form, ready, [], "speaker"), CONFIG)
    random = np.random.default_rng(1)
    ivectors = {
        key: random.standard_normal((-(-len(matrix) // IVECTOR_PERIOD), IVECTOR_DIM), np.float32)
        for key, matrix in matrices.items()
    }
    statistics, places = read_table(folder / "own/cmvn.scp", str), compress(folder / "iv", ivectors, "CM")
    index_given(folder / "ivectors", utterances, Given(statistics, places, IVECTOR_PERIOD), CONFIG)

    texts = {each.id: each.words for each in utterances}
    write_egs(folder / "ctc", TRAIN, features, texts, lexicon, NETWORK.subsampling)
    write_chain_egs(folder / "lfmmi", {TRAIN: features}, {TRAIN: texts}, lexicon, Options(objective="lfmmi"))
    pdfs = [random.integers(2000, size=count, dtype=np.uint16) for count in features.frames]
    write_index(folder / "ce", TRAIN, features, pdfs.__getitem__, [], "")


def feed(folder: Path, objective: str, features: str, norm_vars: bool | None = None) -> tuple[float, float]:
    """Frames a CPU-second, and the CPU-seconds that a job takes to get its first minibatch."""
    nnet2, worker = objective == "ce", WorkerState(Device("cpu"))
    size = NNET2_LABELS if nnet2 else MINIBATCH
    options = Options(objective=objective, minibatch_size=size)
    task = ExamplesTask(options=options, egs=folder / objective, features=folder / features)
    network = NNET2_NETWORK if nnet2 else NETWORK
    network.description = {"cmvn": "speaker", "norm_vars": norm_vars}
    frames, seconds, waits = 0, 0.0, []
    # A worker's first job also opens the files and makes the denominator. nnet2's jobs are long.
    for piece in range(2 if nnet2 else PIECES):
        start = time.process_time()
        examples = OBJECTIVES[objective].criterion.examples(worker, task, network, TRAIN)
        minibatches, count = examples.piece(piece, 2 if nnet2 else PIECES, size)
        next(minibatches)
        wait = time.process_time() - start
        for _ in minibatches:
            pass
        if piece:
            frames, seconds = frames + count, seconds + time.process_time() - start
            waits.append(wait)
    return frames / seconds, statistics.median(waits)


def feed_plainly(folder: Path) -> tuple[float, float]:
    places = list(read_table(folder / "CM.scp", str).values())[: UTTERANCES // PIECES]
    mean, frames, start = np.ones(CONFIG.dim, np.float32), 0, time.process_time()
    for first in range(0, len(places), MINIBATCH):
        rows = [torch.from_numpy(kaldiio.load_mat(each) - mean) for each in places[first : first + MINIBATCH]]
        pad_sequence(rows, batch_first=True)
        frames += sum(map(len, rows))
    seconds = time.process_time() - start
    return frames / seconds, seconds * MINIBATCH / len(places)


def main(repeats: int = 3) -> Comparison:
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        prepare(folder := Path(scratch))
        cases = {
            "LF-MMI, korch's features": partial(feed, folder, "lfmmi", "own"),
            "LF-MMI, Kaldi's CM": partial(feed, folder, "lfmmi", "CM"),
            "CTC, korch's features": partial(feed, folder, "ctc", "own"),
            **{f"CTC, Kaldi's {form}": partial(feed, folder, "ctc", form) for form in KALDI_FORMS},
            "CTC, CM, 100 i-vector dimensions": partial(feed, folder, "ctc", "ivectors", True),
            f"nnet2, CM, {NNET2_LABELS} labels a step": partial(feed, folder, "ce", "CM", True),
            "kaldiio and torch, CM": partial(feed_plainly, folder),
        }
        figures = dict(zip(cases, alternate(repeats, *cases.values()), strict=True))
    samples = {name: [rate for rate, _ in runs] for name, runs in figures.items()}
    waits = {
        name: round(1000 * statistics.median(wait for _, wait in runs), 1) for name, runs in figures.items()
    }
    details = {"CPU-milliseconds to a job's first minibatch": waits}
    return Comparison("frames a CPU-second", samples, more_is_better=True, target=3, details=details)


if __name__ == "__main__":
    run_benchmark(main)
