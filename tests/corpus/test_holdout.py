from dataclasses import replace

import pytest

from orchestrator.corpus.holdout import hold_out
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import KorchError


def corpus(sizes):
    return [Utterance(f"s{s}-{n}", f"s{s}", ("A",)) for s, size in enumerate(sizes) for n in range(size)]


def speakers(utterances):
    return {each.speaker for each in utterances}


def test_holds_out_whole_speakers_whatever_the_order_and_the_words():
    utterances = corpus([10] * 20)
    train, dev = hold_out(utterances, 0.1)
    assert (len(train), len(dev)) == (180, 20)
    assert not speakers(train) & speakers(dev)
    changed = [replace(each, words=("B",)) for each in reversed(utterances)]
    assert speakers(hold_out(changed, 0.1)[1]) == speakers(dev)


@pytest.mark.parametrize(
    ("sizes", "held_out"),
    [([100] * 400, 2000), ([50], 5), ([50, 50], 10), ([2], 1), ([1000, 1, 1, 1, 1], 100), ([6000] * 6, 2000)],
    ids=["large", "one speaker", "two speakers", "tiny", "one main speaker", "long speakers"],
)
def test_size_of_the_dev_set(sizes, held_out):
    train, dev = hold_out(corpus(sizes), 0.1)
    assert (len(train), len(dev)) == (sum(sizes) - held_out, held_out)


def test_copies_at_other_speeds_stay_with_their_original():
    plain = corpus([5] * 20)
    slow = [replace(each, id=f"sp0.9-{each.id}", speaker=f"sp0.9-{each.speaker}") for each in plain]
    chosen = speakers(hold_out(plain, 0.1)[1])
    assert speakers(hold_out(plain + slow, 0.1)[1]) == chosen | {f"sp0.9-{name}" for name in chosen}


@pytest.mark.parametrize(
    ("size", "fraction", "message"), [(0, 0.1, "no training data"), (9, 1, "between 0 and 1")]
)
def test_impossible_splits(size, fraction, message):
    with pytest.raises(KorchError, match=message):
        hold_out(corpus([size]), fraction)
