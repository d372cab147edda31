import copy

import numpy as np
import pytest
import torch

from orchestrator.networks import build_network
from orchestrator.networks.base import Dropout
from orchestrator.optimizers import build_optimizer
from orchestrator.optimizers.muon import Optimizer, orthogonalise
from orchestrator.options import Options
from orchestrator.runtime.augment import _uneven, perturb, spec_augment
from orchestrator.runtime.device import DTYPES, Device, naming_faults
from orchestrator.runtime.minibatch import collate
from orchestrator.runtime.noise import Noise
from orchestrator.runtime.worker_state import WorkerState
from orchestrator.slots.worker import DeviceBusyError, JobContext, OutOfMemoryError
from orchestrator.train.job import run_steps
from orchestrator.train.tasks import Steps

DESCRIPTION = {
    "model": "tdnn",
    "objective": "ctc",
    "feature_dim": 12,
    "units": ["a", "b", "c"],
    "hidden_dim": 16,
    "conv_channels": 4,
    "num_hidden_layers": 5,
    "frame_subsampling_factor": 3,
}
CALM = {"dropout": 0.0, "frequency_mask": 0.0, "time_mask": 0.0}
NOISE = {"dropout": 0.1, "frequency_mask": 0.2, "time_mask": 0.1, "perturbation": 1.0}


def new_network():
    network = build_network(DESCRIPTION)
    network.initialise(torch.Generator().manual_seed(0))
    return network


def examples(device, lengths=(31, 40, 17, 25, 1)):
    random = np.random.default_rng(0)
    matrices = [random.normal(size=(length, 12)).astype(np.float32) for length in lengths]
    return collate(matrices, [random.integers(1, 4, length // 9) for length in lengths], 3, device).to(device)


def steps_of(rate=0.02, precision="fp32", piece=0, **options):
    return Steps(options=Options(**CALM | options), learning_rate=rate, precision=precision, piece=piece)


def train(network, steps, *, device="cpu", splits=1, **settings):
    worker, job = WorkerState(Device(device)), steps_of(**settings)
    optimizer = Optimizer(dict(network.to(device).named_parameters()), network.hidden_matrices(), 5, 0.1)
    optimizer.start_job(0, job.learning_rate, DTYPES[job.precision])
    return run_steps(worker, network, optimizer, [examples(worker.device)] * steps, job, JobContext(splits))


def test_padding_and_neighbours_do_not_change_an_utterances_output():
    network, minibatch = new_network(), examples(Device("cpu"))
    together = network(minibatch.features, minibatch.output_frames)
    for row, (frames, outputs) in enumerate(
        zip(minibatch.frame_counts, minibatch.output_counts, strict=True)
    ):
        alone = network(minibatch.features[row : row + 1, :frames], minibatch.output_frames[row : row + 1])
        torch.testing.assert_close(alone[0], together[row, :outputs])


@pytest.mark.parametrize("precision", DTYPES)
def test_each_precision_learns(precision):
    network = new_network()
    first, _ = train(network, 1, precision=precision)
    train(network, 40, precision=precision)
    last, _ = train(network, 1, precision=precision)
    assert first < -20 and last > -2


@pytest.mark.parametrize("splits", [2, 64])
def test_a_split_minibatch_takes_the_same_steps(splits):
    whole, split = new_network(), new_network()
    train(whole, 3, **NOISE)
    train(split, 3, splits=splits, **NOISE)
    torch.testing.assert_close(split.state_dict(), whole.state_dict(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("precision", DTYPES)
def test_steps_leave_no_tensor_on_the_host_and_read_none_back(precision, monkeypatch):
    """Meta tensors have no values to read, and do not mix with the CPU's. They lack a CTC of their own."""

    def ctc_loss(log_posteriors, labels, input_lengths, target_lengths, reduction):
        assert labels.is_meta and isinstance(input_lengths, list) and isinstance(target_lengths, list)
        return log_posteriors.sum()

    monkeypatch.setattr(torch.nn.functional, "ctc_loss", ctc_loss)
    total, outputs = train(new_network(), 2, device="meta", splits=2, precision=precision, **NOISE)
    assert total.is_meta and outputs == 2 * (11 + 14 + 6 + 9 + 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_overflow_in_fp16_lowers_the_scale_and_spoils_no_weight(dtype):
    network, inside = new_network(), dtype != torch.float16
    optimizer = Optimizer(dict(network.named_parameters()), network.hidden_matrices(), fp16_inside=inside)
    optimizer.start_job(0, 0.01, dtype)
    before, scale = copy.deepcopy(network.state_dict()), optimizer.loss_scale.item()
    for parameter in network.parameters():
        parameter.grad = torch.full_like(parameter, torch.inf)
    optimizer.begin_step()
    optimizer.step()
    assert optimizer.loss_scale < scale
    torch.testing.assert_close(network.state_dict(), before)


@pytest.mark.parametrize(
    ("model", "device", "scale"),
    [("deepspeech", "meta", 1024), ("deepspeech", "cpu", 1), ("tdnn", "meta", 1)],
)
def test_bf16_scales_the_loss_only_for_a_recurrent_network_on_a_gpu(model, device, scale):
    description = {**DESCRIPTION, "model": model}
    optimizer = build_optimizer(build_network(description).to(device), Options())
    optimizer.loss_scale = torch.zeros(())  # one whose value can be read
    optimizer.start_job(0, 0.01, torch.bfloat16)
    assert optimizer.loss_scale == scale


@pytest.mark.parametrize(("shape", "orthogonalised"), [((4,), ()), ((4, 4), {"only"})])
def test_a_module_may_freeze_all_its_matrices_or_all_else(shape, orthogonalised):
    only = torch.nn.Parameter(torch.zeros(shape))
    optimizer = Optimizer({"only": only}, orthogonalised, weight_decay=0.1)
    optimizer.start_job(0, 0.01, torch.float32)
    optimizer.backward(only.sum(), torch.tensor(1))
    optimizer.begin_step()
    optimizer.step()
    assert (only > 0).all()


def test_adam_takes_torchs_steps():
    ours, theirs = (torch.nn.Parameter(torch.ones(5, 1)) for _ in range(2))
    optimizer, reference = Optimizer({"weight": ours}, ()), torch.optim.Adam([theirs], betas=(0.9, 0.98))
    optimizer.start_job(0, 0.01, torch.float32)
    for step in range(1, 15):
        ours.grad = torch.rand(5, 1, generator=torch.Generator().manual_seed(step)) - 0.5
        theirs.grad = ours.grad.clone()
        reference.param_groups[0]["lr"] = 0.01 * min(1, step / 10)
        optimizer.begin_step()
        optimizer.step()
        reference.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("shape", [(2, 8, 24), (2, 24, 8)])
def test_orthogonalising_keeps_the_directions_and_evens_out_their_sizes(shape):
    matrices = 100 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    inner = left.mT @ orthogonalise(matrices, torch.float32) @ right.mT
    sizes = inner.diagonal(dim1=1, dim2=2)
    assert sizes.min() > 0.6 and sizes.max() < 1.25
    torch.testing.assert_close(inner, sizes.diag_embed(), atol=1e-4, rtol=0)


def test_spec_augment_masks_the_shares_that_it_is_asked_for():
    noise = Noise(torch.tensor(0), range(200))
    masked = spec_augment(torch.ones(200, 700, 40), torch.full((200,), 600), 0.2, 0.05, noise) == 0
    assert not masked[:, 600:].all(2).any()
    masked = masked[:, :600]
    assert masked.all(2).float().mean() == pytest.approx(0.05, abs=0.005)
    assert masked.all(1).float().mean() == pytest.approx(0.19, abs=0.02)


@pytest.mark.parametrize(
    ("error", "named"),
    [
        (torch.OutOfMemoryError("CUDA out of memory."), OutOfMemoryError),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), OutOfMemoryError),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), OutOfMemoryError),
        (RuntimeError("CUDA error: all CUDA-capable devices are busy or unavailable"), DeviceBusyError),
        (RuntimeError("shapes cannot be multiplied"), RuntimeError),
    ],
)
def test_cudas_errors_are_told_apart(error, named):
    with pytest.raises(named), naming_faults():
        raise error


def test_noise_is_uniform_and_unrelated_to_its_neighbours():
    def draw(seed, skipped=0):
        noise = Noise(torch.tensor(seed), range(200))
        return [noise.uniform(500) for _ in range(skipped + 1)][-1]

    noise = draw(0)
    assert noise.min() >= 0 and noise.max() < 1
    assert noise.histc(20, 0, 1).tolist() == pytest.approx([5000] * 20, rel=0.06)
    for other in (noise.roll(1, 0), noise.roll(1, 1), noise.roll(2, 1), draw(0, skipped=1), draw(1)):
        assert torch.stack([noise.flatten(), other.flatten()]).corrcoef()[0, 1].abs() < 0.015


def perturbed(features, frames, strength=1.0):
    lengths = torch.full((len(features),), frames)
    return perturb(features, lengths, strength, Noise(torch.tensor(3), range(len(features))))


def test_perturbing_moves_a_formant_a_little_and_leaves_padding_alone():
    features = torch.zeros(200, 100, 40)
    features[:, :60, 25] = 100 + torch.arange(60) / 10
    changed = perturbed(features, 60)
    assert not changed[:, 60:].any()
    torch.testing.assert_close(perturbed(features[:, :60], 60), changed[:, :60])
    assert set(changed[:, 8].argmax(1).tolist()) == {23, 24, 25, 26, 27}
    tilts = perturbed(torch.zeros_like(features), 60)[:, 0]
    assert 0.4 < tilts.abs().max() <= 0.6 and abs(tilts.mean()) < 0.05
    assert not perturbed(features, 0).any()


@pytest.mark.parametrize(("strength", "farthest"), [(1, 6), (4, 13)])
@pytest.mark.parametrize("frames", [1, 7, 40, 300])
def test_an_uneven_pace_keeps_the_order_and_the_ends(frames, strength, farthest):
    times = torch.arange(frames)
    taken = _uneven(times, torch.full((200, 1), frames - 1), strength, Noise(torch.tensor(3), range(200)))
    assert (taken.diff() >= 0).all() and (taken[:, [0, -1]] == times[[0, -1]]).all()
    assert frames < 300 or (taken - times).abs().max() == farthest


def test_half_the_utterances_get_babble_in_their_pauses():
    features = torch.zeros(400, 200, 40)
    features[:, :100] = -30
    changed = perturbed(features, 200)
    contrasts = (changed[:, 150] - changed[:, 50]).mean(1)
    noisy = contrasts[contrasts < 20]
    assert len(noisy) == pytest.approx(200, abs=30) and 2.8 < noisy.min() < 4 and 6.5 < noisy.max() < 8.4


def test_plain_dropout_drops_its_share_anew_in_each_frame_and_layer():
    def masks(rows, frames):
        dropout = Dropout(0.2, Noise(torch.tensor(3), rows))
        return torch.stack([dropout.mask(torch.ones(len(rows), frames, 64)) for _ in range(10)])

    whole = masks(range(4), 50)
    assert whole.unique().tolist() == [0, 1.25] and whole.mean() == pytest.approx(1, abs=0.02)
    for axis in range(4):
        assert torch.stack([whole.flatten(), whole.roll(1, axis).flatten()]).corrcoef()[0, 1].abs() < 0.03
    assert torch.equal(masks(range(2, 4), 30), whole[:, 2:, :30])
