import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._inductor.exc import InvalidCxxCompiler

from orchestrator.errors import KorchError
from orchestrator.networks import build_network
from orchestrator.networks.base import Dropout
from orchestrator.registry import OBJECTIVES
from orchestrator.runtime import compiling
from orchestrator.runtime.graphs import Graphs
from orchestrator.runtime.noise import Noise
from tests.train.test_step import DESCRIPTION, new_network, train


@pytest.fixture
def compile_with(monkeypatch):
    """A layer that does not compile whole, or that has too many variants, is an error."""
    compile = torch.compile

    def use(backend):
        monkeypatch.setattr(torch, "compile", partial(compile, backend=backend, fullgraph=True))

    yield use
    torch.compiler.reset()


@pytest.mark.parametrize("model", ["tdnn", "deepspeech"])
def test_compiled_layers_keep_their_names_and_outputs_and_take_any_length(model, compile_with):
    compile_with(counter := CompileCounter())
    plain = build_network({**DESCRIPTION, "model": model})
    compiled = copy.deepcopy(plain)
    compiling.compile_layers(compiled)
    assert list(compiled.state_dict()) == list(plain.state_dict())
    counts = []
    for utterances, frames, training in ((3, 60, False), (1, 60, True), (3, 60, True), (5, 84, True)):
        inputs = torch.randn(utterances, frames, 12), torch.full((utterances,), frames // 3 - 1)
        with torch.set_grad_enabled(training):
            outputs = [
                each(*inputs, Dropout(0.1, Noise(torch.tensor(0), range(utterances))))
                for each in (compiled, plain)
            ]
        torch.testing.assert_close(*outputs)
        counts.append(counter.frame_count)
    assert 0 < counts[-2] == counts[-1]


def test_whatever_compiles_or_captures_keeps_other_lanes_out(compile_with, monkeypatch):
    seen = []

    def look(moment):
        seen.append((moment, compiling.TURN._is_owned()))

    compile_with(lambda graph, _: look("compiling") or graph)
    network = build_network({**DESCRIPTION, "num_hidden_layers": 1})
    compiling.compile_layers(network)

    def objective(logits, _):
        look("objective")
        logits.register_hook(lambda _: look("backward"))
        return logits.sum()

    monkeypatch.setattr(OBJECTIVES["ctc"].criterion, "loss", objective)
    train(network, 1, compile=True)
    monkeypatch.setattr(torch, "cuda", mock.MagicMock())
    Graphs().capture(lambda: look("capture"))
    monkeypatch.undo()
    assert seen == [("compiling", True), ("objective", False), ("backward", True), ("capture", True)]


def test_a_missing_compiler_is_a_short_error(compile_with):
    def backend(*_):
        raise InvalidCxxCompiler("g++")

    compile_with(backend)
    compiling.compile_layers(network := new_network())
    with pytest.raises(KorchError, match=r"^[^\n]*g\+\+ is not found.*set compile=false.$"):
        network(torch.randn(2, 60, 12), torch.tensor([20, 20]))
