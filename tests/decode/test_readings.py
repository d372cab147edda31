"""Confidences, n-best lists and favoured words."""

import itertools
import math
import random
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.decode import beam, graph
from orchestrator.decode.favoured import write_favouring
from orchestrator.decode.graph import build_graph, ctc_topology
from orchestrator.decode.nbest import Alternative, in_a_row
from orchestrator.decode.ngram import estimate_arpa
from orchestrator.decode.recognised import Span
from orchestrator.decode.search import Searcher, Weights
from orchestrator.objectives.lfmmi.topology import topology_of
from orchestrator.units.lexicon import Lexicon
from tests.decode.test_greedy_and_times import LETTERS, greedy
from tests.decode.test_open_vocabulary import CHARACTERS, SUBWORDS, said, searcher_for
from tests.decode.test_search import (
    GRID,
    TRICKY,
    acoustic_costs,
    arpa_text,
    lm_cost,
    noise,
    random_model,
    spoken,
    unigram_graph,
)
from tests.objectives.lfmmi import test_graph as chain

PLAIN = Weights(1, 0)
LEXICON = Lexicon({"AB": [("a", "b")], "CB": [("c", "b")], "D": [("d",)]})


def recognise(searcher, scores, weights=PLAIN, **wanted):
    (found,) = searcher.recognise([scores], weights, **wanted)
    return found


@pytest.mark.parametrize("seed", range(4))
def test_the_nbest_list_is_the_brute_force_one(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(beam, "_MOST_LINKS_PER_FRAME", 10**6)
    model, weights, scores = random_model(random.Random(seed), 2), GRID[2 * seed], noise(seed, 5, 4)
    (tmp_path / "lm").write_text(arpa_text(model, 2))
    build_graph(TRICKY, tmp_path / "lm", tmp_path)
    costs = {
        words: cost
        + weights.lm_weight * lm_cost(model, 2, words)
        + weights.word_insertion_penalty * len(words)
        for words, cost in acoustic_costs(scores).items()
    }
    found = recognise(Searcher(tmp_path, 1000, 10**6), scores, weights, nbest=20)
    expected = np.sort(list(costs.values()))[:20]
    assert found.nbest[0].words == found.words and len({tuple(words) for words, _ in found.nbest}) == 20
    np.testing.assert_allclose([costs[tuple(words)] for words, _ in found.nbest], expected, atol=5e-3)
    np.testing.assert_allclose([cost for _, cost in found.nbest], expected - expected[0], atol=5e-3)


def test_a_sure_network_and_many_homophones_still_give_n_readings(tmp_path):
    searcher = Searcher(unigram_graph(tmp_path, LEXICON), 16, 100)
    assert len(recognise(searcher, spoken(LEXICON, "a b - d", -20), nbest=3).nbest) == 3
    searcher = Searcher(unigram_graph(tmp_path, TRICKY), 16, 100)
    assert len(recognise(searcher, spoken(TRICKY, "c - " * 100), nbest=5).nbest) == 5


def test_a_known_word_is_not_listed_again_as_spelt(tmp_path):
    found = recognise(searcher_for(tmp_path), said("c a t _", others=-9), nbest=8)
    assert len({tuple(words) for words, _ in found.nbest}) == 8


@given(st.lists(st.lists(st.integers(0, 9), max_size=3), max_size=4), st.integers(1, 12))
def test_readings_in_a_row_are_the_cheapest_combinations(extras, count):
    lists = [
        [Alternative([f"{place}.{rank}"], cost) for rank, cost in enumerate(sorted([0, *each]))]
        for place, each in enumerate(extras)
    ]
    costs = {
        tuple(words[0] for words, _ in choice): sum(cost for _, cost in choice)
        for choice in itertools.product(*lists)
    }
    found = in_a_row(lists, count)
    assert (
        [costs[tuple(words)] for words, _ in found]
        == [cost for _, cost in found]
        == sorted(costs.values())[:count]
    )
    assert found[0].words == [each[0].words[0] for each in lists]


@pytest.mark.parametrize("most_ngrams", [None, 0])
def test_confidence_falls_for_a_word_with_a_rival_and_for_one_that_fits_badly(tmp_path, most_ngrams):
    lexicon = Lexicon(LEXICON.pronunciations | {"UNSAID": [("e",)]})
    lm = estimate_arpa([["AB", "D"], ["CB", "D"]], LEXICON.pronunciations, 2, tmp_path / "lm.arpa")
    build_graph(lexicon, lm, tmp_path, most_ngrams=most_ngrams)
    clear, unfit = spoken(lexicon, "a b - d - a b"), spoken(lexicon, "a b - d - e b")
    tied = clear.copy()
    tied[5, 3], unfit[5, 1] = -0.01, -12
    searcher = Searcher(tmp_path, 16, 100)
    found = list(searcher.recognise([clear, tied, clear[:0], unfit], PLAIN, times=True))
    assert [each.words for each in found] == [["AB", "D", "AB"]] * 2 + [[], ["AB", "D", "AB"]]
    assert found[0].confidences == pytest.approx([1, 1, 1], abs=0.01)
    assert found[1].confidences == pytest.approx([1, 1, 0.5], abs=0.01)
    assert found[3].confidences[2] < 0.9 < found[3].confidences[1]
    assert found[1] == recognise(searcher, tied, times=True)


def test_a_spelt_word_is_no_rival_of_the_known_one_and_is_unsure_if_a_letter_is(tmp_path):
    searcher, scores = searcher_for(tmp_path), said("t h e _ h e r s _")
    assert min(recognise(searcher, scores, times=True).confidences) > 0.99
    scores[6] = np.maximum(scores[6], said("n")[0])
    sure, unsure = recognise(searcher, scores, times=True).confidences
    assert 0.4 < unsure < 0.95 < sure


def test_a_greedy_word_is_as_sure_as_its_least_sure_frame(tmp_path):
    scores = spoken(LETTERS, "a b <space> c")
    scores[1] += math.log(0.6)
    found = recognise(greedy(tmp_path, LETTERS), scores, times=True, nbest=3)
    assert found.confidences == pytest.approx([0.6, 1]) and found.nbest == [(["ab", "c"], 0)]


def favouring(source, lexicon, phrases, boost=10, topology=None):
    (directory := source.with_name(f"{source.name}+")).mkdir()
    ways = {
        word: [[lexicon.units.index(unit) + 1 for unit in way] for way in own]
        for word, own in lexicon.pronunciations.items()
    }
    phrases, topology = [each.split() for each in phrases], topology or ctc_topology(lexicon.units)
    write_favouring(source, directory, phrases, boost, ways, len(lexicon.units), topology)
    return Searcher(directory, 100, 1000)


@pytest.mark.parametrize("most_ngrams", [None, 0])
@pytest.mark.parametrize("exact_units", [500, 0])
def test_an_added_word_comes_out_anywhere_with_no_blank_around_it(
    tmp_path, monkeypatch, exact_units, most_ngrams
):
    monkeypatch.setattr(graph, "MOST_EXACT_UNITS", exact_units)
    lm = estimate_arpa([["AB", "D", "CB"], ["D", "AB"]], LEXICON.pronunciations, 3, tmp_path / "lm.arpa")
    build_graph(LEXICON, lm, tmp_path, most_ngrams=most_ngrams)
    more = Lexicon(LEXICON.pronunciations | {"CA": [("c", "a"), ("b", "a", "c")], "CAC": [tuple("cac")]})
    searcher = favouring(tmp_path, more, ["CA", "CAC"])
    found = recognise(searcher, spoken(more, "c a d c a a - b a c a b c a c"), times=True)
    spans = [("CA", 0, 2), ("D", 2, 3), ("CA", 3, 6), ("CA", 7, 10), ("AB", 10, 12), ("CAC", 12, 15)]
    assert found.spans == spans and min(found.confidences) > 0.9
    assert recognise(searcher, spoken(more, "a b d c b")).words == ["AB", "D", "CB"]


@pytest.mark.parametrize("most_ngrams", [None, 0])
@pytest.mark.parametrize("phrase", ["CB", "D CB", "SEEB"])
def test_the_boost_says_how_much_likelier_a_word_or_phrase_becomes(tmp_path, phrase, most_ngrams):
    lm = estimate_arpa([["D", "AB"], ["D", "CB"]], LEXICON.pronunciations, 2, tmp_path / "lm.arpa")
    build_graph(LEXICON, lm, tmp_path, most_ngrams=most_ngrams)
    more = Lexicon(LEXICON.pronunciations | {"SEEB": [("c", "b")]})
    searcher, scores = favouring(tmp_path, more, [phrase], 1000), spoken(more, "d a b")
    # Backing off, and being one of four words, cost an added word up to 4 of its 6.9 nats.
    for trailing, is_chosen in ((6.8 if phrase == "CB" else 2.5, True), (7.5, False)):
        scores[1, 3] = -trailing
        assert recognise(searcher, scores).words == ["D", phrase.split()[-1] if is_chosen else "AB"]


@pytest.mark.parametrize("options", [{}, {"graph_size": 1}])
@pytest.mark.parametrize(("spelling", "frames"), [(CHARACTERS, "t h e n _"), (SUBWORDS, "th e n _")])
def test_added_words_go_beside_an_open_vocabulary(tmp_path, spelling, frames, options):
    searcher_for(tmp_path, spelling, **options)
    lexicon = spelling.lexicon(["then"])
    lexicon.pronunciations["Then!"] = lexicon.pronunciations["then"]
    searcher = favouring(tmp_path, lexicon, ["Then!"])
    found = recognise(searcher, said(f"{frames} a _ h e r s _ {frames}", spelling), times=True)
    assert found.words == ["Then!", "a", "hers", "Then!"] and len(found.confidences) == 4


@pytest.mark.parametrize("exact_units", [500, 0])
def test_an_added_word_takes_a_chain_models_biphones_and_pauses(tmp_path, exact_units):
    lm = estimate_arpa([["NO", "ON"], ["N"]], chain.LEXICON.pronunciations, 2, tmp_path / "lm.arpa")
    more = Lexicon(chain.LEXICON.pronunciations | {"NOO": [tuple("nooo")]})
    with mock.patch("orchestrator.objectives.lfmmi.topology.MOST_EXACT_UNITS", exact_units):
        build_graph(chain.LEXICON, lm, tmp_path, topology=topology_of(chain.TREE))
        searcher = favouring(tmp_path, more, ["NOO"], 1, topology_of(chain.TREE))
    n, o, after_o, pause = (chain.N, 2), (chain.O, 1), (chain.N_AFTER_O, 2), (chain.SIL, 2)
    found = recognise(
        searcher, chain.scores(n, o, after_o, o, o, o, after_o, pause, n, o, o, o, pause), times=True
    )
    assert found.spans == [Span("NO", 0, 3), Span("NOO", 3, 8), Span("N", 8, 10), Span("NOO", 12, 17)]
    assert min(found.confidences) > 0.9
