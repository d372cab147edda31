"""Seconds of speech that become MFCCs in a CPU-second, beside Kaldi's compute-mfcc-feats.

    .venv/bin/python -m benchmarks.features [REPEATS]

Both read AN4's training audio and write a compressed archive, with Kaldi's mfcc_hires.conf. Kaldi's goes
through copy-feats, as in make_mfcc.sh. korch also takes checksums and CMVN statistics, and the start of its
process is left out. Kaldi's dither is slow, so the ratio without any is given too.
"""

import os
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

# Before numpy loads. Snakemake gives each of its steps one thread too.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

from benchmarks.harness import Comparison, alternate, kaldi_environment, run_benchmark, shared_data
from benchmarks.measure import cpu_seconds, measure
from orchestrator.base.heap import keep_freed_memory
from orchestrator.corpus.audio import estimate_seconds
from orchestrator.corpus.table import read_table
from orchestrator.corpus.utterance import Utterance
from orchestrator.features.config import read_feature_config
from orchestrator.features.extract import write_shard


def compare(scratch: Path, repeats: int, dither: float) -> Comparison:
    an4, environment, conf = shared_data() / "kaldi-an4", kaldi_environment(), scratch / "mfcc.conf"
    conf.write_text(f"{(an4 / 'conf/mfcc_hires.conf').read_text()}\n--dither={dither}\n")
    listing, config = an4 / "data/train_hires/wav.scp", read_feature_config("mfcc", conf)
    utterances = [
        Utterance(id=key, speaker=key, words=(), audio=str(an4 / path))
        for key, path in read_table(listing, str).items()
    ]
    speech = sum(map(estimate_seconds, utterances))

    def korch() -> float:
        start = cpu_seconds()
        write_shard(utterances, config, [1.0], scratch, 0)
        return speech / (cpu_seconds() - start)

    def kaldi() -> float:
        archive = f"ark:| copy-feats --compress=true ark:- ark:{scratch}/kaldi.ark"
        command = ["compute-mfcc-feats", f"--config={conf}", f"scp:{listing}", archive]
        return speech / measure(command, an4, env=environment).cpu_seconds

    samples = dict(zip(("korch", "Kaldi"), alternate(repeats, korch, kaldi), strict=True))
    return Comparison("seconds of speech a CPU-second", samples, more_is_better=True, target=1)


def main(repeats: int = 3) -> Comparison:
    # As the workflow's step does.
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        dithered, plain = (compare(Path(scratch), repeats, dither) for dither in (1, 0))
    details = {f"{name} without dither": statistics.median(own) for name, own in plain.samples.items()}
    return replace(dithered, details={**details, "ratio without dither": plain.ratio("korch")})


if __name__ == "__main__":
    run_benchmark(main)
