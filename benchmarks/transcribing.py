"""`korch transcribe` on a finished experiment's dev set: by whose mean it takes, and joined with pauses.

.venv/bin/python -m benchmarks.transcribing [EXP]
"""

import tempfile
from collections import defaultdict
from itertools import cycle
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.harness import Comparison, Lacking, run_benchmark
from benchmarks.measure import measure
from orchestrator.corpus.audio import AudioReader
from orchestrator.corpus.data_dir import read_data_dir
from orchestrator.experiment.paths import DEV, Experiment
from orchestrator.scoring.alignment import format_rate, score

RATE = 44_100


def transcribe(*arguments: object) -> dict[str, list[str]]:
    output = measure(["korch", "transcribe", *arguments]).output
    return {key: words for key, *words in map(str.split, output.splitlines())}


def main(exp: str = "exp/digits") -> Comparison:
    if not Path(exp, "final.safetensors").exists():
        raise Lacking(f"needs a finished experiment in {exp}; ./run.sh makes exp/digits")
    data = Experiment(Path(exp)).data(DEV)
    utterances = read_data_dir(data)
    references = {each.id: each.words for each in utterances}
    samples = {each.id: AudioReader().read(each).resampled(RATE) / 32768 for each in utterances}
    with tempfile.TemporaryDirectory() as scratch:
        files = defaultdict(list)
        for each in utterances:
            files[each.speaker].append(Path(scratch, f"{each.id}.wav"))
            soundfile.write(files[each.speaker][-1], samples[each.id], RATE)
        together = [transcribe(exp, "--same-speaker", *own) for own in files.values()]
        ways = {
            "the data directory": transcribe(exp, data),
            "--same-speaker": {key: words for found in together for key, words in found.items()},
            "each file alone": transcribe(exp, *(path for own in files.values() for path in own)),
        }
        for way, found in ways.items():
            print(f"{way:<20}{format_rate(score(references, found))}")
        speeds, random = [], np.random.default_rng(0)
        for minutes in (6, 60):
            path, said = Path(scratch, "long.wav"), []
            with soundfile.SoundFile(path, "w", RATE, 1) as sound:
                for each in cycle(utterances):
                    if sound.frames >= 60 * minutes * RATE:
                        break
                    sound.write(samples[each.id])
                    sound.write(random.normal(0, random.choice([0, 3e-4]), random.integers(3 * RATE)))
                    said += each.words
            cost = measure(["korch", "transcribe", exp, path, "--ctm"])
            counts = score({"": said}, {"": [line.split()[4] for line in cost.output.splitlines()]})
            figures = f"{cost.cpu_seconds:.1f} CPU s, {cost.megabytes:.0f} MB, WER {counts.wer:.2f}"
            print(f"{minutes} minutes: {figures}")
            speeds.append(cost.cpu_seconds / minutes)
    return Comparison("seconds for a minute", {"korch": speeds, "speech": [60]}, more_is_better=False)


if __name__ == "__main__":
    run_benchmark(main)
