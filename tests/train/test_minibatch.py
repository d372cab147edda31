from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from orchestrator.train.device import Device
from orchestrator.train.minibatch import Minibatch, collate, read_ahead

CPU = Device("cpu")


@pytest.mark.parametrize("margins", [(0, 0), (2, 3)])
def test_the_ends_fill_the_margins_and_zeros_the_rest(monkeypatch, margins):
    monkeypatch.setattr(torch, "empty", lambda *shape, **_: torch.full(shape, torch.nan))
    matrices = [np.arange(1, 1 + 2 * count).reshape(count, 2) for count in (13, 1, 0)]
    minibatch = collate(matrices, [np.array([4, 5]), np.array([6]), np.zeros(0)], 3, CPU, margins)
    expected = np.zeros((3, 24 + sum(margins), 2))
    for row, matrix in zip(expected, matrices[:2], strict=False):
        row[: len(matrix) + sum(margins)] = np.pad(matrix, (margins, (0, 0)), "edge")
    np.testing.assert_array_equal(minibatch.features, expected)
    assert minibatch.frame_counts == [count + sum(margins) for count in (13, 1, 0)]
    assert minibatch.output_counts == minibatch.output_frames.tolist() == [5, 1, 0]
    assert minibatch.labels.tolist() == [[4, 5], [6, 0], [0, 0]]


def test_the_fields_of_a_subclass_are_moved_and_split_by_their_types():
    @dataclass(frozen=True)
    class Weighted(Minibatch):
        weights: torch.Tensor
        shared: tuple

    plain = collate([np.ones((4, 2))] * 3, [np.ones(1)] * 3, 1, CPU)
    whole = Weighted(**vars(plain), weights=torch.arange(3), shared=(1, 2, 3))
    parts = [(part.weights.tolist(), part.frame_counts, part.shared) for part in whole.split(2)]
    assert parts == [([0, 1], [4, 4], (1, 2, 3)), ([2], [4], (1, 2, 3))]
    moved = whole.to(Device("meta")).tensors()
    assert "weights" in moved and all(each.is_meta for each in moved.values())


def test_reading_starts_before_it_is_asked_for_and_stays_a_little_ahead():
    read = []
    with ThreadPoolExecutor(1) as reader:
        results = read_ahead(reader, lambda request: read.append(request) or request, range(20))
        assert 0 < reader.submit(len, read).result() < 5
        assert list(results) == list(range(20))
