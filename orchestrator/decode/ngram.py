"""Estimates an n-gram model, by interpolated modified Kneser-Ney smoothing (Chen and Goodman, 1998)."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from orchestrator.base.tensors import Array
from orchestrator.corpus.arpa import LOG10_OF_ZERO, SENTENCE_END, SENTENCE_START
from orchestrator.corpus.lm_text import NumberedText
from orchestrator.decode.ngram_model import NONE, Level, NgramModel, blocks, find_keys, keys_of

DEFAULT_SIZE = 1_500_000

# An n-gram keeps at least this much of its count, and gives up at least as much.
_LEAST_COUNT = 0.1
_MOST_DISCOUNTS = 3
# A dev set may be too small to show what a model is good for.
_LEAST_WEIGHT = 0.05
_WEIGHING_PASSES = 50


def estimate_arpa(
    sentences: Iterable[Sequence[str]],
    vocabulary: Iterable[str],
    order: int,
    path: Path,
    others: Sequence[NgramModel] = (),
    dev: Iterable[Sequence[str]] = (),
    size: int = DEFAULT_SIZE,
) -> Path:
    """The model has the words of the `sentences` too. It is mixed with the `others`, to suit `dev`."""
    text = NumberedText.of(sentences)
    models = [each.pruned(size) for each in (estimate(text, {*vocabulary, *text.words}, order), *others)]
    model = NgramModel.mixture(models, mixture_weights(models, list(dev))) if others else models[0]
    return model.pruned(size).write(path)


def mixture_weights(models: Sequence[NgramModel], dev: Sequence[Sequence[str]]) -> list[float]:
    """Those that make the sentences likeliest, by expectation-maximisation. With none, they are equal."""
    weights = np.full(len(models), 1 / len(models))
    scores = np.stack([model.score(dev) for model in models], 1)
    likelihoods = 10 ** scores[scores.max(1) > LOG10_OF_ZERO]
    for _ in range(_WEIGHING_PASSES if len(likelihoods) else 0):
        shares = likelihoods * weights
        weights = np.maximum((shares / shares.sum(1, keepdims=True)).mean(0), _LEAST_WEIGHT)
        weights /= weights.sum()
    return list(weights)


def estimate(text: NumberedText, vocabulary: Iterable[str], order: int) -> NgramModel:
    """A word outside the `vocabulary` breaks its sentence: no n-gram holds it or reaches across it.

    Words that the text lacks share in what the discount of the unigrams frees.
    """
    words = sorted({*vocabulary, SENTENCE_START, SENTENCE_END})
    levels: list[Level] = []
    model, start = NgramModel(words, levels), words.index(SENTENCE_START)
    keys, counts = _count(model.numbers(text.words)[text.numbers], start, len(words), order)
    suffixes = _suffixes(keys, len(words))
    for length in range(1, len(keys)):
        # Below the top, an n-gram counts once for each different word before it, and each time there is none.
        np.subtract.at(counts[length - 1], suffixes[length], counts[length] - 1)
    counts[0][start] = 0
    shorter = np.array([1 / (len(words) - 1)], np.float32)
    while keys:
        level = Level.of(keys.pop(0))
        shorter, backoffs = _smoothed(level.keys, counts.pop(0), suffixes.pop(0), shorter, len(words))
        np.log10(shorter, out=level.log10_probabilities)
        if levels:
            levels[-1].log10_backoffs[:] = np.log10(backoffs)
        levels.append(level)
    levels[0].log10_probabilities[start] = LOG10_OF_ZERO
    return model


def _count(numbers: Array, start: int, size: int, order: int) -> tuple[list[Array], list[Array]]:
    """For each length, the keys of the n-grams and how often each is seen."""
    keys, counts = [np.arange(size)], [np.zeros(size, np.int32)]
    np.add.at(counts[0], numbers[numbers != NONE], np.int32(1))
    # For each place in the text: the row of the n-gram that ends there, and the word that goes on from it.
    rows, following = numbers, np.roll(numbers, -1)
    following[following == start] = NONE
    for length in range(2, order + 1):
        seen = np.empty(len(rows), np.int64)
        for block in blocks(len(rows)):
            seen[block] = keys_of(rows[block], following[block], size)
        seen.sort()
        seen = seen[np.searchsorted(seen, 0) :]
        if not len(seen):
            break
        firsts = np.flatnonzero(np.append(True, seen[1:] != seen[:-1]))
        keys.append(seen[firsts])
        total, seen = len(seen), firsts
        counts.append(np.diff(firsts, append=total).astype(np.int32))
        if length < order:
            for block in blocks(len(rows)):
                rows[block] = find_keys(keys[-1], keys_of(rows[block], following[block], size))
            rows = np.roll(rows, 1)
    return keys, counts


def _suffixes(keys: Sequence[Array], size: int) -> list[Array]:
    """For each n-gram, the row of the one that lacks its first word."""
    suffixes = [np.zeros(size, np.int32)]
    for length in range(1, len(keys)):
        suffixes.append(np.empty(len(keys[length]), np.int32))
        for block in blocks(len(keys[length])):
            histories, words = np.divmod(keys[length][block], size)
            suffixes[-1][block] = find_keys(keys[length - 1], keys_of(suffixes[-2][histories], words, size))
    return suffixes


def _smoothed(keys: Array, counts: Array, suffixes: Array, shorter: Array, size: int) -> tuple[Array, Array]:
    """A level's probabilities, from the `shorter` ones of the level below, and that level's backoffs."""
    kinds = np.minimum(counts, _MOST_DISCOUNTS).astype(np.uint8)
    discounts, totals, freed = _discounts(counts), np.zeros(len(shorter)), np.zeros(len(shorter))
    for block in blocks(len(keys)):
        np.add.at(totals, keys[block] // size, counts[block].astype(float))
        np.add.at(freed, keys[block] // size, discounts[kinds[block]])
    freed[totals == 0] = 1
    backoffs = np.divide(freed, np.maximum(totals, 1, out=totals), out=freed)
    probabilities = np.empty(len(keys), np.float32)
    for block in blocks(len(keys)):
        histories = keys[block] // size
        own = (counts[block] - discounts[kinds[block]]) / totals[histories]
        probabilities[block] = own + backoffs[histories] * shorter[suffixes[block]]
    return probabilities, backoffs


def _discounts(counts: Array) -> Array:
    """By count, from 0. A small text gives wild estimates or none, so none may be below the one before."""
    having = [int(np.count_nonzero(counts == times)) for times in range(_MOST_DISCOUNTS + 2)]
    plain = having[1] / max(having[1] + 2 * having[2], 1)
    discounts = [0.0, min(max(plain, _LEAST_COUNT), 1 - _LEAST_COUNT)]
    for times in range(2, _MOST_DISCOUNTS + 1):
        share = having[times + 1] / having[times] if having[times] and having[times + 1] else np.inf
        own = times - (times + 1) * discounts[1] * share
        discounts.append(min(max(own, discounts[-1]), times - _LEAST_COUNT))
    return np.array(discounts)
