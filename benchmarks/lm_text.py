"""The time and memory that `lm_text` takes, for a generated text and for a tenth of it.

    .venv/bin/python -m benchmarks.lm_text [MILLIONS_OF_WORDS] [WITH_GRAPH]

The words are random letters with Zipf's frequencies, and each depends on the two before it, so that new
words and n-grams keep coming, as in a real text. It says nothing about accuracy.
"""

import gzip
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from string import ascii_lowercase
from typing import Annotated
from unittest import mock

import numpy as np
from pydantic import Field

from benchmarks.harness import Comparison, run_benchmark
from orchestrator.corpus.arpa import ArpaReader
from orchestrator.decode import vocabulary
from orchestrator.decode.ngram_model import NgramModel
from orchestrator.decode.symbols import ESTIMATED_LM_FILE
from orchestrator.options import Options
from orchestrator.units import Spelling

WORDS, COMMON_WORDS, SENTENCE_WORDS, SENTENCES_AT_ONCE = 1_000_000, 8000, 20, 5000


def write_text(path: Path, count: int) -> list[list[str]]:
    """Returns a few more sentences of the same kind."""
    chance, ranks = np.random.default_rng(0), np.arange(WORDS) + 2.7
    shares = np.cumsum(1 / ranks / np.maximum(ranks / COMMON_WORDS, 1))
    draws = np.searchsorted(shares, chance.uniform(0, shares[-1], 2**24))
    letters = chance.integers(ord("a"), ord("z") + 1, (WORDS, 10), np.uint8)
    letters[np.arange(10) > np.log(ranks)[:, None] * 0.5 + chance.uniform(0, 3, (WORDS, 1))] = 0
    spellings = letters.view("S10")[:, 0].astype(str).astype(object)

    def sentences() -> list[list[str]]:
        words = np.zeros((SENTENCE_WORDS + 2, SENTENCES_AT_ONCE), np.int64)
        for place in range(2, len(words)):
            # A history has its own ranking of the draws, and favours the first of them.
            length = chance.choice(3, SENTENCES_AT_ONCE, p=[0.3, 0.5, 0.2])
            history = words[place - 1] * 1_000_003 + (length == 2) * (words[place - 2] + 1) * 7_368_787
            ranked = history + chance.zipf(1.3, SENTENCES_AT_ONCE) % len(draws)
            free = chance.integers(len(draws), size=SENTENCES_AT_ONCE)
            words[place] = draws[np.where(length, ranked, free) % len(draws)]
        return spellings[words[2:].T].tolist()

    with gzip.open(path, "wt", compresslevel=1) as stream:
        for _ in range(count // (SENTENCE_WORDS * SENTENCES_AT_ONCE)):
            stream.write("".join(f"{' '.join(words)}\n" for words in sentences()))
    return sentences()


def usage() -> dict[str, float]:
    seconds = sum(
        sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    # getrusage's peak would count what the parent held when it started this process.
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return {"CPU-seconds": round(seconds, 1), "peak MB": round(int(peak) * 1024 / 1e6)}


def measure(text: Path, sentences: list[list[str]], with_graph: bool) -> dict[str, float]:
    """The work of the graph step, in a process of its own."""
    figures: dict[str, float] = {}
    build, prune = vocabulary.build_graph, NgramModel.pruned

    def build_graph(*arguments, **keywords):
        figures.update(usage())
        return build(*arguments, **keywords) if with_graph else []

    def pruned(model, size):
        for length, level in enumerate(model.levels, 1):
            figures.setdefault(f"{length}-grams", len(level.keys))
        return prune(model, size)

    options = Options(lm_text=[text], open_vocabulary=False)
    spelling = Spelling(alphabet=ascii_lowercase, case="lower")
    with (
        mock.patch.object(vocabulary, "build_graph", build_graph),
        mock.patch.object(NgramModel, "pruned", pruned),
    ):
        files = vocabulary.prepare_search(
            options, spelling, None, sentences[500:], text.parent, dev=sentences[:500]
        )
    figures["n-grams kept"] = sum(ArpaReader(text.parent / ESTIMATED_LM_FILE).counts)
    if with_graph:
        figures |= {f"{name} with the graph": value for name, value in usage().items()}
        figures["MB of the graph"] = round(max(path.stat().st_size for path in files) / 1e6)
    return figures


def main(millions: Annotated[float, Field(ge=1)] = 10, with_graph: bool = False) -> Comparison:
    samples, details = {}, {}
    for share in 1, 0.1:
        name = f"{millions * share:g} million words"
        with (
            tempfile.TemporaryDirectory() as scratch,
            ProcessPoolExecutor(1, get_context("spawn")) as process,
        ):
            sentences = write_text(text := Path(scratch, "text.gz"), round(millions * share * 1e6))
            details[name] = process.submit(measure, text, sentences, with_graph and share == 1).result()
        samples[name] = [details[name]["CPU-seconds"] / (millions * share)]
    return Comparison("CPU-seconds for a million words", samples, more_is_better=False, details=details)


if __name__ == "__main__":
    run_benchmark(main)
