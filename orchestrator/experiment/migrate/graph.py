"""The first release kept no lexicon, LM or tree beside a graph, so they are read back out of it."""

import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import kaldifst

from orchestrator.corpus.arpa import SENTENCE_END, SENTENCE_START, Ngram
from orchestrator.errors import DamagedFileError

_START, _BLANK, _SILENCE = "<start>", "<blk>", "<sil>"
_HIGHEST_ORDER = 10
_LOG10_OF_ZERO = -99.0


class _Arc(NamedTuple):
    unit: str
    """Empty where the language model backs off, or a homophone ends."""
    begins: bool
    word: int
    cost: float
    target: int


class OldGraph:
    def __init__(self, path: Path, tokens: list[str], words: list[str]) -> None:
        """`tokens` and `words` are by label."""
        if (fst := kaldifst.StdFst.read(str(path))) is None:
            raise DamagedFileError(path, "it is not a decoding graph")
        self._fst, self._words = fst, words
        self._begins = [token.endswith(_START) for token in tokens]
        units = [token.removesuffix(_START) for token in tokens[1:]]
        # LF-MMI's tokens are a unit and a pdf.
        self._units = ["", *(units if units[0] == _BLANK else (unit.rpartition("/")[0] for unit in units))]
        self._unigrams = fst.start
        while backoff := self._backoff(self._unigrams):
            self._unigrams = backoff.target

    def pronunciations(self) -> dict[str, list[tuple[str, ...]]]:
        found: dict[str, list[tuple[str, ...]]] = {}
        for word, units, *_ in sorted(self._spoken(self._unigrams)):
            found.setdefault(word, []).append(units)
        return found

    def biphones(self, units: list[str]) -> list[tuple[int, int]]:
        """Of LF-MMI, with `units` counted from 1. Silence after silence stands for one that no word has."""
        phones, pdfs = [_SILENCE, *units], len(self._units) // 2
        wanted = range(len(phones), pdfs // 2)
        found: dict[int, tuple[int, int]] = {}
        for state in range(self._fst.num_states):
            if len(found) == len(wanted):
                break
            # A unit is entered by its first pdf, and held by its second.
            read = [(arc.ilabel - 1) % pdfs for arc in kaldifst.ArcIterator(self._fst, state) if arc.ilabel]
            before = next((self._units[pdf + 1] for pdf in read if pdf % 2), _SILENCE)
            for pdf in read:
                if pdf % 2 == 0 and pdf // 2 in wanted:
                    found[pdf // 2] = phones.index(before), phones.index(self._units[pdf + 1])
        return [found.get(unit, (0, 0)) for unit in wanted]

    def ngrams(self) -> Iterator[Ngram]:
        """A history has n-grams of its own if it leads to another state than its shorter forms do."""
        look = cache(self._look)
        looks: dict[tuple[str, ...], int] = {(): look(self._unigrams)}
        level: dict[tuple[str, ...], int] = {(): self._unigrams}
        for _ in range(_HIGHEST_ORDER):
            histories, level = level, {}
            for history, state in histories.items():
                steps = {word: (cost, end) for word, _, cost, end in self._spoken(state)}
                if not history:
                    steps[SENTENCE_START] = math.inf, self._fst.start
                if (final := self._final(state)) < math.inf or not history:
                    yield Ngram([*history, SENTENCE_END], _log10(final), 0)
                for word, (cost, end) in steps.items():
                    ngram, backoff = (*history, word), None
                    shorter = next(ngram[k:] for k in range(1, len(ngram) + 1) if ngram[k:] in looks)
                    if look(end) != looks[shorter] and (backoff := self._backoff(end)):
                        looks[ngram], level[ngram] = look(end), end
                    yield Ngram(list(ngram), _log10(cost), _log10(backoff.cost) if backoff else 0)

    def _spoken(self, state: int) -> Iterator[tuple[str, tuple[str, ...], float, int]]:
        """Each way through one word: the word, its units, its cost and the state after it."""
        ways: list[tuple[tuple[str, ...], int, float, int]]
        ways = [((arc.unit,), arc.word, arc.cost, arc.target) for arc in self._arcs(state) if arc.begins]
        while ways:
            units, word, cost, state = ways.pop()
            arcs = self._arcs(state)
            if any(arc.begins for arc in arcs) or self._final(state) < math.inf:
                yield self._words[word], units, cost, state
                continue
            for arc in arcs:
                longer = (*units, arc.unit) if arc.unit else units
                ways.append((longer, word or arc.word, cost + arc.cost, arc.target))

    def _look(self, state: int) -> int:
        """The same for all states that differ only in the unit before them."""
        return hash((self._final(state), frozenset(arc[:-1] for arc in self._arcs(state))))

    def _backoff(self, state: int) -> _Arc | None:
        return next((arc for arc in self._arcs(state) if not arc.unit), None)

    def _final(self, state: int) -> float:
        return float(self._fst.final(state).value)

    def _arcs(self, state: int) -> list[_Arc]:
        """Without blanks, silence and the loops that prolong a unit."""
        arcs = []
        for arc in kaldifst.ArcIterator(self._fst, state):
            label, target = arc.ilabel, arc.nextstate
            unit, begins = self._units[label], self._begins[label]
            if unit == _BLANK and target != state:
                # Only after a blank can any unit follow.
                return self._arcs(target)
            if unit != _SILENCE and (begins or target != state):
                arcs.append(_Arc(unit, begins, arc.olabel, arc.weight.value, target))
        return arcs


def _log10(cost: float) -> float:
    return max(-cost / math.log(10), _LOG10_OF_ZERO)
