import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.egs.pieces import Pieces, in_length_order

lengths = st.lists(st.integers(1, 3000), min_size=1, max_size=120).map(np.array)


@given(lengths, st.integers(1, 120), st.integers(1, 40), st.integers(0, 3))
def test_an_epoch_holds_each_example_once_in_pieces_of_equal_steps(frames, pieces, minibatch, epoch):
    pieces = min(pieces, len(frames))
    dealt = [Pieces(frames, pieces, minibatch, 0).minibatches(epoch * pieces + k) for k in range(pieces)]
    minibatches = [examples for piece in dealt for examples in piece]
    assert sorted(np.concatenate(minibatches)) == list(range(len(frames)))
    assert all(map(len, minibatches)) and len({len(piece) for piece in dealt}) == 1


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=60).map(np.array), st.integers(1, 40))
def test_a_pass_in_length_order_misses_nothing(frames, minibatch):
    minibatches = in_length_order(frames, minibatch)
    assert all(map(len, minibatches)) and sorted(np.concatenate(minibatches)) == list(range(len(frames)))


def test_pieces_are_even_and_minibatches_need_little_padding():
    frames = np.random.default_rng(0).integers(50, 1500, 5000)
    pieces = Pieces(frames, 20, 16, 0)
    dealt = [[frames[examples] for examples in pieces.minibatches(k)] for k in range(20)]
    sizes = [sum(map(sum, piece)) for piece in dealt]
    assert max(sizes) < 1.1 * min(sizes)
    assert sum(len(each) * max(each) for piece in dealt for each in piece) < 1.12 * frames.sum()


def test_the_seed_and_the_epoch_decide_the_shuffle_and_nothing_else_does():
    frames = np.arange(100, 300)

    def piece(seed, *asked):
        pieces = Pieces(frames, 4, 8, seed)
        return [np.concatenate(pieces.minibatches(number)).tolist() for number in asked][-1]

    assert piece(0, 1) == piece(0, 9, 2, 1)
    assert piece(0, 1) != piece(1, 1) and piece(0, 1) != piece(0, 5)
