import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from orchestrator.errors import KorchError
from orchestrator.experiment.model_file import read_model, write_model
from orchestrator.inference import Transcriber, export_model
from tests.workflow.project import Project

SHORT = {"num_epochs": 2, "precision": "fp32", "preserve_model_interval": 1}
AWKWARD = """
class Net(nn.Module):
    def __init__(self, feature_dim, num_outputs, subsampling, hidden_dim):
        super().__init__()
        self.front = nn.Conv1d(feature_dim, hidden_dim, 5, subsampling, 2)
        self.middle = nn.Conv1d(hidden_dim, hidden_dim, 3, padding=1)
        self.norm = nn.BatchNorm1d(hidden_dim)
        self.one, self.tied, self.frozen = (nn.Linear(hidden_dim, hidden_dim) for _ in range(3))
        self.tied.weight = self.one.weight
        self.frozen.requires_grad_(False)
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("order", torch.randperm(hidden_dim))
        self.register_buffer("used", torch.rand(hidden_dim) > 0.1)
        self.register_buffer("offset", torch.randn(hidden_dim), persistent=False)
        self.dropout = nn.Dropout(0.2)
        self.output = nn.Linear(hidden_dim, num_outputs)

    def forward(self, features, lengths):
        hidden = self.norm(self.middle(self.front(features.transpose(1, 2)).relu())).transpose(1, 2)
        if self.training:
            hidden = hidden * random.uniform(0.9, 1.1) * numpy.random.uniform(0.9, 1.1)
        hidden = self.dropout(hidden[..., self.order] * self.used + self.offset)
        return self.output(self.frozen(self.tied(self.one(hidden).relu())) * self.scale)
"""


@pytest.fixture(scope="module")
def deepspeech(tmp_path_factory):
    """A finished run on characters. Read it only."""
    project = Project.create(tmp_path_factory.mktemp("deepspeech"))
    project.options |= {**SHORT, "model": "deepspeech", "lexicon": None, "num_hidden_layers": 4}
    project.run_here()
    return project


@pytest.fixture
def tuning(deepspeech, tmp_path):
    project = deepspeech.copy(tmp_path / "project")
    project.options |= {**SHORT, "lexicon": None, "hidden_dim": None, "num_hidden_layers": None}
    project.options |= {"init_model": "exp/tiny", "exp": "exp/tuned"}
    return project


def test_a_users_module_trains_as_a_pure_function_and_is_used_on_trust(project, write_module, monkeypatch):
    model = write_module(AWKWARD, project.directory)
    project.options |= {**SHORT, "model": model}
    project.run_here()
    # Real workers find the module by themselves, and take the jobs in another order.
    project.run_here(exp="exp/broken", exit_stage=2)
    project.run("combine", exp="exp/broken")
    first, final = (load_file(project.exp / name) for name in ("train/0.safetensors", "final.safetensors"))
    np.testing.assert_equal(load_file(project.directory / "exp/broken/final.safetensors"), final)

    for name in ("order", "used"):
        np.testing.assert_array_equal(final[f"module.{name}"], first[f"module.{name}"], strict=True)
    np.testing.assert_allclose(final["module.frozen.weight"], first["module.frozen.weight"], rtol=1e-5)
    np.testing.assert_array_equal(final["module.tied.weight"], final["module.one.weight"])
    for name in ("one.weight", "middle.weight", "norm.running_mean", "scale"):
        assert not np.allclose(final[f"module.{name}"], first[f"module.{name}"])
    assert final["module.norm.num_batches_tracked"].dtype == np.int64
    with_adam = {name for name in first if name.startswith("optimizer.squares")}
    assert "optimizer.squares.module.output.weight" in with_adam
    assert "optimizer.squares.module.middle.weight" not in with_adam

    monkeypatch.chdir(project.directory)
    export_model(project.exp, "exported", onnx=True, trust_code=True)
    heard = Transcriber("exported", trust_code=True).data_dir("data/test")
    hypotheses = (project.exp / "decode_test/hyp.txt").read_text().splitlines()
    assert [[each.id, *each.words] for each in heard] == [line.split() for line in hypotheses]

    package = model.partition(".")[0]
    source = Path(package, "net.py")
    source.write_text(source.read_text().replace("0.2", "0.3"))
    with pytest.raises(KorchError, match="the source of the model's module changed"):
        project.run_here()


def test_a_strangers_model_imports_nothing_unless_asked(deepspeech, write_module):
    model = write_module("open('imported', 'w').close()")
    export_model(deepspeech.exp, "exported")
    path = Path("exported/model.safetensors")
    stored = read_model(path)
    fields = {**stored.fields, "network": {**stored.fields["network"], "model": model}}
    write_model(path, stored.tensors, fields, durable=False)

    export_model("exported", "copied")
    for use in (lambda: Transcriber("exported"), lambda: export_model("exported", "again", onnx=True)):
        with pytest.raises(KorchError, match="--trust-code"):
            use()
    with pytest.raises(KorchError, match=f"add model={model}"):
        deepspeech.run_here(model=None, exp="exp/other", init_model=path.parent.absolute())
    assert not Path("imported").exists() and model.partition(":")[0] not in sys.modules


def test_deepspeech_learns(deepspeech):
    assert deepspeech.records()[-1]["objective"] > deepspeech.records()[0]["objective"] + 0.2


def test_no_epochs_give_the_model_as_it_was_and_an_export_is_the_same_start(tuning, deepspeech):
    tuning.run_here(num_epochs=0)
    assert tuning.tensors() == deepspeech.tensors()
    export_model(deepspeech.exp, tuning.directory / "exported")
    assert tuning.run_here(num_epochs=0, init_model="exported") == []


def test_a_new_alphabet_keeps_the_rows_of_shared_units(tuning, deepspeech):
    for text in tuning.directory.glob("data/*/text"):
        text.write_text(text.read_text().replace("SIX", "SÄCHS"))
    tuning.run_here(lm=None)
    old, new = (
        read_model(deepspeech.exp / "final.safetensors"),
        read_model(tuning.exp / "train/0.safetensors"),
    )
    old_units, new_units = (["blank", *each.fields["network"]["units"]] for each in (old, new))
    assert set(old_units) ^ set(new_units) == set("ÄC")
    for name, tensor in old.tensors.items():
        if name.startswith("output."):
            for unit in set(old_units) & set(new_units):
                np.testing.assert_equal(
                    new.tensors[name][new_units.index(unit)], tensor[old_units.index(unit)]
                )
        else:
            np.testing.assert_equal(new.tensors[name], tensor)
    assert tuning.records()[0]["objective"] > deepspeech.records()[0]["objective"]
    assert tuning.run_here(lm=None) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden_dim": 32, "model": "tdnn"}, "has hidden_dim=16 model=deepspeech"),
        ({"feature_type": "mfcc"}, "has feature_type=fbank"),
        ({"feature_config": "other.conf"}, "--frame-shift was 10.0, and is now 20.0"),
        ({"exp": "exp/tiny"}, "is what this run writes"),
        ({"init_model": "data"}, "it holds no final model"),
        ({"init_model": "nowhere"}, "no such file or directory"),
        ({"init_model": "other.conf"}, "final.mdl goes with objective=ce"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_before_any_work(tuning, options, message):
    other = Path(shutil.copy(tuning.directory / "conf/fbank.conf", tuning.directory / "other.conf"))
    other.write_text(other.read_text() + "--frame-shift=20\n")
    with pytest.raises(KorchError, match=message):
        tuning.run_here(**options)
    assert not tuning.exp.exists()
