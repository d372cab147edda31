"""Estimates an n-gram model from sentences, by interpolated Kneser-Ney smoothing."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

from orchestrator.base.files import atomic_writer
from orchestrator.corpus.arpa import SENTENCE_END, SENTENCE_START, Ngram

_Ngram = tuple[str, ...]
_Model = tuple[dict[_Ngram, float], dict[_Ngram, float]]
"""Probabilities and backoff weights."""

# A small text can lack n-grams that are seen once or twice, and the estimate then goes to 0 or 1.
_DISCOUNT_RANGE = 0.1, 0.9
# What rounding leaves of a history whose every word is listed.
_LEAST_MASS = 1e-6
_MARKS = {SENTENCE_START, SENTENCE_END}


def estimate_arpa(
    sentences: Iterable[Sequence[str]],
    vocabulary: Iterable[str],
    order: int,
    path: Path,
    other: Iterable[Ngram] = (),
) -> Path:
    """Words of `vocabulary` that no sentence has share in what the discount of the unigrams frees.

    Given the n-grams of an `other` model, the result is the mean of the two.
    """
    counts = _counts(sentences, order)
    words = {*vocabulary, SENTENCE_END, *(word for (word,) in counts[0])} - {SENTENCE_START}
    counts[0].update({(word,): 0 for word in words})
    probabilities: dict[_Ngram, float] = {(): 1 / len(words), (SENTENCE_START,): 0.0}
    backoffs: dict[_Ngram, float] = {}
    for seen in counts:
        discount = _discount(seen)
        totals: Counter[_Ngram] = Counter()
        kinds: Counter[_Ngram] = Counter()
        for ngram, times in seen.items():
            totals[ngram[:-1]] += times
            kinds[ngram[:-1]] += times > 0
        backoffs |= {history: discount * kinds[history] / total for history, total in totals.items()}
        for ngram, times in seen.items():
            own = max(times - discount, 0) / totals[ngram[:-1]]
            probabilities[ngram] = own + backoffs[ngram[:-1]] * probabilities[ngram[1:]]
    del probabilities[()]
    if (theirs := _as_model(other))[0]:
        probabilities, backoffs = _mean((probabilities, backoffs), theirs)
    sections = [list(same) for _, same in groupby(sorted(probabilities, key=len), len)]
    with atomic_writer(path) as stream:
        stream.writelines(f"{line}\n".encode() for line in _lines(sections, probabilities, backoffs))
    return path


def _as_model(ngrams: Iterable[Ngram]) -> _Model:
    probabilities, backoffs = {}, {}
    for words, probability, backoff in ngrams:
        probabilities[ngram := tuple(words)] = 10**probability
        if backoff:
            backoffs[ngram] = 10**backoff
    return probabilities, backoffs


def _mean(one: _Model, other: _Model) -> _Model:
    """It lists the n-grams of both, and its backoff weights make each history's words sum to 1 again."""
    listed = sorted(one[0].keys() | other[0].keys(), key=lambda ngram: (len(ngram), ngram))
    probabilities = {ngram: (_probability(one, ngram) + _probability(other, ngram)) / 2 for ngram in listed}
    mean: _Model = probabilities, {}
    for history, same in groupby(listed, lambda ngram: ngram[:-1]):
        if history:
            ngrams = list(same)
            left = 1 - sum(map(probabilities.__getitem__, ngrams))
            below = 1 - sum(_probability(mean, ngram[1:]) for ngram in ngrams)
            mean[1][history] = max(left, _LEAST_MASS) / max(below, _LEAST_MASS)
    return mean


def _probability(model: _Model, ngram: _Ngram) -> float:
    probabilities, backoffs = model
    if ngram in probabilities or not ngram:
        return probabilities.get(ngram, 0.0)
    return backoffs.get(ngram[:-1], 1.0) * _probability(model, ngram[1:])


def _counts(sentences: Iterable[Sequence[str]], order: int) -> list[Counter[_Ngram]]:
    """By length. Below the top, an n-gram counts the words that it follows, unless it starts a sentence."""
    counts: list[Counter[_Ngram]] = [Counter() for _ in range(order)]
    for sentence in sentences:
        words = (SENTENCE_START, *(word for word in sentence if word not in _MARKS), SENTENCE_END)
        for end in range(2, len(words) + 1):
            ngram = words[max(end - order, 0) : end]
            counts[len(ngram) - 1][ngram] += 1
    for length in reversed(range(1, order)):
        counts[length - 1].update(ngram[1:] for ngram in counts[length])
    return counts


def _discount(seen: Counter[_Ngram]) -> float:
    times = Counter(seen.values())
    low, high = _DISCOUNT_RANGE
    return min(max(times[1] / max(times[1] + 2 * times[2], 1), low), high)


def _lines(
    sections: list[list[_Ngram]], probabilities: dict[_Ngram, float], backoffs: dict[_Ngram, float]
) -> Iterator[str]:
    yield "\\data\\"
    yield from (f"ngram {length}={len(ngrams)}" for length, ngrams in enumerate(sections, 1))
    for length, ngrams in enumerate(sections, 1):
        yield f"\n\\{length}-grams:"
        for ngram in sorted(ngrams):
            probability = f"{math.log10(probabilities[ngram]):.6f}" if probabilities[ngram] else "-99"
            backoff = f"\t{math.log10(backoffs[ngram]):.6f}" if ngram in backoffs else ""
            yield f"{probability}\t{' '.join(ngram)}{backoff}"
    yield "\n\\end\\"
