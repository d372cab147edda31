"""What `--words` gains on a set's rare words, and what it costs when the list has other words too.

.venv/bin/python -m benchmarks.word_list [MODEL] [DATA] [OTHERS]

The list has the set's words that the experiment's training text lacks, and so many `OTHERS` of the graph's
words that are in neither. DATA is a Kaldi data directory with a `text`, by default the dev set.
"""

import random
from itertools import chain
from pathlib import Path

from benchmarks.confidences import transcribed_set
from benchmarks.harness import Comparison, Lacking, run_benchmark
from benchmarks.measure import cpu_seconds
from orchestrator.corpus.table import read_table
from orchestrator.decode.kept_words import KeptWords
from orchestrator.experiment.paths import TRAIN, Experiment
from orchestrator.inference import Transcriber
from orchestrator.scoring.alignment import align, score


def main(model: str = "exp/digits", data: str = "", others: int = 500) -> Comparison:
    folder, references = transcribed_set(model, data)
    experiment = Experiment(Path(model))
    trained = set(chain(*read_table(experiment.data(TRAIN) / "text", str.split).values()))
    said, known = set(chain(*references.values())), set(KeptWords(experiment.graph).words())
    if not (rare := said - trained):
        raise Lacking("needs a set with words that the training text lacks")
    unsaid = sorted(word for word in known - trained - said if word.isalpha())
    unsaid = set(random.Random(0).sample(unsaid, min(others, len(unsaid))))
    samples, details = {}, {"listed": f"{len(rare)} rare words and {len(unsaid)} others"}
    for name, words in (("with the list", sorted(rare | unsaid)), ("without", None)):
        start = cpu_seconds()
        transcriber = Transcriber(model, words=words)
        details[f"{name}, CPU seconds to load"] = cpu_seconds() - start
        found = {each.id: each.words for each in transcriber.data_dir(folder)}
        samples[name], edits = [score(references, found).wer], list(chain(*align(references, found).values()))
        for kind, own in (("rare words", rare), ("of them new to the graph", rare - known)):
            hits = [heard == word for word, heard in edits if word in own]
            details[f"{name}, {kind}"] = f"{sum(hits)} of {len(hits)} right"
        details[f"{name}, others that came out"] = sum(heard in unsaid for _, heard in edits)
    return Comparison("WER", samples, more_is_better=False, details=details)


if __name__ == "__main__":
    run_benchmark(main)
