"""Grapheme-to-phoneme conversion by a joint-sequence model (Bisani and Ney, 2008).

A graphone is a letter with the phones that it stands for, which may be none. EM cuts each entry of the
lexicon into graphones, an n-gram is estimated over them, and a beam search finds a new word's best sequence.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from orchestrator.base.tensors import Array

Phones = tuple[str, ...]

_EM_ITERATIONS = 6
# EM starts from a preference for one phone to a letter.
_FIRST_WEIGHT_OF_OTHERS = 0.1
_ORDER = 7
_MOST_ACTIVE = 10
_BEAM_NATS = 8.0
_WORDS_PER_BATCH = 5000
_EDGE = 0
"""The letter, and the graphone, that comes before a word and after it."""


class G2p:
    def __init__(self, entries: Sequence[tuple[str, Phones]], span: int) -> None:
        """No letter stands for more than `span` phones, and no entry may need that."""
        letters = sorted({letter for word, _ in entries for letter in word})
        self._letters = {letter: number for number, letter in enumerate(letters, _EDGE + 1)}
        # Words are read from the end, as a suffix often settles the vowels before it.
        backwards = [(self._numbered(word), phones[::-1]) for word, phones in entries]
        graphones, sequences = _align(backwards, span)
        self._phones = [phones[::-1] for _, phones in graphones]
        self._sounds = np.array([bool(phones) for phones in self._phones])
        # Each letter's graphones have neighbouring numbers.
        self._bounds = np.searchsorted([letter for letter, _ in graphones], np.arange(len(letters) + 2))
        self._ngram = _Ngram(sequences, len(graphones))

    def pronounce(self, words: Sequence[str]) -> list[Phones]:
        """All letters must have been trained on. A word whose letters are never heard gets no phones."""
        found: dict[str, Phones] = {}
        for group in _by_length(words):
            for start in range(0, len(group), _WORDS_PER_BATCH):
                batch = group[start : start + _WORDS_PER_BATCH]
                paths = self._search(np.array([[*self._numbered(word), _EDGE] for word in batch]))
                for word, path in zip(batch, paths.tolist(), strict=True):
                    found[word] = tuple(chain.from_iterable(self._phones[each] for each in reversed(path)))
        return [found[word] for word in words]

    def _numbered(self, word: str) -> list[int]:
        return [self._letters[letter] for letter in reversed(word)]

    def _search(self, letters: Array) -> Array:
        """(words, letters) to the best graphones, in the same shape."""
        count = len(letters)
        words, scores, states = np.arange(count), np.zeros(count), np.full(count, self._ngram.start)
        paths = np.zeros((count, 0), np.int64)
        for column in letters.T:
            parts = [
                self._extend(rows, column[words[rows[0]]], states, scores) for rows in _equal(column[words])
            ]
            sources, graphones, states, scores = map(np.concatenate, zip(*parts, strict=True))
            kept = _best(words[sources], scores)
            words, states, scores = words[sources[kept]], states[kept], scores[kept]
            paths = np.column_stack([paths[sources[kept]], graphones[kept]])
        order = np.lexsort((-scores, ~self._sounds[paths].any(1), words))
        best: Array = paths[order[np.searchsorted(words[order], np.arange(count))]]
        return best

    def _extend(self, rows: Array, letter: int, states: Array, scores: Array) -> tuple[Array, ...]:
        """Each way to go on from these hypotheses: its hypothesis, graphone, state and score."""
        first = self._bounds[letter]
        steps, following = self._ngram.step(states[rows], first, self._bounds[letter + 1])
        row, column = np.nonzero(steps >= steps.max(1, keepdims=True) - _BEAM_NATS)
        return rows[row], first + column, following[row, column], scores[rows[row]] + steps[row, column]


def _by_length(words: Sequence[str]) -> Iterator[list[str]]:
    for rows in _equal(np.array([len(word) for word in words])) if words else ():
        yield [words[row] for row in rows]


def _equal(values: Array) -> list[Array]:
    """The places of each value."""
    order = np.argsort(values, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(values[order])) + 1)


def _best(words: Array, scores: Array) -> Array:
    """The hypotheses that stay active."""
    tops = np.full(words.max() + 1, -np.inf)
    np.maximum.at(tops, words, scores)
    near = np.flatnonzero(scores >= tops[words] - _BEAM_NATS)
    near = near[np.lexsort((-scores[near], words[near]))]
    ranks = np.arange(len(near)) - np.searchsorted(words[near], words[near])
    kept: Array = near[ranks < _MOST_ACTIVE]
    return kept


class _Lattices(NamedTuple):
    """Of the entries that have so many letters and phones."""

    arcs: list[Array]
    """arcs[k][i, j, entry] is the graphone in which letter i stands for the k phones from j on."""

    def forward(self, weights: Array, combine: np.ufunc) -> Array:
        """[i, j, entry] is the weight with which i letters stand for j phones."""
        letters, ends, count = self.arcs[0].shape
        reached = np.zeros((letters + 1, ends, count))
        reached[0, 0] = 1
        for i in range(letters):
            for k, arcs in enumerate(self.arcs):
                target = reached[i + 1, k:]
                combine(target, reached[i, : ends - k] * weights[arcs[i]], out=target)
        return reached

    def expected_counts(self, weights: Array) -> Array:
        before = self.forward(weights, np.add)
        after = _Lattices([arcs[::-1, ::-1] for arcs in self.arcs]).forward(weights, np.add)[::-1, ::-1]
        before /= np.maximum(before[-1, -1], np.finfo(float).tiny)
        counts = np.zeros_like(weights)
        for k, arcs in enumerate(self.arcs):
            around = before[:-1, : arcs.shape[1]] * after[1:, k:]
            counts += np.bincount(arcs.ravel(), around.ravel(), len(weights))
        return counts * weights

    def best_paths(self, weights: Array) -> Array:
        """(entries, letters)"""
        reached = self.forward(weights, np.maximum)
        letters, ends, count = self.arcs[0].shape
        entries, end, path = np.arange(count), np.full(count, ends - 1), []
        for i in reversed(range(letters)):
            starts = end - np.arange(len(self.arcs))[:, None]
            graphones = np.array(
                [arcs[i, np.maximum(j, 0), entries] for arcs, j in zip(self.arcs, starts, strict=True)]
            )
            ways = reached[i, np.maximum(starts, 0), entries] * weights[graphones]
            taken = np.where(starts < 0, -1, ways).argmax(0)
            path.append(graphones[taken, entries])
            end = end - taken
        return np.column_stack(path[::-1])


def _align(
    entries: Sequence[tuple[list[int], Phones]], span: int
) -> tuple[list[tuple[int, Phones]], list[Array]]:
    """The graphones in use, sorted by letter; and the entries as rows of their numbers."""
    graphones, lattices = _all_cuts(entries, span)
    weights = np.array([1.0 if len(phones) == 1 else _FIRST_WEIGHT_OF_OTHERS for _, phones in graphones])
    letters = np.array([letter for letter, _ in graphones])
    for _ in range(_EM_ITERATIONS):
        # The floor leaves every entry a path.
        counts = np.sum([each.expected_counts(weights) for each in lattices], 0) + 1e-3
        weights = counts / np.bincount(letters, counts)[letters]
    paths = [each.best_paths(weights) for each in lattices]
    used = np.unique(np.concatenate([each.ravel() for each in paths]))
    sequences = [np.searchsorted(used, each) + _EDGE + 1 for each in paths]
    return [(_EDGE, ()), *(graphones[each] for each in used)], sequences


def _all_cuts(
    entries: Sequence[tuple[list[int], Phones]], span: int
) -> tuple[list[tuple[int, Phones]], list[_Lattices]]:
    shapes = defaultdict(list)
    for letters, phones in entries:
        shapes[len(letters), len(phones)].append((letters, phones))
    runs: dict[Phones, int] = {}
    # A graphone's key is its letter, above the number of its run of phones.
    groups = []
    for (_, length), members in sorted(shapes.items()):
        spelt = np.array([letters for letters, _ in members]).T[:, None] << 32
        group = []
        for k in range(min(span, length) + 1):
            starts = range(length - k + 1)
            said = [[runs.setdefault(phones[j : j + k], len(runs)) for _, phones in members] for j in starts]
            keys = spelt | np.array(said)
            distinct, places = np.unique(keys, return_inverse=True)
            group.append((distinct, places.reshape(keys.shape).astype(np.int32)))
        groups.append(group)
    keys = np.unique(np.concatenate([distinct for group in groups for distinct, _ in group]))
    lattices = [
        _Lattices([np.searchsorted(keys, distinct).astype(np.int32)[places] for distinct, places in group])
        for group in groups
    ]
    phones_of = list(runs)
    return [(key >> 32, phones_of[key & 0xFFFFFFFF]) for key in keys.tolist()], lattices


class _Ngram:
    """Interpolated, modified Kneser-Ney. A state is an n-gram that was seen, and state 0 is the empty one."""

    def __init__(self, sequences: list[Array], size: int) -> None:
        padded = [np.pad(rows, ((0, 0), (1, 1)), constant_values=_EDGE) for rows in sequences]
        tokens = np.concatenate([rows.ravel() for rows in padded])
        places = np.concatenate([np.indices(rows.shape)[1].ravel() for rows in padded])
        # A state's key is that of its history, then its last token. So the keys of all orders are sorted.
        keys, suffixes, seen, firsts = [np.array([-1])], [np.array([0])], [np.array([0])], [1]
        ending = np.zeros(len(tokens), np.int64)
        for order in range(1, _ORDER + 1):
            at = np.flatnonzero(places >= order - 1)
            distinct, which = np.unique(ending[at - 1] * size + tokens[at], return_inverse=True)
            suffix = np.zeros(len(distinct), np.int64)
            suffix[which] = ending[at]
            ending[at] = firsts[-1] + which
            keys.append(distinct)
            suffixes.append(suffix)
            seen.append(np.bincount(which))
            firsts.append(firsts[-1] + len(distinct))
        self._size, self._keys, self._suffixes = size, np.concatenate(keys), np.concatenate(suffixes)
        self.start = 1 + _EDGE
        contexts = np.bincount(self._suffixes, minlength=firsts[-1])
        counts = np.where(contexts > 0, contexts, np.concatenate(seen))
        probabilities, backoffs = np.full(firsts[-1], 1 / size), np.ones(firsts[-1])
        for states in map(slice, firsts, firsts[1:]):
            histories, discounts = self._keys[states] // size, _discounts(counts[states])
            totals = np.bincount(histories, counts[states])[histories]
            backoffs[histories] = np.bincount(histories, discounts)[histories] / totals
            lower = backoffs[histories] * probabilities[self._suffixes[states]]
            probabilities[states] = (counts[states] - discounts) / totals + lower
        self._scores = np.log(probabilities, dtype=np.float32)
        self._backoffs = np.log(backoffs, dtype=np.float32)

    def step(self, states: Array, first: int, end: int) -> tuple[Array, Array]:
        """(states, tokens from `first` to `end`): the log probability, and the state that follows."""
        states, which = np.unique(states, return_inverse=True)
        scores = np.zeros((len(states), end - first), np.float32)
        following = np.zeros(scores.shape, np.int32)
        if (longer := states > 0).any():
            scores[longer], following[longer] = self.step(self._suffixes[states[longer]], first, end)
            scores += self._backoffs[states, None]
        low, high = (np.searchsorted(self._keys, states * self._size + token) for token in (first, end))
        rows = np.repeat(np.arange(len(states)), high - low)
        found = np.arange(len(rows)) + (high - np.cumsum(high - low))[rows]
        columns = self._keys[found] % self._size - first
        scores[rows, columns], following[rows, columns] = self._scores[found], found
        return scores[which], following[which]


def _discounts(counts: Array) -> Array:
    """Chen and Goodman's, for n-grams that are seen once, twice and more often."""
    times = np.bincount(np.minimum(counts, 5), minlength=6)[1:5] + 1
    levels = np.arange(1, 4)
    estimates = levels - (levels + 1) * times[0] / (times[0] + 2 * times[1]) * times[1:] / times[:-1]
    discounts: Array = np.clip(estimates, 0.1, 0.95 * levels)[np.minimum(counts, 3) - 1]
    return discounts
