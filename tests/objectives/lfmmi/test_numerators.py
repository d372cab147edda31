"""The numerators that the egs store, and those that a worker makes for egs that have none."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from orchestrator.base.tensors import write_tensors
from orchestrator.egs.index import FORMAT_VERSION
from orchestrator.errors import DamagedFileError
from orchestrator.objectives.lfmmi.batches import ChainCriterion
from orchestrator.objectives.lfmmi.numerators import write_numerators
from orchestrator.options import Options
from orchestrator.runtime.device import Device
from orchestrator.runtime.worker_state import WorkerState
from orchestrator.train.tasks import ExamplesTask
from tests.objectives.lfmmi.test_sums import graph_maker

OPTIONS = Options(objective="lfmmi", l2_regularize=0.0)
# The last has more states than a byte can number.
TRANSCRIPTS = [[0, 1], [], [2], [1, 0, 0], [0, 1] * 60]


def write_egs(directory, speeds=1):
    """Every other row of the features is left out."""
    transcripts = TRANSCRIPTS * speeds
    tensors = {
        "rows": 2 * np.arange(len(transcripts)),
        "frames": np.ones(len(transcripts), int),
        "label_ends": np.cumsum([*map(len, transcripts)]),
        "labels": np.array([label for labels in transcripts for label in labels], np.uint8),
    }
    write_tensors(directory / "train.safetensors", FORMAT_VERSION, tensors, {"units": []})
    graph_maker().write(directory)
    return write_numerators(directory, "train", graph_maker())


def read(directory, examples):
    worker, task = (
        WorkerState(Device("cpu")),
        ExamplesTask(options=OPTIONS, egs=directory, features=directory),
    )
    worker.features = lambda *_: SimpleNamespace(
        dim=1, frames_of=lambda _: 1, read_into=lambda _, out: out.fill(0)
    )
    network = SimpleNamespace(description={}, subsampling=1, margins=(0, 0))
    source = ChainCriterion.examples(worker, task, network, "train")
    return source._reader(source.egs.select(np.array(examples)))(np.arange(len(examples))[::-1]).tensors()


def test_stored_numerators_are_those_made_from_the_words(tmp_path):
    files, examples = write_egs(tmp_path, speeds=2), [1, 3, 5, 7, 9]
    stored = read(tmp_path, examples)
    for path in files:
        path.unlink()
    torch.testing.assert_close(stored, read(tmp_path, examples), atol=0, rtol=0)


def test_an_utterances_speeds_share_one_graph(tmp_path):
    assert len({write_egs(tmp_path / str(speeds), speeds)[0].read_bytes() for speeds in (1, 3)}) == 1


def test_a_damaged_graph_is_refused(tmp_path):
    path, _ = write_egs(tmp_path)
    path.write_bytes(path.read_bytes()[:-2] + b"\xff\xff")
    with pytest.raises(DamagedFileError, match=r"train\.numerators"):
        read(tmp_path, [4])
