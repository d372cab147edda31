import math
import random
from itertools import product

import numpy as np
import pytest

from orchestrator.corpus.arpa import ArpaReader, Ngram
from orchestrator.decode import ngram_model
from orchestrator.decode.ngram import estimate_arpa
from orchestrator.decode.ngram_model import NONE, NgramModel

WORDS = list("abcdé")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(ngram_model, "_BLOCK", 37)


def estimated(folder, order, seed=0, words=WORDS):
    chance = random.Random(seed)
    text = [chance.choices(words, range(1, len(words) + 1), k=chance.randrange(6)) for _ in range(25)]
    return estimate_arpa(text, words, order, folder / f"{order}.{seed}.arpa")


def by_the_book(path):
    listed = {tuple(words): (own, backoff) for words, own, backoff in ArpaReader(path).ngrams()}

    def log10(ngram):
        if ngram in listed:
            return listed[ngram][0]
        return listed.get(ngram[:-1], (0, 0))[1] + log10(ngram[1:])

    return log10


def distributions(model, length):
    """[history, word]"""
    following = [word for word in model.words if word != "<s>"]
    ngrams = product(*[model.words] * (length - 1), following)
    scores = model.log10_probabilities(np.array(list(map(model.numbers, ngrams))))
    return 10 ** scores.reshape(-1, len(following))


@pytest.mark.parametrize("order", [1, 2, 4])
def test_a_look_up_backs_off_as_the_format_says(tmp_path, order):
    model, log10 = NgramModel.read(path := estimated(tmp_path, order)), by_the_book(path)
    ngrams = list(product(["<s>", "unknown", *WORDS], WORDS, ["unknown", *WORDS], [*WORDS, "</s>"]))
    found = model.log10_probabilities(np.array(list(map(model.numbers, ngrams))))
    np.testing.assert_allclose(found, list(map(log10, ngrams)), atol=1e-5)
    whole = [("<s>", "a"), ("<s>", "a", "b"), ("<s>", "a", "b", "</s>"), ("<s>", "</s>")]
    np.testing.assert_allclose(model.score([["a", "b"], []]), list(map(log10, whole)), atol=1e-5)
    assert model.score([["unknown"]])[0] == -99
    again = by_the_book(model.write(tmp_path / "again"))
    np.testing.assert_allclose(list(map(again, ngrams)), found, atol=1e-5)


def test_odd_entries_are_read_as_a_graph_reads_them():
    lines = [("a b", -0.5), ("a b", -0.25), ("b a b", -1), ("a c", -1), *((word, -1) for word in "abc")]
    model = NgramModel.of([Ngram(text.split(), own, 0) for text, own in lines], {"a": "A", "b": "B"})
    assert model.words == ["</s>", "<s>", "A", "B"] and model.size == 1
    assert model.score([["A", "B"]]).tolist() == [-1, -0.25, -99]
    assert model.rows(np.array([[3, 2, 3]])).tolist() == [NONE]


@pytest.mark.parametrize("size", [0, 1, 10, 40, 90])
def test_a_pruned_model_has_the_size_and_sums_to_one(tmp_path, size):
    model = NgramModel.read(estimated(tmp_path, 4))
    before = distributions(model, 4)
    pruned = NgramModel.read(model.pruned(size).write(tmp_path / "pruned"))
    assert size - 3 <= pruned.size <= size < model.size and pruned.words == model.words
    np.testing.assert_allclose(distributions(pruned, 4).sum(1), 1, atol=1e-4)
    np.testing.assert_array_equal(distributions(model, 4), before)
    assert model.pruned(model.size) is model


def test_the_worth_of_an_ngram_is_the_relative_entropy_of_its_loss(tmp_path):
    model = NgramModel.read(estimated(tmp_path, 3))
    *below, top = model.levels
    whole, (_, worths) = distributions(model, 3), model._worths()
    for row, (first, second, _) in list(enumerate(model.ngrams(3)))[::4]:
        levels = [ngram_model.Level(*map(np.copy, level)) for level in below]
        levels.append(ngram_model.Level(*(np.delete(column, row) for column in top)))
        history = first * len(model.words) + second
        ours, theirs = (
            whole[history],
            distributions(NgramModel(model.words, levels)._normalised(), 3)[history],
        )
        # A sentence starts as often as one ends.
        opening = model.numbers(["</s>"])[0] if model.words[first] == "<s>" else first
        seen = model.log10_probabilities(np.array([[NONE, opening], [first, second]])).sum()
        entropy = math.fsum(ours * np.log(ours / theirs))
        assert worths[row] == pytest.approx(10**seen * entropy, rel=0.01, abs=1e-7)


def test_a_mixture_has_the_weighted_mean_and_sums_to_one(tmp_path):
    parts = [NgramModel.read(estimated(tmp_path, *each)) for each in [(3, 1, WORDS[:4]), (2, 2, WORDS[2:])]]
    mixed = NgramModel.mixture(parts, [0.8, 0.2])
    np.testing.assert_allclose(distributions(mixed, 3).sum(1), 1, atol=1e-4)
    for part in parts:
        ngrams = mixed.numbers(part.words)[part.ngrams(part.order)]
        one, other = (10 ** each.log10_probabilities(each.numbers(mixed.words)[ngrams]) for each in parts)
        assert NONE not in mixed.rows(ngrams)
        np.testing.assert_allclose(10 ** mixed.log10_probabilities(ngrams), 0.8 * one + 0.2 * other, 1e-5)
