import tempfile
from collections import Counter
from itertools import accumulate, groupby
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.corpus.arpa import ArpaReader
from orchestrator.corpus.lm_text import NumberedText
from orchestrator.decode.ngram import estimate, estimate_arpa, mixture_weights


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


def kneser_ney(sentences, words, order):
    """From the paper, for a text with n-grams of every count. But no discount is below the one before."""
    counts = Counter()
    for sentence in sentences:
        for known, run in groupby(["<s>", *sentence, "</s>"], {"<s>", *words}.__contains__):
            run = tuple(run) if known else ()
            counts.update(run[max(end - order, 0) : end] for end in range(1, len(run) + 1))
    for length in range(order, 1, -1):
        counts.update([ngram[1:] for ngram in counts if len(ngram) == length])
    del counts["<s>",]

    def share(ngram):
        if not ngram:
            return 1 / len(words)
        n = Counter(times for other, times in counts.items() if len(other) == len(ngram))
        discounts = [0, *(k - (k + 1) * n[1] / (n[1] + 2 * n[2]) * n[k + 1] / n[k] for k in (1, 2, 3))]
        discounts = list(accumulate(discounts, max))
        seen = [counts[*ngram[:-1], word] for word in words]
        freed = sum(discounts[min(times, 3)] for times in seen)
        return (counts[ngram] - discounts[min(counts[ngram], 3)] + freed * share(ngram[1:])) / sum(seen)

    return share


def test_it_is_modified_kneser_ney_and_an_unknown_word_breaks_a_sentence():
    chance, words = np.random.default_rng(0), [*map(str, [0, 1, 2, *range(4, 150)]), "</s>"]
    sentences = chance.zipf(1.4, (400, 8)).astype(str).tolist()
    model, expected = estimate(NumberedText.of(sentences), words, 3), kneser_ney(sentences, words, 3)
    for length in 1, 2, 3:
        for ngram in model.ngrams(length)[:-1:37]:
            found = 10 ** model.log10_probabilities(ngram[None])[0]
            assert found == pytest.approx(expected(tuple(model.words[word] for word in ngram)), rel=1e-5)


def test_the_weights_of_a_mixture_follow_the_dev_set():
    models = [estimate(NumberedText.of([[word] * 200] * 5), "ab", 1) for word in "ab"]
    assert mixture_weights(models, []) == [0.5, 0.5]
    assert mixture_weights(models, [[*"aaab" * 50, "unknown"]]) == pytest.approx([0.75, 0.25], abs=0.01)
    assert 0.04 < mixture_weights(models, [["a"] * 50])[1] < 0.06


def test_a_frequent_word_with_one_predecessor_is_unlikely_elsewhere():
    model = estimated([["san", "francisco"]] * 20 + [[word, "glasses"] for word in "abc"], [], 2)
    assert probability(model, ("glasses", "francisco")) < probability(model, ("glasses", "glasses"))
