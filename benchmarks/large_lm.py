"""Estimates a word trigram from a generated text, builds its graph, and decodes unseen sentences with it.

    .venv/bin/python -m benchmarks.large_lm [WORDS]

Words have Zipf's frequencies and random pronunciations. The posteriors are synthetic, and so say nothing
about accuracy; the WER only shows that the graph works.
"""

import random
import resource
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

import numpy as np

from benchmarks.harness import Comparison, run_benchmark
from orchestrator.corpus.arpa import ArpaReader
from orchestrator.decode.graph import build_graph
from orchestrator.decode.ngram import estimate_arpa
from orchestrator.decode.search import Searcher, Weights
from orchestrator.options import Options
from orchestrator.scoring.alignment import score
from orchestrator.units.lexicon import Lexicon

PHONES = [f"p{number:02}" for number in range(40)]
TRAINING_SENTENCES, TEST_SENTENCES, SENTENCE_WORDS = 25_000, 20, 10


def usage() -> tuple[float, float]:
    both = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return sum(each.ru_utime + each.ru_stime for each in both), max(each.ru_maxrss for each in both) / 1024


@contextmanager
def timed(name: str) -> Iterator[None]:
    start = usage()[0]
    yield
    print(f"{name}: {usage()[0] - start:.1f} CPU s, peak so far {usage()[1]:.0f} MB", flush=True)


def posteriors(lexicon: Lexicon, words: list[str], noise: np.random.Generator) -> np.ndarray:
    phones = [phone for word in words for phone in lexicon.pronunciations[word][0]]
    columns = [column for phone in phones for column in (PHONES.index(phone) + 1, 0, 0)]
    logits = 2 * noise.standard_normal((len(columns), len(PHONES) + 1))
    logits[range(len(columns)), columns] += 9
    return np.asarray(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True), np.float32)


def main(size: int = 20_000) -> Comparison:
    chance, noise, options = random.Random(0), np.random.default_rng(0), Options()
    words = [f"w{rank}" for rank in range(size)]
    lexicon = Lexicon({word: [tuple(chance.choices(PHONES, k=chance.randint(3, 8)))] for word in words})
    zipf = list(accumulate(1 / rank for rank in range(1, size + 1)))
    text = [
        chance.choices(words, cum_weights=zipf, k=SENTENCE_WORDS)
        for _ in range(TRAINING_SENTENCES + TEST_SENTENCES)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        with timed("estimate"):
            lm = estimate_arpa(text[TEST_SENTENCES:], words, 3, Path(scratch, "lm.arpa"))
        with timed("build"):
            graph, *_ = build_graph(lexicon, lm, Path(scratch))
        ngrams, megabytes = sum(ArpaReader(lm).counts), graph.stat().st_size / 1e6
        print(f"{size:,} words, {ngrams:,} n-grams, a graph of {megabytes:.0f} MB")
        searcher = Searcher(Path(scratch), options.beam, options.max_active)
    references = {str(number): sentence for number, sentence in enumerate(text[:TEST_SENTENCES])}
    matrices = {key: posteriors(lexicon, sentence, noise) for key, sentence in references.items()}
    speeds = []
    for weight in (0.4, 1, 1.6):
        start = time.process_time()
        found = {key: searcher.decode(matrix, [Weights(weight, 0)])[0] for key, matrix in matrices.items()}
        speed = sum(map(len, matrices.values())) / (time.process_time() - start)
        print(f"LM weight {weight}: {speed:,.0f} frames/s, WER {score(references, found).wer:.1f}")
        speeds.append(speed)
    samples = {"search": speeds, "speech": [100 / options.frame_subsampling_factor]}
    return Comparison("frames a second", samples, more_is_better=True)


if __name__ == "__main__":
    run_benchmark(main)
