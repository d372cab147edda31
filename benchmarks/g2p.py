"""How well a twentieth of the CMU dictionary is guessed from the rest, and from a tenth of it.

    .venv/bin/python -m benchmarks.g2p

Stress marks are dropped. A guess is scored against the nearest of the word's pronunciations.
"""

import time
import zlib

import kaldialign

from benchmarks.harness import Comparison, run_benchmark, shared_data
from orchestrator.units.guesses import Guesser
from orchestrator.units.lexicon import Lexicon, read_lexicon


def error_rates(taught: Lexicon, held_out: Lexicon) -> tuple[float, float]:
    """Of phones and of words, in percent."""
    guesser, listed = Guesser(taught, any_case=True), held_out.pronunciations
    guessed = guesser.guess(list(filter(guesser.can_guess, listed)))
    scores = [
        min((kaldialign.edit_distance(way, guessed.get(word, ()))["total"], len(way)) for way in ways)
        for word, ways in listed.items()
    ]
    errors, lengths = zip(*scores, strict=True)
    return 100 * sum(errors) / sum(lengths), 100 * sum(map(bool, errors)) / len(errors)


def main() -> Comparison:
    listed = read_lexicon(shared_data() / "corpora/mini-librispeech/cmudict.dict").unstressed().pronunciations

    def part(*lots: int) -> Lexicon:
        return Lexicon({word: listed[word] for word in listed if zlib.crc32(word.encode()) % 20 in lots})

    held_out, rest, started = part(0), part(*range(1, 20)), time.process_time()
    phones, words = error_rates(rest, held_out)
    details = {
        "% of words wrong": words,
        "held-out words": len(held_out.pronunciations),
        "CPU-seconds to train and guess": time.process_time() - started,
    }
    samples = {"95% of the words": [phones], "10% of the words": [error_rates(part(1, 2), held_out)[0]]}
    return Comparison("% of phones wrong", samples, more_is_better=False, details=details)


if __name__ == "__main__":
    run_benchmark(main)
