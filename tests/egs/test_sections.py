"""A corpus that is too large to hold. The limits are lowered, so that a tiny one is."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.large_corpus import repeat_features
from orchestrator.base import columns
from orchestrator.base.tensors import write_tensors
from orchestrator.egs import pieces
from orchestrator.egs.index import read_egs
from orchestrator.egs.pieces import Section
from orchestrator.experiment.model_file import read_model
from orchestrator.features.store import FeatureSet
from orchestrator.networks import build_network
from orchestrator.options import Options
from orchestrator.registry import OBJECTIVES
from orchestrator.runtime.device import Device
from orchestrator.runtime.worker_state import WorkerState
from orchestrator.train.tasks import ExamplesTask


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 60), st.integers(0, 3))
def test_the_sections_of_an_epoch_share_out_its_pieces_and_examples(corpus, per_epoch, most, epoch):
    with mock.patch.object(pieces, "MOST_EXAMPLES", most):
        held = [Section.holding(epoch * per_epoch + k, corpus, per_epoch, 0) for k in range(per_epoch)]
        distinct = list(dict.fromkeys(section for section, _ in held))
        assert held == [(each, epoch * each.pieces + k) for each in distinct for k in range(each.pieces)]
        examples = [each.examples() for each in distinct]
        assert sorted(np.concatenate(examples)) == list(range(corpus))
        for each, own in zip(distinct, examples, strict=True):
            assert corpus // per_epoch <= len(own) / each.pieces <= corpus // per_epoch + 1


def test_a_section_spans_the_corpus_and_changes_with_the_epoch():
    first, later = (Section.holding(piece, 1_000_000, 1250, 0)[0].examples() for piece in (0, 1250))
    assert abs(np.bincount(first // 100_000) - len(first) / 10).max() < 100
    assert len(first) <= pieces.MOST_EXAMPLES and len(np.intersect1d(first, later)) < len(first) / 10


def examples_of(exp):
    description = read_model(exp / "train/0.safetensors").fields["network"]
    options = Options(objective=description["objective"], minibatch_size=2)
    task = ExamplesTask(options=options, egs=exp / "egs", features=exp / "features/train")
    criterion = OBJECTIVES[options.objective].criterion
    return criterion.examples(WorkerState(Device("cpu")), task, build_network(description), "train")


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(pieces, "MOST_EXAMPLES", 7)
    monkeypatch.setattr(columns, "BLOCK_BYTES", 16)


def test_an_epoch_in_sections_has_each_utterance_once_with_its_labels(reference, low_limits):
    egs, examples = read_egs(reference.exp / "egs", "train"), examples_of(reference.exp)
    features = FeatureSet(reference.exp / "features/train", "speaker")
    expected = [(features[row].tobytes(), egs.labels_of(k).tolist()) for k, row in enumerate(egs.rows)]
    found = [
        (each.features[row, :frames].numpy().tobytes(), each.labels[row, : each.label_counts[row]].tolist())
        for piece in range(6, 12)
        for each in examples.piece(piece, 6, 2)[0]
        for row, frames in enumerate(each.frame_counts)
    ]
    assert sorted(found) == sorted(expected)


def test_an_epoch_in_sections_has_each_aligned_frame_once(kaldi_project, low_limits):
    kaldi_project.run(exit_stage=1)
    exp = kaldi_project.directory / "exp/nnet"
    examples = examples_of(exp)
    labels = np.concatenate([each.labels.ravel() for k in range(5) for each in examples.piece(k, 5, 512)[0]])
    assert np.array_equal(np.sort(labels[labels >= 0]), np.sort(read_egs(exp / "egs", "train").labels))


def test_a_job_takes_no_more_memory_in_a_corpus_ten_times_as_large(finished, monkeypatch):
    monkeypatch.setattr(pieces, "MOST_EXAMPLES", 480)
    monkeypatch.setattr(columns, "BLOCK_BYTES", 4096)
    # How far the reader has got by the time of the peak is a matter of chance.
    monkeypatch.setattr("orchestrator.train.examples.read_ahead", lambda *_: ())
    egs, directory = read_egs(finished.exp / "egs", "train"), finished.exp / "features/train"

    def peak(copies):
        count = len(egs.rows) * copies
        repeat_features(directory, [f"{k:06}" for k in range(count)])
        tensors = {"rows": np.arange(count), "frames": np.tile(egs.frames, copies)}
        tensors["label_ends"] = np.cumsum(np.tile(np.diff(egs.label_ends, prepend=0), copies))
        tensors["labels"] = np.tile(egs.labels, copies)
        write_tensors(finished.exp / "egs/train.safetensors", 1, tensors, {"units": egs.units})
        tracemalloc.start()
        try:
            examples_of(finished.exp).piece(3, count // 240, 2)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(10)  # what is imported late
    assert peak(1000) - peak(100) < 900 * len(egs.rows)  # under a byte for each
