import numpy as np
import torch

from orchestrator.egs.pieces import Pieces
from orchestrator.runtime.graphs import MOST_BUCKETS, Buckets


def minibatch(rows, frames, depth=3):
    shapes = {"features": (rows, frames, 2), "lengths": (rows,), "arcs": (rows, 2, depth, 1 + frames // 7)}
    return {name: 1 + torch.rand(shape) for name, shape in shapes.items()}


def test_an_epoch_of_any_lengths_takes_few_buckets_and_little_padding():
    random = np.random.default_rng(0)
    frames = np.minimum(random.gamma(4, 300, 5000), 3500).astype(int) + 100
    pieces, buckets, used, held = Pieces(frames, 50, 16, 0), Buckets(pad=True), 0, 0
    for examples in (each for piece in range(50) for each in pieces.minibatches(piece)):
        tensors = minibatch(len(examples), frames[examples].max(), random.integers(2, 6))
        bucket = buckets.holding(tensors)
        for name, own in bucket.tensors.items():
            assert torch.equal(own[tuple(map(slice, tensors[name].shape))], tensors[name])
            assert own.count_nonzero() == tensors[name].numel()
            assert len(own) == len(bucket.tensors["features"])
        assert bucket.tensors["features"].shape[2] == bucket.tensors["arcs"].shape[1] == 2
        used, held = used + tensors["features"].numel(), held + bucket.tensors["features"].numel()
    assert len(buckets) < 50 and held < 1.16 * used


def test_exact_buckets_are_never_padded_and_their_number_is_bounded():
    buckets = Buckets(pad=False)
    for rows in reversed(range(2, MOST_BUCKETS + 2)):
        assert buckets.holding(minibatch(rows, 9)).tensors["features"].shape == (rows, 9, 2)
    assert buckets.holding(minibatch(1, 9)) is None
    assert buckets.holding(minibatch(5, 9)).tensors["features"].shape == (5, 9, 2)
