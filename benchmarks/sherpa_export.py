"""The real sherpa-onnx on the export of a finished experiment, from the audio of one of its sets.

.venv/bin/python -m benchmarks.sherpa_export [EXP [SET]]
"""

import tempfile
import time
from pathlib import Path

from benchmarks.harness import Comparison, Lacking, run_benchmark
from orchestrator.corpus.audio import AudioReader
from orchestrator.corpus.data_dir import read_data_dir
from orchestrator.corpus.table import read_table
from orchestrator.experiment.paths import DEV, Experiment
from orchestrator.inference import Transcriber, export_model
from orchestrator.inference.model import find_model
from orchestrator.inference.sherpa import SHERPA_FOLDER
from orchestrator.inference.sherpa.audio import RATE
from orchestrator.scoring.alignment import format_rate, score
from tests.inference import sherpa


def main(exp: str = "exp/digits", name: str = DEV) -> Comparison:
    if not (hypotheses := Path(exp, f"decode_{name}/hyp.txt")).exists():
        raise Lacking(f"needs {hypotheses}; ./run.sh makes exp/digits")
    utterances = read_data_dir(Experiment(Path(exp)).data(name))
    references = {each.id: each.words for each in utterances}
    clips = {each.id: (AudioReader().read(each).resampled(RATE) / 32768).clip(-1, 1) for each in utterances}
    print(f"{'the experiment':<24}{format_rate(score(references, read_table(hypotheses, str.split)))}")
    with tempfile.TemporaryDirectory() as scratch:
        export_model(exp, scratch, sherpa_onnx=True)
        max_active = find_model(Path(scratch), False, None, None).search.max_active
        hear, korch = sherpa.load(Path(scratch, SHERPA_FOLDER), max_active), Transcriber(scratch)
        ways = {
            "sherpa-onnx": lambda clip: hear(clip, RATE).split(),
            "korch, each clip alone": lambda clip: korch.samples(clip, RATE).words,
        }
        seconds = {}
        for way, words_of in ways.items():
            start = time.process_time()
            found = {key: words_of(clip) for key, clip in clips.items()}
            seconds[way] = [(time.process_time() - start) * 60 * RATE / sum(map(len, clips.values()))]
            print(f"{way:<24}{format_rate(score(references, found))}")
    return Comparison("CPU seconds for a minute", seconds, more_is_better=False)


if __name__ == "__main__":
    run_benchmark(main)
