"""Searches the dev set of a finished CTC or LF-MMI experiment, beside Kaldi's FasterDecoder.

    .venv/bin/python -m benchmarks.search EXP [UTTERANCES [BEAM [MAX_ACTIVE]]]

Both read the same graph and stored scores, at the weights that the experiment chose. korch has the
experiment's own limits, and FasterDecoder has BEAM and MAX_ACTIVE. Neither time includes loading the graph.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import kaldi_decoder
import kaldifst
import numpy as np

from benchmarks.harness import Comparison, Lacking, run_benchmark
from orchestrator.corpus.table import read_table
from orchestrator.decode.hypotheses import read_choice
from orchestrator.decode.posteriors import read_shard
from orchestrator.decode.search import Weights
from orchestrator.decode.sweep import grid
from orchestrator.decode.symbols import GRAPH_FILE, PIECES_FILE, WORDS_FILE, read_symbols
from orchestrator.experiment.paths import DEV, Experiment
from orchestrator.options import Options
from orchestrator.scoring.alignment import score


def faster_decoder(
    graph: kaldifst.StdConstFst, scores: np.ndarray, weights: Weights, beam: float, max_active: int
) -> list[int]:
    options = kaldi_decoder.FasterDecoderOptions(beam / min(weights.lm_weight, 1), max_active)
    decoder = kaldi_decoder.FasterDecoder(graph, options)
    by_label = np.hstack([scores, scores - weights.word_insertion_penalty]) / weights.lm_weight
    decoder.decode(kaldi_decoder.DecodableCtc(by_label))
    return kaldifst.get_linear_symbol_sequence(decoder.get_best_path()[1])[2]


def main(
    exp: Path | None = None, utterances: int = 200, beam: float = 16, max_active: int = 7000
) -> Comparison:
    if not exp or ((experiment := Experiment(exp)).graph / PIECES_FILE).exists():
        raise Lacking("needs a finished experiment with a closed vocabulary; run it alone, and name one")
    search, weights = read_choice(experiment.choice)
    scores = dict(read_shard(experiment.posteriors(DEV), 0, 1))
    scores = {key: scores[key] for key in sorted(scores)[:: -(-len(scores) // utterances)]}
    text, words = (
        read_table(experiment.data(DEV) / "text", str.split),
        read_symbols(experiment.graph / WORDS_FILE),
    )
    searcher, graph = (
        search.open(experiment.graph),
        kaldifst.StdConstFst.read(str(experiment.graph / GRAPH_FILE)),
    )

    def korch(settings: list[Weights]) -> list[list[str]]:
        return [found[0] for _, found in searcher.decode_all(scores.items(), settings)]

    def kaldi() -> list[list[str]]:
        paths = (faster_decoder(graph, matrix, weights, beam, max_active) for matrix in scores.values())
        return [[words[label] for label in path] for path in paths]

    contestants: dict[str, Callable[[], list[list[str]]]] = {
        "korch": partial(korch, [weights]),
        "korch, with the default grid": partial(korch, [weights, *grid(Options())]),
        "FasterDecoder": kaldi,
    }
    samples, details = {}, {}
    for name, decode in contestants.items():
        start, found = time.process_time(), dict(zip(scores, decode(), strict=True))
        samples[name] = [time.process_time() - start]
        details[f"WER of {name}"] = score({key: text[key] for key in scores}, found).wer
    return Comparison("CPU seconds", samples, more_is_better=False, details=details)


if __name__ == "__main__":
    run_benchmark(main)
