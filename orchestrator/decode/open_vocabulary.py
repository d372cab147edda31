"""Words that the language model lacks. The graph spells them piece by piece, under an n-gram of spellings.

A piece is a unit as an output label. `symbols.py` tells their numbers.
"""

import math
from collections.abc import Container, Mapping

import kaldifst
import numpy as np

from orchestrator.corpus.arpa import SENTENCE_START
from orchestrator.corpus.lm_text import NumberedText
from orchestrator.corpus.text import is_marker
from orchestrator.decode.ngram import estimate
from orchestrator.decode.symbols import word_start_label
from orchestrator.units import WORD_END
from orchestrator.units.lexicon import Lexicon

_ORDER = 4
_MOST_NGRAMS = 20_000
_NATS = math.log(10)
# After epsilon and blank.
_FIRST_TOKEN = 2
_START = -1

_Ngram = tuple[int, ...]
"""Places in the lexicon's units, perhaps after `_START`."""


def share_of_new_words(counts: Mapping[str, int], known_elsewhere: Container[str]) -> float:
    """Good and Turing's estimate: that of the training words which would be new, but for their one use."""
    once = sum(count == 1 and word not in known_elsewhere for word, count in counts.items())
    return (once + 1) / (sum(counts.values()) + 2)


def add_spelling(
    graph: kaldifst.StdVectorFst, lexicon: Lexicon, words: int, backoff: int, share: float
) -> None:
    """To L ∘ G, which has so many `words` and reads `backoff` as it backs off. New words get that `share`."""
    units, ngrams = lexicon.units, _ngrams_of_spellings(lexicon)
    between_words, empty_piece = _state_of_unigrams(graph, backoff), words + 2 * len(units) + 1
    histories = dict.fromkeys(ngram[:-1] for ngram in ngrams if ngram[:-1] != (_START,))
    states: dict[_Ngram, int] = {history: graph.add_state() for history in histories}

    def state_after(ngram: _Ngram) -> int:
        return next(states[ngram[k:]] for k in range(len(ngram) + 1) if ngram[k:] in states)

    for ngram, (cost, backoff_cost) in ngrams.items():
        unit = ngram[-1]
        token, piece = unit + _FIRST_TOKEN, words + 1 + unit
        target = between_words if units[unit].endswith(WORD_END) else state_after(ngram)
        if ngram[:-1] == (_START,):
            first = word_start_label(token, len(units) + 1)
            graph.add_arc(between_words, kaldifst.StdArc(first, piece, cost - math.log(share), target))
        else:
            graph.add_arc(states[ngram[:-1]], kaldifst.StdArc(token, piece + len(units), cost, target))
        if ngram in states:
            shorter = state_after(ngram[1:])
            graph.add_arc(states[ngram], kaldifst.StdArc(backoff, empty_piece, backoff_cost, shorter))


def _ngrams_of_spellings(lexicon: Lexicon) -> dict[_Ngram, tuple[float, float]]:
    """With their costs, and those of backing off from them. Each word counts once, as a rare word would."""
    units = lexicon.units
    # Numbers stand for the units, of which one may be written like a sentence mark.
    names = {unit: str(place) for place, unit in enumerate(units)}
    spelt = [names[unit] for unit in units if unit == WORD_END or not is_marker(unit)]
    spellings = (list(map(names.__getitem__, ways[0])) for ways in lexicon.pronunciations.values())
    model = estimate(NumberedText.of(spellings), spelt, _ORDER).pruned(_MOST_NGRAMS)
    places = np.array([int(name) if name.isdecimal() else _START for name in model.words])
    # A word does not back off from its start, so that just its first unit is read as one that begins a word.
    openings = np.column_stack(np.broadcast_arrays(model.numbers([SENTENCE_START]), model.numbers(spelt)))
    tables = [(openings, model.log10_probabilities(openings), np.zeros(len(openings)))]
    tables += [(model.ngrams(length), *level[1:]) for length, level in enumerate(model.levels, 1)]
    return {
        tuple(ngram): (-_NATS * probability, -_NATS * weight)
        for rows, *log10s in tables
        for ngram, probability, weight in zip(
            *(each.tolist() for each in (places[rows], *log10s)), strict=True
        )
        if ngram[-1] != _START
    }


def _state_of_unigrams(graph: kaldifst.StdVectorFst, backoff: int) -> int:
    state = graph.start
    while shorter := [arc.nextstate for arc in kaldifst.ArcIterator(graph, state) if arc.ilabel == backoff]:
        (state,) = shorter
    return int(state)
