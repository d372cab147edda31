from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import save_file

from orchestrator.errors import KorchError
from orchestrator.experiment import model_file as checkpoint
from orchestrator.networks import network_options
from orchestrator.options import Options
from orchestrator.recipe.resolve import resolve_options
from orchestrator.staleness.run import Run

GIVEN = {"train": "data/train", "init_model": "start.safetensors"}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def store(**options):
    fields = {"network": network_options(Options(**options)), "features": {"kind": "fbank"}}
    checkpoint.write_model(Path(GIVEN["init_model"]), {}, fields, durable=False)


def test_only_what_the_new_run_has_is_handed_down():
    store(objective="lfmmi", xent_score_weight=0.5, bottleneck_dim=8, conv_channels=4)
    names = "objective", "model", "xent_score_weight", "bottleneck_dim", "conv_channels"
    same, ctc = resolve_options(GIVEN), resolve_options(GIVEN | {"objective": "ctc"})
    assert [getattr(same, name) for name in names] == ["lfmmi", "tdnnf", 0.5, 8, 4]
    assert [getattr(ctc, name) for name in names] == ["ctc", "tdnnf", 0, 8, 4]
    with pytest.raises(KorchError, match="has model=tdnnf, and its weights fit nothing else"):
        resolve_options(GIVEN | {"model": "deepspeech"})


def test_a_start_reads_the_model_once(project, monkeypatch):
    monkeypatch.chdir(project.directory)
    store()
    Path("kaldi.conf").touch()
    with mock.patch.object(checkpoint, "read_model", wraps=checkpoint.read_model) as read:
        Run(resolve_options(GIVEN | {"feature_config": "kaldi.conf"}), 1).survey()
    assert read.call_count == 1


def test_another_programs_weights_are_named_as_such():
    save_file({"weight": np.zeros(1)}, "model.safetensors")
    checkpoint.write_model(Path("egs.safetensors"), {}, {}, durable=False)
    for path in (".", "egs.safetensors"):
        with pytest.raises(KorchError, match="is not one of korch's models"):
            resolve_options(GIVEN | {"init_model": path})
