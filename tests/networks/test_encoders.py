import numpy as np
import pytest
import torch

from benchmarks.launches import count_of
from benchmarks.made_up import made_up_job
from orchestrator.errors import KorchError
from orchestrator.experiment.model_file import read_model
from orchestrator.inference import export_model
from orchestrator.networks import build_network, network_options
from orchestrator.options import Options
from orchestrator.recipe.resolve import resolve_options
from orchestrator.runtime.device import Device
from tests.train.test_step import DESCRIPTION

SMALL_CONFORMER = {
    "model": "conformer",
    "hidden_dim": 16,
    "num_hidden_layers": 1,
    "num_heads": 2,
    "attention_context": 4,
    "kernel_size": 3,
    "feedforward_factor": 2,
}
SMALL_GCNN = {"model": "gcnn", "hidden_dim": 16, "num_hidden_layers": 3, "conv_channels": 4, "kernel_size": 3}
both = pytest.mark.parametrize("small", [SMALL_CONFORMER, SMALL_GCNN], ids=["conformer", "gcnn"])


def new(small):
    made = build_network(DESCRIPTION | small)
    made.initialise(torch.Generator().manual_seed(0))
    return made


@pytest.fixture
def network():
    return new(SMALL_CONFORMER)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("small", [SMALL_CONFORMER, SMALL_GCNN, SMALL_GCNN | {"conv_channels": 0}])
def test_padding_and_other_utterances_change_nothing(small):
    network = new(small)
    lengths, features = torch.tensor([100, 37, 12, 1, 0]), noise(5, 100, 12)
    features *= (torch.arange(100) < lengths[:, None])[..., None]
    together = network(features, frames := (lengths + 2) // 3)
    assert together.isfinite().all()
    for row in range(4):
        alone = network(features[row : row + 1, : lengths[row]], frames[row : row + 1])
        torch.testing.assert_close(together[row, : frames[row]], alone[0])


def test_a_frame_sees_its_context_and_not_its_place(network):
    features, frames = noise(1, 150, 12).requires_grad_(), torch.tensor([50])
    logits = network(features, frames)
    torch.testing.assert_close(network(features[:, 15:], frames - 5)[:, 6:], logits[:, 11:])
    (gradient,) = torch.autograd.grad(logits[0, 25, 0], features)
    # Attention reaches 4 outputs, the convolution 1, and the input layer 3 input frames.
    assert gradient[0].any(1).nonzero().flatten().tolist() == list(range(3 * 20 - 3, 3 * 30 + 3 + 1))


def test_attention_tells_left_from_right(network):
    attention = network.layers[1]
    seen = []
    attention.register_forward_pre_hook(lambda _, arguments: seen.extend(arguments))
    network(noise(1, 15, 12), torch.tensor([5]))
    hidden, frames = seen
    assert not torch.allclose(
        attention(hidden, frames)[0, 2], attention(hidden.flip(1), frames)[0, 2], atol=1e-4
    )


def test_but_for_the_utterances_mean_a_gcnn_sees_only_nearby_frames():
    network, features = new(SMALL_GCNN), noise(1, 150, 12).requires_grad_()
    for block in network.layers:
        block.mean_share.data.zero_()
    (gradient,) = torch.autograd.grad(network(features, torch.tensor([50]))[0, 25, 0], features)
    # The blocks reach 3 outputs, two convolutions 2 more, and the first 3 input frames.
    assert gradient[0].any(1).nonzero().flatten().tolist() == list(range(3 * 20 - 3, 3 * 30 + 3 + 1))


@both
def test_the_seed_alone_gives_the_first_weights(small):
    network = new(small)
    torch.testing.assert_close(new(small).state_dict(), network.state_dict(), rtol=0, atol=0)
    assert (
        network.layers[2].nearby.filters.any() and "layers.2.nearby.filters" not in network.hidden_matrices()
    )


@both
def test_a_pass_reads_nothing_back(small):
    job = made_up_job(Options(**small), Device("meta"), 120)
    count = count_of(
        lambda: job.network(job.minibatch.features, job.minibatch.output_frames).sum().backward()
    )
    assert count.launches and not count.read_back


@both
def test_a_broken_run_gives_the_same_bits_and_its_onnx_file_takes_any_length(project, small):
    own = {name: str(value) for name, value in small.items() if name != "model"}
    project.options |= {"model": small["model"], "model_options": own, "num_epochs": 1, "precision": "fp32"}
    project.options |= {"search": "greedy", "lm_weights": None, "test": None, **dict.fromkeys(own)}
    project.run_here()
    project.run_here(exp="exp/broken", exit_stage=1)
    project.run_here(exp="exp/broken", target="combine", model_options=None, **own)
    one, other = (
        read_model(project.exp.with_name(name) / "final.safetensors") for name in ("tiny", "broken")
    )
    np.testing.assert_equal(one.tensors, other.tensors)
    assert one.fields["network"].items() >= small.items()
    # It compares the file with torch, at other lengths than it was traced at.
    export_model(project.exp, project.directory / "exported", onnx=True)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"hidden_dim": 100}, "Set it to 104"),
        ({"model_options": "{kernel_size: 4}"}, "Set it to 5"),
        ({"model_options": "{heads: 2}"}, "has 'heads', .* Did you mean num_heads"),
        ({"model_options": "{dropout: 0.1}"}, "Set dropout outside the mapping"),
        ({"model_options": "{num_heads: 8}", "num_heads": "2"}, "num_heads is 2, and 8 in model_options"),
        ({"model_options": "{num_heads:2}"}, "it should be a mapping.* a space after each colon"),
        ({"model_options": "{num_heads: 2"}, "it should be a mapping"),
        ({"model_options": {"num_heads": 2}, "model": "tdnn"}, "num_heads=2 has no meaning with model=tdnn"),
    ],
)
def test_options_that_do_not_fit_are_refused(given, message, tmp_path):
    with pytest.raises(KorchError, match=message):
        resolve_options({"model": "conformer", "exp": tmp_path, **given})


def test_what_is_typed_counts_before_a_file_and_both_before_a_recipe(tmp_path):
    given = {"model": "conformer", "exp": tmp_path, "model_options": {"hidden_dim": 8}}
    assert resolve_options(given).hidden_dim == 8
    for from_file, expected in ("hidden_dim", 8), ("model_options", 16):
        assert resolve_options(given | {"hidden_dim": 16}, {from_file: tmp_path}).hidden_dim == expected


def test_a_users_module_gets_its_options_as_numbers(write_module):
    source = """
    class Net(nn.Linear):
        def __init__(self, feature_dim, num_outputs, hidden_dim, rate, sizes, gated, kind):
            super().__init__(feature_dim, num_outputs)
            self.given = [hidden_dim, rate, sizes.pop(), gated, kind]
    """
    own = "{hidden_dim: 8, rate: 1e-3, sizes: [2, 3], gated: false, kind: relu}"
    options = resolve_options({"model": write_module(source), "model_options": own})
    description = DESCRIPTION | network_options(options)
    for _ in range(2):
        assert build_network(description).module.given == [8, 0.001, 3, False, "relu"]
