import re
from pathlib import Path

import pytest
import torch

from orchestrator.errors import KorchError
from orchestrator.networks import build_network
from orchestrator.networks.user.source import check_defined, source_digest
from orchestrator.options import check_options

SHAPE = {
    "objective": "ctc",
    "feature_dim": 8,
    "units": ["a", "b"],
    "hidden_dim": 16,
    "num_hidden_layers": 5,
    "frame_subsampling_factor": 3,
}
NET = """
class Net(nn.Module):
    def __init__(self, feature_dim, num_outputs):
        super().__init__()
        self.output = nn.Linear(feature_dim, num_outputs)
        {built}

    def forward(self, features, lengths):
        logits = self.output(features[:, ::3])
        {called}
        return logits
"""


def initialised(model, seed=0):
    network = build_network({**SHAPE, "model": model})
    network.initialise(torch.Generator().manual_seed(seed))
    return network


@pytest.mark.parametrize(
    ("built", "called", "message"),
    [
        ("", "return logits, lengths", "returned a tuple"),
        ("", "logits = logits.transpose(0, 1)", "into [40, 2, 3], not [2, 40, 3]. Return [utterance"),
        ("", "logits = self.output(features)", "With frame_subsampling_factor=3 it must give one frame"),
        ("", "logits = logits / 0", "not finite, even before training"),
        ("", "logits = logits + torch.rand(1)", "Draw random numbers only if self.training"),
        ("self.calls = 0", "self.calls += self.training; logits = logits * self.calls", "in a buffer"),
        ("", "self.missing(logits)", "net.py:12: model="),
        ("1 / 0", "", "__init__(feature_dim, num_outputs): ZeroDivisionError"),
        ("self.double()", "", "output.weight is torch.float64"),
        ("self.lazy = nn.LazyLinear(2)", "", "lazy.weight has no shape yet"),
        ("self.register_buffer('mask', -torch.ones(2) / 0)", "", "persistent=False"),
        ("self.requires_grad_(False)", "", "no parameters to train"),
        ("def (", "", "net.py:8: invalid syntax"),
        ("import not_installed", "", "No module named 'not_installed'"),
    ],
)
def test_a_breach_of_the_protocol_is_named(built, called, message, write_module):
    with pytest.raises(KorchError, match=re.escape(message)):
        initialised(write_module(NET.format(built=built, called=called)))


def test_a_wrong_name_says_what_there_is(write_module):
    model = write_module(NET.format(built="", called=""))
    for wrong, message in [
        (f"{model}work", "no torch.nn.Module called Network. It defines: Net."),
        (model.replace(".net", ".nets"), "/nets.py in "),
        ("os:system", "one of Python's own modules"),
    ]:
        with pytest.raises(KorchError, match=re.escape(message)):
            initialised(wrong)
    with pytest.raises(KorchError, match=r"deepspeech or hf:NAME or package\.module:Class"):
        check_options({"model": "nets/mine.py"})
    with pytest.raises(KorchError, match="Set model to hf:openai/whisper-tiny,"):
        check_options({"model": "openai/whisper-tiny"})


def test_a_class_that_is_not_there_shows_without_running_the_module(write_module):
    model = write_module("1 / 0\nclass Net: pass")
    check_defined(model)
    with pytest.raises(KorchError, match=r"has no Nett\. Its classes: Net"):
        check_defined(f"{model}t")


@pytest.mark.parametrize("typed", ["mine.py:Net", "./mine.py:Net", "mine.Net"])
def test_a_file_or_a_dot_gets_the_name_to_type(typed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").touch()
    with pytest.raises(KorchError, match="Write model=mine:Net"):
        check_options({"model": typed})


def test_only_a_change_of_the_code_or_of_what_it_imports_counts(write_module):
    model = write_module(
        "from . import parts\nimport beside", parts="from .deep import A", deep="A = 1", unused=""
    )
    Path("beside.py").write_text("B = 1")
    package = Path(model.partition(".")[0])

    def changes(path, text):
        before = source_digest(model)
        path.write_text(text)
        return source_digest(model) != before

    assert not changes(package / "deep.py", "# A comment.\r\nA=(1)\r\n")
    assert not changes(package / "unused.py", "C = 1")
    assert changes(package / "deep.py", "A = 2")
    assert changes(Path("beside.py"), "B = 2")


@pytest.mark.parametrize("model", ["deepspeech", "examples.convnet:ConvNet"])
def test_the_seed_alone_sets_the_first_weights(model):
    first, again, other = (initialised(model, seed).state_dict() for seed in (1, 1, 2))
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert all(not torch.equal(first[name], other[name]) for name in first if first[name].ndim > 1)


@pytest.mark.parametrize("model", ["deepspeech", "examples.convnet:ConvNet"])
def test_padding_does_not_change_an_output(model):
    network, features = initialised(model).eval(), torch.randn(2, 60, 8)
    features[1, 25:] = 0
    alone = network(features[1:, :25], torch.tensor([9]))
    torch.testing.assert_close(network(features, torch.tensor([20, 9]))[1, :9], alone[0], atol=1e-5, rtol=0)
