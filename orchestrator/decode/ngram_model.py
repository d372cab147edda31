"""A backoff n-gram model in arrays. It is read, looked up, mixed, pruned and written a level at a time."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from orchestrator.base.files import atomic_writer
from orchestrator.base.tensors import Array
from orchestrator.corpus.arpa import LOG10_OF_ZERO, SENTENCE_END, SENTENCE_START, ArpaReader, Ngram

NONE = -1
"""The number of a word, or the row of an n-gram, that a model lacks."""

_BLOCK = 2**19
# Less than this is what rounding leaves of a history whose every word is listed.
_LEAST_MASS = 1e-5


class Level(NamedTuple):
    """The n-grams of one length."""

    keys: Array
    """Sorted. A key is the history's row in the level below times the number of words, plus the last word."""
    log10_probabilities: Array
    log10_backoffs: Array

    @classmethod
    def of(cls, keys: Array) -> Self:
        return cls(keys, np.zeros(len(keys), np.float32), np.zeros(len(keys), np.float32))


def blocks(count: int) -> Iterator[slice]:
    """Work on a block at a time needs little memory besides its result."""
    return (slice(start, min(start + _BLOCK, count)) for start in range(0, count, _BLOCK))


def find_keys(keys: Array, wanted: Array) -> Array:
    """Their rows in the sorted `keys`, or NONE."""
    rows = np.full(len(wanted), NONE, np.int32)
    for block in blocks(len(wanted) if len(keys) else 0):
        # Searches in order stay in the cache.
        order = np.argsort(wanted[block])
        ordered = wanted[block][order]
        places = np.minimum(np.searchsorted(keys, ordered), len(keys) - 1)
        rows[block][order] = np.where(keys[places] == ordered, places, NONE)
    return rows


def keys_of(histories: Array, words: Array, size: int) -> Array:
    """Negative where either is NONE. `size` is the number of words."""
    return np.where(words == NONE, NONE, histories.astype(np.int64) * size + words)


@dataclass(frozen=True)
class NgramModel:
    words: Sequence[str]
    """A word's number is its place here, and the row of its unigram. `<s>` and `</s>` are among them."""
    levels: Sequence[Level]
    """From the unigrams up. Every n-gram's history is in the level below."""

    @classmethod
    def read(cls, path: Path, names: Mapping[str, str] | None = None) -> Self:
        return cls.of(ArpaReader(path).ngrams(), names)

    @classmethod
    def of(cls, ngrams: Iterable[Ngram], names: Mapping[str, str] | None = None) -> Self:
        """Given `names`, it has only the words that are keys there, each under its value.

        As in a graph, an n-gram without its history is left out, and the likelier of two entries counts.
        """
        numbers = {SENTENCE_START: 0, SENTENCE_END: 1}
        listed: dict[int, tuple[array[int], array[float]]] = defaultdict(lambda: (array("i"), array("f")))
        for words, probability, backoff in ngrams:
            places, values = listed[len(words)]
            places.extend([numbers.setdefault(word, len(numbers)) for word in words])
            values.extend((probability, backoff))
        marks = {SENTENCE_START: SENTENCE_START, SENTENCE_END: SENTENCE_END}
        named = list(numbers) if names is None else list(map({**names, **marks}.get, numbers))
        vocabulary = sorted(set(filter(None, named)))
        levels = [Level.of(np.arange(len(vocabulary)))]
        model = cls(vocabulary, levels)
        renumbered = model.numbers(named)
        levels[0].log10_probabilities[:] = LOG10_OF_ZERO
        for length in range(1, max(listed, default=0) + 1):
            places, values = listed[length]
            table = renumbered[np.asarray(places)].reshape(-1, length)
            weights, keys = np.asarray(values).reshape(-1, 2), model._keys(table)
            order = np.lexsort((-weights[:, 0], keys))
            order = order[(keys[order] >= 0) & (np.diff(keys[order], prepend=NONE) > 0)]
            if length == 1:
                levels[0].log10_probabilities[keys[order]] = weights[order, 0]
                levels[0].log10_backoffs[keys[order]] = weights[order, 1]
            else:
                levels.append(Level(keys[order], weights[order, 0], weights[order, 1]))
        return model

    @property
    def order(self) -> int:
        return len(self.levels)

    @property
    def size(self) -> int:
        """The number of n-grams of two words or more."""
        return sum(len(level.keys) for level in self.levels[1:])

    def numbers(self, words: Iterable[str | None]) -> Array:
        return np.array([self._numbers.get(word, NONE) for word in words], np.int32)

    @cached_property
    def _numbers(self) -> dict[str | None, int]:
        return {word: number for number, word in enumerate(self.words)}

    def rows(self, ngrams: Array) -> Array:
        """Where each of [n-gram, word] is in its level, or NONE."""
        if ngrams.shape[1] == 1:
            return ngrams[:, 0]
        return find_keys(self.levels[ngrams.shape[1] - 1].keys, self._keys(ngrams))

    def _keys(self, ngrams: Array) -> Array:
        histories = self.rows(ngrams[:, :-1]) if ngrams.shape[1] > 1 else np.zeros(len(ngrams), np.int32)
        return keys_of(histories, ngrams[:, -1], len(self.words))

    def ngrams(self, length: int, rows: slice | Array = slice(None)) -> Array:
        """[n-gram, word]: the opposite of `rows`."""
        columns = []
        for level in reversed(self.levels[:length]):
            rows, words = np.divmod(level.keys[rows], len(self.words))
            columns.append(words.astype(np.int32))
        return np.stack(columns[::-1], 1)

    def log10_probabilities(self, ngrams: Array) -> Array:
        """Of the last word of each of [n-gram, word], after the others. Pad short histories with NONE.

        They may have any length. A last word that the model lacks gets `LOG10_OF_ZERO`.
        """
        result, left = np.zeros(len(ngrams)), np.arange(len(ngrams))
        for length in range(min(ngrams.shape[1], self.order), 1, -1):
            level, histories = self.levels[length - 1], self.rows(ngrams[left, -length:-1])
            rows = find_keys(level.keys, keys_of(histories, ngrams[left, -1], len(self.words)))
            found = rows != NONE
            result[left[found]] += level.log10_probabilities[rows[found]]
            backs_off = ~found & (histories != NONE)
            result[left[backs_off]] += self.levels[length - 2].log10_backoffs[histories[backs_off]]
            left = left[~found]
        result[left] += self.levels[0].log10_probabilities[ngrams[left, -1]]
        return np.where(ngrams[:, -1] == NONE, LOG10_OF_ZERO, result)

    def score(self, sentences: Iterable[Sequence[str]]) -> Array:
        """The log10 probability of each sentence's words and then of its `</s>`, all end to end."""
        before = [*[None] * self.order, SENTENCE_START]
        words = [word for sentence in sentences for word in (*before, *sentence, SENTENCE_END)]
        places = np.flatnonzero([word not in (None, SENTENCE_START) for word in words])
        return self.log10_probabilities(self.numbers(words)[places[:, None] + np.arange(1 - self.order, 1)])

    def pruned(self, size: int) -> "NgramModel":
        """With all its words, and the `size` longer n-grams that matter most (Stolcke, 1998)."""
        if self.size <= size:
            return self
        worths = list(self._worths())
        for length in range(self.order, 2, -1):
            # A history stays as long as one of its n-grams does.
            for block in blocks(len(worths[length - 2])):
                np.maximum.at(worths[length - 3], self._histories(length, block), worths[length - 2][block])
        threshold = np.partition(np.concatenate(worths), -size - 1)[-size - 1]
        levels = [self.levels[0]._replace(log10_backoffs=np.zeros(len(self.words), np.float32))]
        below = self.levels[0].keys
        for level, worth in zip(self.levels[1:], worths, strict=True):
            if len(kept := np.flatnonzero(worth > threshold)):
                histories, words = np.divmod(level.keys[kept], len(self.words))
                levels.append(Level.of(keys_of(find_keys(below, histories), words, len(self.words))))
                levels[-1].log10_probabilities[:], below = level.log10_probabilities[kept], kept
        return NgramModel(self.words, levels)._normalised()

    def _worths(self) -> Iterator[Array]:
        """For each level from the bigrams: the relative entropy that the loss of each n-gram would cost."""
        seen = 10 ** self.levels[0].log10_probabilities
        start, end = self.numbers([SENTENCE_START, SENTENCE_END])
        seen[start] = seen[end]
        for length, level in enumerate(self.levels[1:], 2):
            worths, following = np.empty((2, len(level.keys)), np.float32)
            shorter, left, below = self._masses(length)
            left, below = np.maximum(left, _LEAST_MASS), np.maximum(below, _LEAST_MASS)
            for block in blocks(len(level.keys)):
                rows = self._histories(length, block)
                own, other = (
                    10 ** each[block].astype(float) for each in (level.log10_probabilities, shorter)
                )
                backoff = np.log((left[rows] + own) / (below[rows] + other))
                change = backoff - np.log(left[rows] / below[rows])
                worths[block] = seen[rows] * (own * (np.log(own / other) - backoff) - left[rows] * change)
                following[block] = seen[rows] * own
            seen = following
            yield worths

    def _histories(self, length: int, block: slice) -> Array:
        return self.levels[length - 1].keys[block] // len(self.words)

    def _masses(self, length: int) -> tuple[Array, Array, Array]:
        """Each n-gram's log10 probability without its first word. Then, for each history, what is left for
        the words that it does not list, and what those have after the shorter history.
        """
        level = self.levels[length - 1]
        shorter = np.empty(len(level.keys), np.float32)
        left, below = np.ones((2, len(self.levels[length - 2].keys)))
        for block in blocks(len(level.keys)):
            shorter[block] = self.log10_probabilities(self.ngrams(length, block)[:, 1:])
            for rest, listed in ((left, level.log10_probabilities), (below, shorter)):
                np.subtract.at(rest, self._histories(length, block), 10 ** listed[block].astype(float))
        return shorter, left, below

    def _normalised(self) -> Self:
        """Sets its backoff weights, so that each history's words sum to 1."""
        for length in range(2, self.order + 1):
            _, left, below = self._masses(length)
            share = np.maximum(left, _LEAST_MASS) / np.where(below > _LEAST_MASS, below, 1)
            self.levels[length - 2].log10_backoffs[:] = np.log10(share)
        return self

    @classmethod
    def mixture(cls, models: Sequence["NgramModel"], weights: Iterable[float]) -> Self:
        """It lists the n-grams of all, each with the weighted mean of its probabilities."""
        words = sorted({word for model in models for word in model.words})
        levels = [Level.of(np.arange(len(words)))]
        mixed = cls(words, levels)
        for length in range(2, max(model.order for model in models) + 1):
            deep = (model for model in models if model.order >= length)
            keys = [mixed._keys(mixed.numbers(model.words)[model.ngrams(length)]) for model in deep]
            levels.append(Level.of(np.unique_counts(np.concatenate(keys)).values))
        parts = [(model, model.numbers(words), weight) for model, weight in zip(models, weights, strict=True)]
        for length, level in enumerate(levels, 1):
            for block in blocks(len(level.keys)):
                ngrams = mixed.ngrams(length, block)
                each = (weight * 10 ** part.log10_probabilities(own[ngrams]) for part, own, weight in parts)
                level.log10_probabilities[block] = np.log10(sum(each))
        # A model may have lost words, or give some of its mass to <s>.
        unigrams = levels[0].log10_probabilities
        unigrams[mixed.numbers([SENTENCE_START])] = LOG10_OF_ZERO
        unigrams -= np.log10(np.sum(10 ** unigrams.astype(float)))
        return mixed._normalised()

    def write(self, path: Path) -> Path:
        """In ARPA format."""
        levels = [(length, level) for length, level in enumerate(self.levels, 1) if len(level.keys)]
        words = np.array(self.words, object)
        with atomic_writer(path) as stream:
            counts = "".join(f"ngram {length}={len(level.keys)}\n" for length, level in levels)
            stream.write(f"\\data\\\n{counts}".encode())
            for length, (keys, probabilities, backoffs) in levels:
                stream.write(f"\n\\{length}-grams:\n".encode())
                for block in blocks(len(keys)):
                    texts = map(" ".join, zip(*words[self.ngrams(length, block).T], strict=True))
                    rows = zip(probabilities[block].tolist(), texts, backoffs[block].tolist(), strict=True)
                    lines = (
                        f"{own:.6f}\t{text}\t{backoff:.6f}\n" if backoff else f"{own:.6f}\t{text}\n"
                        for own, text, backoff in rows
                    )
                    stream.write("".join(lines).encode())
            stream.write(b"\n\\end\\\n")
        return path
