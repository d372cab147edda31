import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.corpus.arpa import ArpaReader
from orchestrator.decode.ngram import estimate_arpa


def estimated(sentences, vocabulary, order):
    with tempfile.TemporaryDirectory() as folder:
        reader = ArpaReader(estimate_arpa(sentences, vocabulary, order, Path(folder, "lm.arpa")))
        sections = (reader.section(length + 1) for length in range(len(reader.counts)))
        return {tuple(words): (10**own, 10**rest) for section in sections for words, own, rest in section}


def probability(model, ngram):
    if ngram in model:
        return model[ngram][0]
    return model.get(ngram[:-1], (0, 1))[1] * probability(model, ngram[1:])


texts = st.lists(
    st.lists(st.sampled_from(["a", "b", "c", "<s>", "</s>"]), max_size=6), min_size=1, max_size=8
)


@given(texts, st.integers(1, 5))
def test_every_history_gives_a_distribution_over_the_whole_vocabulary(sentences, order):
    model = estimated(sentences, ["a", "b", "c", "unseen"], order)
    assert all(ngram[:-1] in model for ngram in model if len(ngram) > 1)
    for history in [(), *(ngram for ngram in model if len(ngram) < order)]:
        shares = [probability(model, (*history, word)) for word in ["a", "b", "c", "unseen", "</s>"]]
        assert min(shares) > 0 and sum(shares) == pytest.approx(1, abs=1e-4)


def test_a_bigram_worked_by_hand():
    model = estimated([["a", "b"], ["a", "b"], ["b"]], [], 2)
    # Bigrams are seen 2, 2, 3 and 1 times. `a`, `b` and `</s>` follow 1, 2 and 1 different words.
    bigram_discount, unigram_discount = 1 / (1 + 2 * 2), 2 / (2 + 2 * 1)
    b_alone = (2 - unigram_discount) / 4 + unigram_discount * 3 / 4 / 3
    assert model["b",][0] == pytest.approx(b_alone, rel=1e-5)
    assert model["a", "b"][0] == pytest.approx(
        (2 - bigram_discount + bigram_discount * b_alone) / 2, rel=1e-5
    )


def test_a_frequent_word_with_one_predecessor_is_unlikely_elsewhere():
    model = estimated([["san", "francisco"]] * 20 + [[word, "glasses"] for word in "abc"], [], 2)
    assert probability(model, ("glasses", "francisco")) < probability(model, ("glasses", "glasses"))
