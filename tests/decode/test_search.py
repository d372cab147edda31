import itertools
import math
import random
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest

from orchestrator.decode import beam, rescoring
from orchestrator.decode.graph import build_graph
from orchestrator.decode.ngram_model import NgramModel
from orchestrator.decode.search import Searcher, Weights
from orchestrator.errors import DamagedFileError, KorchError
from orchestrator.units.lexicon import Lexicon, read_lexicon

PLAIN = [Weights(1, 0)]
GRID = [Weights(weight, penalty) for weight in (0.3, 1, 2.5) for penalty in (-3, 0, 2)]
TRICKY = Lexicon(
    {
        "A": [("a",)],
        "AA": [("a", "a")],
        "AB": [("a", "b"), ("c",)],
        "AB_TOO": [("a", "b")],
        "ABC": [("a", "b", "c")],
        "B": [("b",), ("b", "a")],
    }
)


def random_model(rng, order):
    """N-gram -> (log10 probability, log10 backoff)."""
    words = list(TRICKY.pronunciations)
    model = {(word,): (rng.uniform(-2, -0.3), rng.uniform(-1, 0.2)) for word in [*words, "<s>", "</s>"]}
    for length in range(1, order):
        for history in [ngram for ngram in model if len(ngram) == length and ngram[-1] != "</s>"]:
            for word in rng.sample([*words, "</s>"], 3):
                model[(*history, word)] = (rng.uniform(-1.5, -0.1), rng.uniform(-1, 0.2))
    return model


def arpa_text(model, order):
    sections = [[ngram for ngram in model if len(ngram) == n] for n in range(1, order + 1)]
    lines = ["\\data\\", *(f"ngram {n}={len(section)}" for n, section in enumerate(sections, 1))]
    for n, section in enumerate(sections, 1):
        lines += [f"\\{n}-grams:", *(f"{model[g][0]} {' '.join(g)} {model[g][1]}" for g in section)]
    return "\n".join([*lines, "\\end\\"])


def lm_cost(model, order, words):
    """As in Kaldi's G, a path may back off even where the longer n-gram exists."""

    def best(history, rest):
        if not rest:
            return 0
        history = history[max(0, len(history) - order + 1) :]
        ngram = (*history, rest[0])
        direct = model[ngram][0] + best(ngram, rest[1:]) if ngram in model else -math.inf
        if not history:
            return direct
        return max(direct, model.get(history, (0, 0))[1] + best(history[1:], rest))

    return -math.log(10) * best(("<s>",), (*words, "</s>"))


def sentences(units):
    if not units:
        yield ()
    for word, variants in TRICKY.pronunciations.items():
        for variant in variants:
            if units[: len(variant)] == variant:
                yield from ((word, *rest) for rest in sentences(units[len(variant) :]))


def acoustic_costs(log_posteriors):
    """The cheapest alignment of each sentence, from every labelling of the frames."""
    by_units, by_words, rows, names = {}, {}, log_posteriors.tolist(), TRICKY.units
    for path in itertools.product(range(4), repeat=len(rows)):
        units = tuple(names[column - 1] for column, _ in itertools.groupby(path) if column)
        cost = -sum(row[column] for row, column in zip(rows, path, strict=True))
        by_units[units] = min(cost, by_units.get(units, math.inf))
    for units, cost in by_units.items():
        for words in sentences(units):
            by_words[words] = min(cost, by_words.get(words, math.inf))
    return by_words


def noise(seed, frames, columns):
    logits = 3 * np.random.default_rng(seed).standard_normal((frames, columns))
    return (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)).astype(np.float32)


def spoken(lexicon, frames, others=-30.0):
    """Log posteriors that are sure of one unit a frame; `-` is blank."""
    columns = [["-", *lexicon.units].index(unit) for unit in frames.split()]
    matrix = np.full((len(columns), len(lexicon.units) + 1), others, np.float32)
    matrix[range(len(columns)), columns] = 0
    return matrix


def unigram_graph(directory, lexicon, word_counts=None, **log10_probabilities):
    words = [*lexicon.pronunciations, "<s>", "</s>"]
    model = {(word,): (log10_probabilities.get(word, -1), 0) for word in words}
    (directory / "lm").write_text(arpa_text(model, 1))
    build_graph(lexicon, directory / "lm", directory, word_counts)
    return directory


@pytest.fixture(scope="module")
def tricky(tmp_path_factory):
    return unigram_graph(tmp_path_factory.mktemp("graph"), TRICKY)


@pytest.mark.parametrize(("seed", "order"), list(enumerate([1, 2, 2, 3, 3, 3, 5])))
def test_search_finds_the_brute_force_best_path(tmp_path, seed, order):
    model = random_model(random.Random(seed), order)
    (tmp_path / "lm").write_text(arpa_text(model, order))
    build_graph(TRICKY, tmp_path / "lm", tmp_path)
    searcher = Searcher(tmp_path, beam=1000, max_active=10**6)
    for case, frames in enumerate([1, 2, 3, 4, 5, 5, 6, 6]):
        log_posteriors = noise([seed, case], frames, 4)
        acoustic = acoustic_costs(log_posteriors)
        language = {words: lm_cost(model, order, words) for words in acoustic}
        for weights, found in zip(GRID, searcher.decode(log_posteriors, GRID), strict=True):
            costs = {
                words: cost
                + weights.lm_weight * language[words]
                + weights.word_insertion_penalty * len(words)
                for words, cost in acoustic.items()
            }
            assert costs[tuple(found)] == pytest.approx(min(costs.values()), abs=2e-3)


@pytest.mark.parametrize(("seed", "order"), [(0, 2), (1, 3), (2, 4)])
def test_a_large_model_rescores_to_its_own_best_path(tmp_path, monkeypatch, seed, order):
    monkeypatch.setattr(rescoring, "_MOST_HISTORIES", 200)
    (tmp_path / "lm").write_text(arpa_text(random_model(random.Random(seed), order), order))
    model = NgramModel.read(tmp_path / "lm")
    *_, tables = build_graph(TRICKY, tmp_path / "lm", tmp_path, most_ngrams=2)
    utterances = {frames: noise([seed, frames], frames, 4) for frames in range(1, 6)}
    rescored = dict(Searcher(tmp_path, 1000, 10**6).decode_all(utterances.items(), GRID))
    for frames, log_posteriors in utterances.items():
        acoustic = acoustic_costs(log_posteriors)
        language = {words: -math.log(10) * model.score([words]).sum() for words in acoustic}
        for (weight, penalty), found in zip(map(astuple, GRID), rescored[frames], strict=True):
            costs = {
                words: acoustic[words] + weight * language[words] + penalty * len(words) for words in acoustic
            }
            assert costs[tuple(found)] == pytest.approx(min(costs.values()), abs=5e-3)
    tables.unlink()
    assert rescored != dict(Searcher(tmp_path, 1000, 10**6).decode_all(utterances.items(), GRID))


@pytest.mark.parametrize(("frequent", "rare"), [("AB", "AB_TOO"), ("AB_TOO", "AB")])
def test_rescoring_keeps_times_and_ties_with_few_histories(tmp_path, monkeypatch, frequent, rare):
    monkeypatch.setattr(rescoring, "_MOST_HISTORIES", 2)
    model = {(word,): (-1, 0) for word in [*TRICKY.pronunciations, "<s>", "</s>"]}
    model |= {("B", "B"): (-0.1, 0), ("AA", "A"): (-0.2, 0)}
    (tmp_path / "lm").write_text(arpa_text(model, 2))
    *_, tables = build_graph(TRICKY, tmp_path / "lm", tmp_path, {frequent: 5, rare: 4}, most_ngrams=1)
    searcher = Searcher(tmp_path, 16, 100)
    assert searcher.timed(spoken(TRICKY, "- a b - a b b"), PLAIN[0]) == [(frequent, 1, 3), (frequent, 4, 7)]
    assert searcher.decode(np.zeros((0, 4), np.float32), PLAIN) == [[]]
    tables.write_bytes(tables.read_bytes()[:-1] + b"?")
    with pytest.raises(DamagedFileError, match=tables.name):
        Searcher(tmp_path, 16, 100)


@pytest.mark.parametrize(
    ("frames", "words"),
    [("a a a", "A"), ("a - a", "AA"), ("b b", "B"), ("b - b", "B B"), ("- c c -", "AB"), ("- -", "")],
)
def test_a_repeated_unit_needs_a_blank_within_and_across_words(tricky, frames, words):
    assert Searcher(tricky, 16, 100).decode(spoken(TRICKY, frames), PLAIN) == [words.split()]


def test_the_penalty_is_paid_once_a_word(tricky):
    # Splitting AA adds one word, at an LM cost of ln 10 = 2.303.
    settings = [Weights(2, -4.5), Weights(2, -4.7)]
    assert Searcher(tricky, 16, 100).decode(spoken(TRICKY, "a a - a a"), settings) == [["AA"], ["A", "A"]]


def test_no_frames_give_no_words(tricky):
    assert Searcher(tricky, 16, 100).decode(np.zeros((0, 4), np.float32), GRID[:2]) == [[], []]


def test_without_a_final_state_the_best_partial_path_is_given(tmp_path):
    lexicon = Lexicon({"LONG": [tuple("abcdefgh")], "OTHER": [tuple("hgfedcba")]})
    searcher = Searcher(unigram_graph(tmp_path, lexicon), beam=5, max_active=2)
    assert searcher.decode(spoken(lexicon, "a b c d e f g h - h g f e"), PLAIN) == [["LONG", "OTHER"]]


def test_zero_posteriors_are_decoded(tricky):
    assert Searcher(tricky, 16, 100).decode(spoken(TRICKY, "a b c", -np.inf), PLAIN) == [["ABC"]]


@pytest.mark.parametrize("settings", [PLAIN, GRID])
def test_a_pruned_result_depends_neither_on_other_utterances_nor_on_early_clearing(
    tricky, monkeypatch, settings
):
    utterances = [(frames, noise(frames, frames, 4)) for frames in (60, 0, 1, 90, 33)]
    searcher = Searcher(tricky, 6, 9)
    together = dict(searcher.decode_all(utterances, settings))
    monkeypatch.setattr(beam, "_UNPRUNED_STEPS", 50)
    assert together == {key: searcher.decode(matrix, settings) for key, matrix in utterances}
    assert together == dict(searcher.decode_all(utterances[::-1], settings))
    assert len({tuple(words) for words in together[90]}) > len(settings) // 2


def test_a_lattice_that_is_cut_to_size_keeps_the_best_path(tricky, monkeypatch):
    searcher, log_posteriors = Searcher(tricky, 16, 100), noise(0, 100, 4)
    whole = searcher.decode(log_posteriors, GRID)
    monkeypatch.setattr(beam, "_MOST_LINKS_PER_FRAME", 2)
    cut, searched = searcher.decode(log_posteriors, GRID), GRID.index(PLAIN[0])
    assert cut != whole and all(cut) and cut[searched] == whole[searched]


def test_the_graph_stays_in_its_file(tmp_path):
    searcher = Searcher(unigram_graph(tmp_path, TRICKY), 16, 100)
    (mapping,) = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line]
    assert " r--s " in mapping and searcher.decode(spoken(TRICKY, "a b c"), PLAIN) == [["ABC"]]


def test_a_tie_never_outweighs_the_language_model(tmp_path):
    unigram_graph(tmp_path, TRICKY, {"AB": 10**6}, AB_TOO=-0.999)
    assert Searcher(tmp_path, 16, 100).decode(spoken(TRICKY, "a b"), PLAIN) == [["AB_TOO"]]


@pytest.mark.parametrize(("frequent", "rare"), [("O", "OH"), ("OH", "O")])
def test_an4_homophones_tie_towards_the_frequent_word(shared, tmp_path, frequent, rare):
    etc = shared / "corpora/an4/etc"
    lexicon = read_lexicon(etc / "an4.dic")
    build_graph(lexicon, etc / "an4.lm", tmp_path, {frequent: 5, rare: 4})
    # Long enough for the tie cost to vanish in a single-precision sum.
    log_posteriors = spoken(lexicon, "OW - EY P R AH L - OW OW - " * 200) - 3
    for words in Searcher(tmp_path, 16, 7000).decode(log_posteriors, GRID):
        assert words == [frequent, "APRIL", frequent] * 200


def test_unusable_input_is_explained(tricky):
    searcher = Searcher(tricky, 16, 100)
    with pytest.raises(KorchError, match="reads 4 outputs a frame, but the network gives 3"):
        searcher.decode(noise(0, 5, 3), PLAIN)
    with pytest.raises(KorchError, match="not finite"):
        searcher.decode(spoken(TRICKY, "a", np.nan), PLAIN)
    with pytest.raises(KorchError, match="above 0"):
        Weights(0, 0)
    with pytest.raises(KorchError, match="at least 2"):
        Searcher(tricky, 16, 1)


@pytest.mark.parametrize("name", ["TLG.fst", "words.txt", "tokens.txt"])
def test_a_cut_file_is_named(tricky, tmp_path, name):
    for path in tricky.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes()[: -3 if path.name == name else None])
    with pytest.raises(DamagedFileError, match=name):
        Searcher(tmp_path, 16, 100)
