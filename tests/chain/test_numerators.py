"""The numerators that the egs store, and those that a worker makes for egs that have none."""

import numpy as np
import pytest
import torch

from orchestrator.base.tensors import write_tensors
from orchestrator.egs.index import FORMAT_VERSION, StoredEgs
from orchestrator.errors import DamagedFileError
from orchestrator.objectives.lfmmi.batches import supervision_reader
from orchestrator.objectives.lfmmi.egs import write_graph_maker
from orchestrator.objectives.lfmmi.numerators import write_numerators
from orchestrator.runtime.cache import Lane
from orchestrator.runtime.device import Device
from orchestrator.runtime.minibatch import collate
from tests.chain.test_sums import graph_maker

SETTINGS = {"leaky_hmm_coefficient": 0.1, "l2_regularize": 0.0, "xent_regularize": 0.1}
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
    write_graph_maker(directory, graph_maker())
    return write_numerators(directory, "train", graph_maker())


def read(directory, examples):
    lane, egs = Lane(Device("cpu")), StoredEgs(directory, "train").select(np.array(examples))
    plain = collate(
        [np.zeros((1, 1), np.float32)] * len(examples), [np.zeros(0)] * len(examples), 1, lane.device
    )
    supervise = supervision_reader(lane, SETTINGS | {"egs": str(directory)}, "train", egs)
    return supervise(plain, np.arange(len(examples))[::-1]).tensors()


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
