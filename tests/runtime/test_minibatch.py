from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from orchestrator.egs.index import write_index
from orchestrator.features.store import FeatureSet
from orchestrator.objectives.nnet2 import loss
from orchestrator.options import Options
from orchestrator.runtime.device import Device
from orchestrator.runtime.minibatch import Minibatch, collate, read_ahead
from orchestrator.runtime.worker_state import WorkerState
from orchestrator.train.tasks import ExamplesTask
from tests.features.test_store import build, ready_made

CPU = Device("cpu")


@pytest.mark.parametrize("margins", [(0, 0), (2, 3)])
def test_the_ends_fill_the_margins_and_zeros_the_rest(monkeypatch, margins):
    monkeypatch.setattr(torch, "empty", lambda shape, **_: torch.full(shape, torch.nan))
    matrices = [np.arange(1, 1 + 2 * count).reshape(count, 2) for count in (13, 1, 0)]
    minibatch = collate(matrices, [np.array([4, 5]), np.array([6]), np.zeros(0)], 3, CPU, margins)
    expected = np.zeros((3, 24 + sum(margins), 2))
    for row, matrix in zip(expected, matrices[:2], strict=False):
        # The last output's three frames are completed, and the right margin follows them.
        own = (margins[0], margins[1] + 2) if any(margins) else margins
        row[: len(matrix) + sum(own)] = np.pad(matrix, (own, (0, 0)), "edge")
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


@pytest.mark.parametrize("readers", [1, 3])
def test_chunks_that_are_cut_together_come_as_their_own_minibatches(tmp_path, monkeypatch, readers):
    # Each frame holds its own label.
    labels = np.split(np.arange(90), [31, 50])
    matrices = {str(row): each[:, None].astype(np.float32) for row, each in enumerate(labels)}
    build(tmp_path, ready_made(tmp_path / "own.ark", matrices))
    write_index(tmp_path, "train", FeatureSet(tmp_path, "none"), labels.__getitem__, [], "")
    task = ExamplesTask(options=Options(objective="ce", minibatch_size=8), egs=tmp_path, features=tmp_path)
    network, worker = (
        SimpleNamespace(margins=(1, 0), label_stride=1, description={"cmvn": "none"}),
        WorkerState(CPU),
    )
    worker.use_readers(readers)
    source = loss.Chunks(worker, task, network, "train")

    def piece(values_at_once):
        monkeypatch.setattr(loss, "_CHUNK_VALUES_AT_ONCE", values_at_once)
        return [
            (each.features.tolist(), each.labels.tolist(), each.output_counts)
            for each in source.piece(0, 1, 8)[0]
        ]

    alone = piece(1)
    assert piece(60) == alone and [len(counts) for *_, counts in alone] == [4] * 11 + [2]
    features, found = (np.concatenate([each[field] for each in alone]) for field in (0, 1))
    assert features[:, 1:, 0][found >= 0].tolist() == found[found >= 0].tolist()
    assert sorted(found[found >= 0]) == list(range(90))
