"""Checking the lists, planning the egs and training on a made-up corpus, at two sizes.

    python -m benchmarks.large_corpus [UTTERANCES]

Utterances last about 5 s and have 12 words, drawn from 50,000 by Zipf's law. Their audio and features are a
few files, named over and over, so the disk plays no part. The ratio compares the time for an utterance with
that in a corpus a tenth as large. Linear growth gives 1, and more where start-up counts.
"""

import json
import string
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import soundfile

from benchmarks.harness import Comparison, run_benchmark
from benchmarks.measure import Cost, measure
from orchestrator.corpus.utterance import Utterance
from orchestrator.egs.index import StoredEgs
from orchestrator.egs.pieces import Pieces, Section
from orchestrator.experiment.paths import DEV, TRAIN, Experiment
from orchestrator.experiment.stamps import LAST_BLOCK
from orchestrator.features import layout
from orchestrator.features.config import FeatureConfig
from orchestrator.features.extract import write_shard
from orchestrator.features.index import SetIndex
from orchestrator.features.store import gather
from orchestrator.options import Options
from orchestrator.recipe.resolve import resolve_options
from orchestrator.stages.egs import make_egs
from orchestrator.stages.run_plan import RunPlan
from orchestrator.stages.step import Context, Outline
from orchestrator.stages.train import train_block
from orchestrator.staleness.run import Run
from orchestrator.train.plan import plan_training
from orchestrator.units import Spelling
from tests.workflow.in_process import OwnPool

ROOT = Path(__file__).resolve().parent.parent
WORDS, VOCABULARY, SECONDS, PER_RECORDING = 12, 50_000, 5, 100
CONFIG = FeatureConfig("fbank", {"num-mel-bins": 40})
# The network is tiny, so that what the corpus takes shows.
OPTIONS = Options(
    exp="exp",
    speeds=[1],
    hidden_dim=32,
    num_hidden_layers=1,
    num_epochs=1,
    num_jobs_initial=1,
    num_jobs_final=1,
    wer_every=0,
    exit_stage=1,
    precision="fp32",
    samples_per_iter=100_000,
)


def make_lists(folder: Path, utterances: int) -> list[str]:
    """A Kaldi directory with segments, and a CSV with a path for each utterance. Returns the ids."""
    random = np.random.default_rng(0)
    letters = np.array(list(string.ascii_lowercase))
    words = np.array(["".join(random.choice(letters, 2 + k % 7)) for k in range(VOCABULARY)], object)
    zipf = 1 / np.arange(1, VOCABULARY + 1)
    texts = list(map(" ".join, random.choice(words, (utterances, WORDS), p=zipf / zipf.sum()).tolist()))
    ids = [f"speaker{k // PER_RECORDING:06d}-{k % PER_RECORDING:04d}" for k in range(utterances)]
    speakers = [key[:-5] for key in ids[::PER_RECORDING]]

    (audio := folder / "audio").mkdir()
    soundfile.write(audio / "long.wav", np.zeros(PER_RECORDING * SECONDS * 16000, np.int16), 16000)
    for k in range(PER_RECORDING):
        soundfile.write(audio / f"{k:04d}.wav", np.zeros(round((SECONDS - k / 200) * 16000), np.int16), 16000)
    for speaker in speakers:
        (folder / speaker).symlink_to("audio")
    starts = [SECONDS * int(key[-4:]) for key in ids]
    lists = {
        "kaldi/text": map("{} {}\n".format, ids, texts),
        "kaldi/utt2spk": (f"{key} {key[:-5]}\n" for key in ids),
        "kaldi/segments": (
            f"{key} {key[:-5]} {t} {t + SECONDS}\n" for key, t in zip(ids, starts, strict=True)
        ),
        "kaldi/wav.scp": (f"{speaker} {speaker}/long.wav\n" for speaker in speakers),
        "list.csv": [
            "utt_id,wav_filename,transcript\n",
            *(f"{key},{key.replace('-', '/')}.wav,{text}\n" for key, text in zip(ids, texts, strict=True)),
        ],
    }
    (folder / "kaldi").mkdir()
    for name, lines in lists.items():
        (folder / name).write_text("".join(lines))
    return ids


def make_features(folder: Path, ids: list[str]) -> None:
    """What the data and features stages would have left."""
    experiment = Experiment(folder / OPTIONS.exp)
    few = [Utterance(key, "s", (), f"{folder}/audio/{key[-4:]}.wav") for key in ids[:PER_RECORDING]]
    for name in (TRAIN, DEV):
        write_shard(few, CONFIG, [1], experiment.features(name), 0)
        gather(experiment.features(name), 1)
        experiment.data(name).mkdir(parents=True)
    (experiment.data(TRAIN) / "text").symlink_to(folder / "kaldi/text")
    (experiment.data(DEV) / "text").write_text("".join(f"{each.id} a\n" for each in few))
    repeat_features(experiment.features(TRAIN), ids)


def repeat_features(directory: Path, ids: list[str]) -> None:
    """Has the index name its utterances over and over."""
    index = SetIndex.read(directory / layout.INDEX)
    rows, speakers = np.arange(len(ids)) % len(index.ids), [key[:-5] for key in ids[::PER_RECORDING]]
    replace(
        index,
        ids=ids,
        source_ids=ids,
        archives=[index.archives[row] for row in rows],
        parts=[index.parts[row] for row in rows],
        entries=index.entries[rows],
        speaker_numbers=np.arange(len(ids)) // PER_RECORDING,
        speakers=speakers,
        speaker_means=np.tile(index.speaker_means[0], (len(speakers), 1)),
        cmvn_offsets=np.tile(index.cmvn_offsets[0], len(speakers)),
    ).write(directory / layout.INDEX)


def context() -> Context:
    spelling = Spelling(alphabet=string.ascii_lowercase)
    orders = RunPlan(OPTIONS, Outline(), spelling, None, CONFIG, None, None)
    orders.write(Experiment(OPTIONS.exp))
    return Context(Experiment(OPTIONS.exp), orders, LAST_BLOCK)


def start_run() -> None:
    """What each start of Snakemake does before its first job, also on resuming."""
    Run(resolve_options({"train": "kaldi", "exp": "other"}), 1).survey()


def plan_egs() -> None:
    """The labels, the schedule, and the first epoch's minibatches."""
    make_egs(context())
    experiment = Experiment(OPTIONS.exp)
    per_epoch, egs = plan_training(experiment, OPTIONS).pieces_per_epoch, StoredEgs(experiment.egs, TRAIN)
    for section in {Section.holding(piece, len(egs), per_epoch, 0)[0] for piece in range(per_epoch)}:
        Pieces(egs.frames.take(section.examples()), section.pieces, OPTIONS.minibatch_size, 0).minibatches(0)


def train() -> None:
    """One iteration, with the loop and the worker in one process."""
    with mock.patch.object(Context, "pool", lambda *_, **__: OwnPool()):
        train_block(context())
    assert Experiment(OPTIONS.exp).jobs.read_text()


def costs_at(utterances: int) -> dict[str, Cost]:
    def call(function: str) -> list[str]:
        module = "benchmarks.large_corpus"
        return ["-c", f"import sys; sys.path.insert(0, {str(ROOT)!r}); import {module}; {module}.{function}"]

    check = ["-m", "orchestrator", "check", "--json"]
    commands = {
        # In a process of its own, since a child's peak memory starts at its parent's.
        "making": call(f"make({utterances})"),
        "check of the Kaldi directory": [*check, "kaldi"],
        "check of the CSV's list": [*check, "list.csv", "--lists-only"],
        "start of a run": call("start_run()"),
        "egs": call("plan_egs()"),
        "training": call("train()"),
    }
    with tempfile.TemporaryDirectory(prefix="korch-") as folder:
        costs = {name: measure([sys.executable, *words], Path(folder)) for name, words in commands.items()}
    for name in list(costs)[1:3]:
        assert json.loads(costs[name].output)["utterances"] == utterances
    del costs["making"]
    return costs


def make(utterances: int) -> None:
    make_features(Path.cwd(), make_lists(Path.cwd(), utterances))


def main(utterances: int = 1_000_000) -> Comparison:
    sizes = [max(size // PER_RECORDING, 1) * PER_RECORDING for size in (utterances, utterances // 10)]
    costs = {size: costs_at(size) for size in sizes}
    details: dict[str, object] = {
        f"{name}, {size:,} utterances": f"{cost.cpu_seconds:.1f} CPU-seconds, {cost.megabytes:,.0f} MB"
        for size in sizes
        for name, cost in costs[size].items()
    }
    large, small = (costs[size]["training"].megabytes for size in sizes)
    details["training, bytes for each further utterance"] = (large - small) * 2**20 / (sizes[0] - sizes[1])
    each_one = {
        f"{size:,} utterances": [
            1e6
            * sum(costs[size][name].cpu_seconds for name in ("check of the Kaldi directory", "egs"))
            / size
        ]
        for size in sizes
    }
    return Comparison("CPU-microseconds an utterance", each_one, False, target=0.8, details=details)


if __name__ == "__main__":
    run_benchmark(main)
