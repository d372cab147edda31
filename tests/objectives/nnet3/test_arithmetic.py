"""The network, the objective and the update, against Kaldi's programs."""

import re

import kaldiio
import numpy as np
import pytest
import torch

from orchestrator.kaldi.nnet3.components import Shape
from orchestrator.kaldi.nnet3.model import read_nnet3
from orchestrator.kaldi.nnet3.weights import describe, tensors_of
from orchestrator.objectives.nnet3.layers import Mask, Relu, TimeMask
from orchestrator.objectives.nnet3.loss import chain, diagnose
from orchestrator.objectives.nnet3.update import Nnet3Sgd
from orchestrator.options import Options
from orchestrator.runtime.noise import Noise
from tests.objectives.nnet3.in_torch import minibatches, network_of
from tests.objectives.nnet3.networks import cnn_tdnn, tdnnf


@torch.no_grad()
def compute(network, features, ivectors, frames_per_chunk=141):
    """As nnet3-compute, which gives a chunk the i-vector of its middle."""
    (left, right), chunks = network.margins, []
    for start in range(0, len(features), frames_per_chunk):
        times = range(start, min(start + frames_per_chunk, len(features)), 3)
        ivector = ivectors[min((times[0] + times[-1]) // 2 // 10, len(ivectors) - 1)]
        frames = np.arange(start - left, times[-1] + 3 + right).clip(0, len(features) - 1)
        rows = np.hstack([features[frames], np.tile(ivector, (len(frames), 1))])
        chunks.append(network.scores(network(torch.tensor(rows)[None]))[0])
    return torch.cat(chunks).numpy()


def test_the_output_is_kaldis(chain_an4, an4, tdnn):
    features = dict(kaldiio.load_ark(str(an4 / "data/test_hires/feats.ark")))
    ivectors = dict(kaldiio.load_ark(str(chain_an4 / "exp/nnet3/ivectors_test/ivector_online.1.ark")))
    expected, network = (
        dict(kaldiio.load_ark(str(chain_an4 / "expected/output.ark"))),
        network_of(tdnn / "final.mdl"),
    )
    assert len(expected) == 2
    for key, output in expected.items():
        np.testing.assert_allclose(compute(network, features[key], ivectors[key]), output, atol=1e-3)


@pytest.mark.parametrize("egs", ["exp/chain/tdnn/egs/valid_diagnostic.cegs", "expected/constrained.cegs"])
def test_the_objective_is_kaldis(chain_an4, tdnn, egs):
    network = network_of(tdnn / "final.mdl")
    with torch.no_grad():
        sums = sum(
            diagnose(network(each.features), each) for each in minibatches(tdnn, chain_an4 / egs, network)
        )
    lines = (chain_an4 / "expected/objective.txt").read_text()
    (xent, _), (objective, frames) = re.findall(rf"{egs}: .* is (\S+) per frame, over (\d+)", lines)
    assert sums[0] == int(frames)
    assert (sums[[1, 3]] / sums[0]).tolist() == pytest.approx([float(objective), float(xent)], abs=1e-4)


def train(tdnn, start, egs, *, rate, max_change, momentum=0.0, precision=None, **options):
    """Without the orthonormal constraint. Returns the network, and each step's objective."""
    network = network_of(start).train()
    network.forget_statistics()
    optimizer, objectives = (
        Nnet3Sgd(network, Options(objective="nnet3", max_param_change=max_change, momentum=momentum)),
        [],
    )
    optimizer.configure(2, first_iteration=False)
    optimizer.start_job(0, rate, torch.float32)
    for minibatch in minibatches(tdnn, egs, network, "8", **options):
        optimizer.begin_step()
        with torch.autocast("cpu", enabled=precision == "bf16"):
            outputs = network(minibatch.features)
        objectives.append(chain(outputs, minibatch))
        optimizer.backward(objectives[-1], minibatch.output_frames.sum())
        optimizer.step()
        optimizer.end_step()
    return network, objectives


def train_in_kaldi(kaldi, tdnn, tmp_path, config, egs, rate, flags, shift=0):
    (tmp_path / "config").write_text(config)
    kaldi(f"""nnet3-init config - | nnet3-copy --learning-rate={rate} - start
        nnet3-chain-copy-egs --frame-shift={shift} ark:{egs} ark:- |
        nnet3-chain-merge-egs --minibatch-size=8 ark:- ark:- |
        nnet3-chain-train --use-gpu=no --xent-regularize=0.1 --leaky-hmm-coefficient=0.1 \
          --l2-regularize-factor=0.5 {flags} start {tdnn}/den.fst ark:- end""")
    return [
        tensors_of(model, describe(model, 3))
        for model in map(read_nnet3, (tmp_path / "start", tmp_path / "end"))
    ]


def first_chunks(source, count, path):
    """Those of the first one's width."""
    chunks = source.read_bytes().split(end := b"</Nnet3ChainEg> ")[:-1]
    width = re.search(rb"<FramesPerSeq> .....", chunks[0], re.S)[0]
    path.write_bytes(end.join([each for each in chunks if width in each][:count]) + end)
    return path


def errors(network, start, end):
    """Of each weight's change, relative to that change."""
    return {
        name: float(
            np.linalg.norm(own.detach().numpy() - end[name]) / np.linalg.norm(end[name] - start[name])
        )
        for name, own in network.named_parameters()
    }


def small_tdnnf(tdnn):
    return tdnnf(tdnn / "configs/idct.mat", 48, 16, (1, 0, 3), random=False, stddev=0.1)


@pytest.mark.parametrize(
    ("kind", "egs", "max_change", "shift", "l2"),
    [
        ("tdnnf", "exp/chain/tdnn/egs/cegs.1.ark", 100, 0, 0.0),
        ("tdnnf", "expected/constrained.cegs", 0.5, 2, 0.005),
        ("cnn", "exp/chain/tdnn/egs/cegs.1.ark", 2, 1, 0.0),
    ],
)
def test_one_update_is_kaldis(chain_an4, tdnn, kaldi, tmp_path, kind, egs, max_change, shift, l2):
    """Kaldi constrains a matrix at random, so it must equal korch's either before the constraint or after."""
    egs = first_chunks(chain_an4 / egs, 8, tmp_path / "egs")
    config = small_tdnnf(tdnn) if kind == "tdnnf" else cnn_tdnn(random=False)
    flags = f"--max-param-change={max_change} --l2-regularize={l2}"
    start, end = train_in_kaldi(kaldi, tdnn, tmp_path, config, egs, 0.002, flags, shift)
    network, _ = train(
        tdnn, tmp_path / "start", egs, rate=0.002, max_change=max_change, shift=[0, 1, -1][shift], l2=l2
    )
    plain = errors(network, start, end)
    network.after_step(4)
    constrained = errors(network, start, end)
    # A unit that rounds to the other side of its ReLU shows in so narrow a network as the CNN.
    assert max(map(min, plain.values(), constrained.values())) < (0.001 if kind == "tdnnf" else 0.03)
    for name, sums in network.state_dict().items():
        if "batchnorm" in name:
            np.testing.assert_allclose(sums / sums[0], end[name] / end[name][0], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("steps", "tolerance"), [(11, 0.01), (20, 0.08)])
def test_updates_with_momentum_follow_kaldis(tdnn, kaldi, tmp_path, steps, tolerance):
    """After 11 steps, korch measures the natural gradient's norm less often. bf16 stays near too."""
    egs = first_chunks(tdnn / "egs/cegs.1.ark", 8 * steps, tmp_path / "egs")
    config = small_tdnnf(tdnn).replace("orthonormal-constraint=-1", "")
    start, end = train_in_kaldi(kaldi, tdnn, tmp_path, config, egs, 0.0002, "--momentum=0.5")
    (network, exact), (_, rounded) = (
        train(tdnn, tmp_path / "start", egs, rate=0.0002, max_change=2, momentum=0.5, precision=precision)
        for precision in ("fp32", "bf16")
    )
    assert len(exact) == steps
    assert np.median(list(errors(network, start, end).values())) < tolerance
    assert sum(rounded[5:]).item() == pytest.approx(sum(exact[5:]).item(), rel=0.02)


def test_a_cnn_computes_what_kaldi_does(an4, tdnn, kaldi, tmp_path):
    """After a minibatch, which gives it batch-norm statistics."""
    train_in_kaldi(
        kaldi,
        tdnn,
        tmp_path,
        cnn_tdnn(),
        first_chunks(tdnn / "egs/cegs.1.ark", 8, tmp_path / "egs"),
        0.002,
        "",
    )
    _, features = next(kaldiio.load_ark(str(an4 / "data/test_hires/feats.ark")))
    ivectors = np.random.default_rng(0).normal(size=(len(features) // 10 + 1, 16)).astype(np.float32)
    for name, matrix in (("features", features), ("ivectors", ivectors)):
        kaldiio.save_ark(str(tmp_path / name), {"a": matrix})
    flags = (
        "--use-gpu=no --frame-subsampling-factor=3 --frames-per-chunk=141 "
        "--online-ivectors=ark:ivectors --online-ivector-period=10"
    )
    kaldi(f"nnet3-compute {flags} end ark:features ark:output")
    ((_, expected),) = kaldiio.load_ark(str(tmp_path / "output"))
    np.testing.assert_allclose(compute(network_of(tmp_path / "end"), features, ivectors), expected, atol=1e-3)


def masks(kind, frames=1, **fields):
    layer = kind({"Dim": 40, "BlockDim": 40, "DropoutProportion": 0.2, **fields}, Shape(40, 40, [0]))
    return layer(torch.ones(frames, 4000, 40), [slice(None)], Noise(torch.tensor(1), range(4000)))


def test_the_masks_have_kaldis_distributions():
    continuous, binary = masks(Mask, Continuous=True), masks(Mask)
    assert [continuous.min(), continuous.mean(), continuous.max()] == pytest.approx([0.6, 1, 1.4], abs=0.01)
    assert binary.unique().tolist() == [0, 1.25]
    assert binary.mean() == pytest.approx(1, abs=0.01)
    for regions in (1, 2):
        bands = masks(Mask, SpecAugmentMaxProportion=0.5, SpecAugmentMaxRegions=regions)[0]
        assert (40 - bands.sum(1)).unique().tolist() == list(range(21))
        assert bands.mean(0).tolist() == pytest.approx([0.75] * 40, abs=0.03)
        assert ((bands != bands.roll(1, 1)).sum(1).max() > 2) == (regions > 1)
    times = masks(TimeMask, 300, ZeroedProportion=0.2, TimeMaskMaxFrames=20)
    assert times[0].mean() == pytest.approx(0.2, abs=0.02)
    assert times[200:].mean() == pytest.approx(40.5 / 51, abs=0.01)


def test_self_repair_pushes_only_the_units_that_are_stuck():
    layer = Relu({"Dim": 3, "SelfRepairScale": 0.5}, Shape(3, 3, [0]))
    inputs = torch.tensor([[[-1.0, 1, 1], [-1, -1, 1]]], requires_grad=True)
    layer(inputs, [slice(None)], None).sum().backward()
    assert inputs.grad[0].tolist() == [[0.5, 1, 0.5], [0.5, 0, 0.5]]
