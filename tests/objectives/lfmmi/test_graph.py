from unittest import mock

import numpy as np
import pytest

from orchestrator.decode.graph import build_graph
from orchestrator.decode.ngram import estimate_arpa
from orchestrator.decode.search import Searcher, Span, Weights
from orchestrator.objectives.lfmmi.topology import topology_of
from orchestrator.objectives.lfmmi.tree import Tree
from orchestrator.options import Options
from orchestrator.units.lexicon import Lexicon

LEXICON = Lexicon({"N": [("n",)], "NO": [("n", "o")], "ON": [("o", "n"), ("o", "n", "n")]})
SIL, N, O, N_AFTER_O, O_AFTER_SIL = range(5)  # noqa: E741
TREE = Tree(["<sil>", "n", "o"], [(O, N), (SIL, O)])


@pytest.fixture(scope="module", params=[500, 0], ids=["exact", "linear"])
def searcher(tmp_path_factory, request):
    directory = tmp_path_factory.mktemp("graph")
    lm = estimate_arpa([["NO", "ON"], ["N"]], LEXICON.pronunciations, 2, directory / "lm.arpa")
    with mock.patch("orchestrator.objectives.lfmmi.topology.MOST_EXACT_UNITS", request.param):
        build_graph(LEXICON, lm, directory, topology=topology_of(TREE))
    return Searcher(directory, 100, 1000)


def scores(*durations):
    pdfs = [2 * unit + (frame > 0) for unit, frames in durations for frame in range(frames)]
    return 30 * np.eye(TREE.num_pdfs, dtype=np.float32)[pdfs]


@pytest.mark.parametrize(
    ("durations", "words"),
    [
        ([(SIL, 4)], []),
        ([(N, 3)], [Span("N", 0, 3)]),
        ([(N, 1), (N, 2)], [Span("N", 0, 1), Span("N", 1, 3)]),
        ([(SIL, 2), (N, 1), (O, 2), (N_AFTER_O, 1), (SIL, 3)], [Span("NO", 2, 5), Span("N", 5, 6)]),
        ([(N, 1), (SIL, 2), (O_AFTER_SIL, 1), (N_AFTER_O, 2), (N, 1)], [Span("N", 0, 1), Span("ON", 3, 7)]),
    ],
)
def test_words_and_their_times_follow_the_units_across_words_and_pauses(searcher, durations, words):
    assert searcher.timed(scores(*durations), Weights(1, 0)) == words


def test_the_penalty_counts_words(searcher):
    spoken = scores((O_AFTER_SIL, 1), (N_AFTER_O, 1), (N, 1))
    assert searcher.decode(spoken, [Weights(1, 9), Weights(1, -9)]) == [["ON"], ["ON", "N"]]


def test_the_topology_of_many_phones_has_a_few_arcs_for_each():
    fst = topology_of(Tree(list(map(str, range(600))), [(phone, phone) for phone in range(1, 600)])).fst(
        [9999]
    )
    assert sum(map(fst.num_arcs, range(fst.num_states))) < 20 * 600


def test_rare_biphones_share_a_unit_that_has_data_of_its_own():
    lexicon = Lexicon({word: [tuple(word)] for word in ("ax", "bx", "cx", "dx")})
    text = [["ax"]] * 30 + [["bx"]] * 12 + [["cx"]] * 11 + [["dx"]] * 2
    tree = Tree.estimate(lexicon, text, Options(objective="lfmmi", min_biphone_count=10))
    assert [(tree.phones[one], tree.phones[other]) for one, other in tree.biphones] == [
        ("a", "x"),
        ("b", "x"),
    ]
