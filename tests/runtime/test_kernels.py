"""The Triton kernels: in the interpreter, through the compiler, and on a card.

Triton chooses its mode when it is imported, so each check runs in a process that has the mode it needs.
"""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import kaldifst
import numpy as np
import pytest
import torch
from torch.nn import functional

from benchmarks.made_up import made_up_graphs
from orchestrator.objectives.lfmmi.batches import Supervisor
from orchestrator.options import Options
from orchestrator.registry import OBJECTIVES
from orchestrator.runtime import path_sums
from orchestrator.runtime.device import Device
from orchestrator.runtime.forward_backward import PackedDenominator
from orchestrator.runtime.minibatch import collate
from orchestrator.runtime.packing import LEAK, Graph, pack_numerators
from tests.needs import require
from tests.objectives.lfmmi.test_sums import graph_maker
from tests.runtime.recording import Recording
from tests.slots.processes import KORCH

ROOT = Path(__file__).parents[2]
SETTINGS = {"leaky_hmm_coefficient": 0.1, "l2_regularize": 0.01, "xent_regularize": 0.2}
# CTC's have a doubled label, and one has no frame to spare.
LABELS = {"lfmmi": [[0, 1], [], [0]], "ctc": [[2, 2, 1, 3], [], [3, 1]]}
LENGTHS = [6, 1, 2]


def set_mode(variables):
    assert "triton" not in sys.modules, "an installation for the CPU has no Triton to import"
    os.environ.update(variables)
    # New tensors then hold NaN, which shows a read of what was never written.
    torch.use_deterministic_algorithms(True)


def process_with(**variables):
    require(find_spec("triton"), "needs Triton")
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), set_mode, (variables,))


@pytest.fixture(scope="module")
def interpreted():
    with process_with(TRITON_INTERPRET="1") as process:
        yield lambda check, *arguments: process.submit(check, *arguments).result()


def example(name, labels=None, lengths=LENGTHS, maker=None, device="cpu", **settings):
    """Logits, with a frame to spare, and their minibatch."""
    device, maker = Device(device), maker or graph_maker(phone_lm_order=3)
    labels = [np.array(each, int) for each in labels or LABELS[name]]
    minibatch = collate([np.zeros((each, 1), np.float32) for each in lengths], labels, 1, device)
    if name == "lfmmi":
        minibatch = Supervisor(maker, Options(objective="lfmmi", **SETTINGS | settings), device).supervise(
            minibatch, labels
        )
    shape = len(lengths), max(lengths) + 1, 2 * maker.tree.num_pdfs
    logits = 2 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return device.put(logits), minibatch.to(device)


def evaluate(objective, logits, minibatch):
    """The value, and the gradient of a multiple of it."""
    logits = logits.detach().requires_grad_()
    value = objective(logits, minibatch)
    return value.detach(), torch.autograd.grad(-0.5 * value, logits)[0]


def compare(name, logits, minibatch, tolerance=1e-5):
    value, gradient = evaluate(OBJECTIVES[name].criterion.kernel, logits, minibatch)
    expected = evaluate(OBJECTIVES[name].criterion.loss, logits, minibatch)
    torch.testing.assert_close(value, expected[0], atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(gradient, expected[1], atol=tolerance, rtol=tolerance)


def check_precision(name, dtype):
    logits, minibatch = example(name)
    compare(name, logits.to(dtype), minibatch, max(1e-5, torch.finfo(dtype).eps))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("ctc", torch.float32), ("lfmmi", torch.float32), ("lfmmi", torch.bfloat16)],
)
def test_the_kernel_gives_the_value_and_the_gradient_that_torch_does(interpreted, name, dtype):
    interpreted(check_precision, name, dtype)


def check_annealed(steps):
    logits, minibatch = example("lfmmi", [[0, 1], [0]], [9, 3])
    compare("lfmmi", logits, minibatch.after_random_start(steps))


@pytest.mark.parametrize("steps", [0, 1])
def test_the_kernel_anneals_as_torch_does(interpreted, steps):
    interpreted(check_annealed, steps)


def check_extremes():
    logits, minibatch = example("lfmmi", [[0, 1, 2]], [8], leaky_hmm_coefficient=1e-8)
    compare("lfmmi", 20 * logits, minibatch, 1e-4)


def test_scores_out_of_range_with_the_least_leak_and_a_phone_that_the_denominator_lacks(interpreted):
    interpreted(check_extremes)


def check_padding(name):
    logits, minibatch = example(name, LABELS[name][2:], [3])
    value, gradient = evaluate(OBJECTIVES[name].criterion.loss, logits, minibatch)
    padded = {
        field: functional.pad(tensor, [0, more] * (tensor.dim() - 1) + [0, 1])
        for more, (field, tensor) in enumerate(minibatch.tensors().items(), 1)
    }
    minibatch = replace(minibatch, **padded, frame_counts=None, output_counts=None, label_counts=None)
    found = evaluate(
        OBJECTIVES[name].criterion.kernel, functional.pad(logits, [0, 0, 0, 2, 0, 1], value=7), minibatch
    )
    torch.testing.assert_close(found, (value, functional.pad(gradient, [0, 0, 0, 2, 0, 1])))
    assert not found[1][1].any() and not found[1][0, 3:].any()


@pytest.mark.parametrize("name", LABELS)
def test_zeros_at_the_end_of_any_dimension_change_nothing(interpreted, name):
    interpreted(check_padding, name)


def check_nan(name):
    logits, minibatch = example(name, LABELS[name][2:], [2])
    logits[0, 1] = torch.nan
    value, gradient = evaluate(OBJECTIVES[name].criterion.kernel, logits, minibatch)
    assert value.isnan() and gradient[0, 1].isnan().any()


@pytest.mark.parametrize("name", LABELS)
def test_a_diverged_network_shows_in_the_value_and_the_gradient(interpreted, name):
    interpreted(check_nan, name)


def sum_over_every_path(scores, sources, targets, pdfs, weights, initial, final, leak):
    """A path is an arc for each frame, and the weights of all lie in one tensor with a dimension for each."""
    weights, initial, final, leak = map(torch.from_numpy, (weights, initial, final, leak))
    joints = torch.from_numpy(targets[:, None] == sources) + leak[sources]
    paths = initial[sources] * weights * scores[0, pdfs].exp()
    for frame in scores[1:]:
        paths = paths[..., None] * joints * weights * frame[pdfs].exp()
    return (paths * (final[targets] + leak @ final)).sum().log()


def check_graph(frames, arcs, initial, final, leak):
    """As a denominator, and without its leak as a numerator."""
    graph, pdfs = Graph.of_arcs(*arcs, initial, final, leak), int(arcs[2].max()) + 1
    scores = torch.randn(frames, pdfs, generator=torch.Generator().manual_seed(0))
    numerators = pack_numerators([graph._replace(state_weights=graph.state_weights[:LEAK])])
    graphs = [*map(torch.from_numpy, numerators)], [*PackedDenominator.of(graph, Device("cpu"))]
    log_sums, posteriors = path_sums.sum_paths(scores[None], torch.tensor([frames]), *graphs, pdfs, 30.0)
    scores = scores.double().requires_grad_()
    sums = [sum_over_every_path(scores, *arcs, initial, final, each) for each in (0 * leak, leak)]
    assert log_sums.sum().item() == pytest.approx((sums[0] - sums[1]).item(), abs=1e-5)
    expected = torch.stack([torch.autograd.grad(each, scores)[0] for each in sums], 1)
    torch.testing.assert_close(posteriors[0], expected.float())
    return graphs[1]


def check_random_graph():
    random = np.random.default_rng(0)
    # State 5 is never entered, 4 is never left, and 0 has so many arcs that its bundles need bundles.
    sources = random.choice([0, 1, 2, 3, 5], 100)
    targets, pdfs = np.append(random.integers([[5], [6]], size=(2, 60)), np.zeros((2, 40), int), 1)
    arcs = sources, targets, pdfs, random.random(100)
    # Fewer threads than states.
    with mock.patch.multiple(path_sums, _DENOMINATOR_THREADS=16, _FRAME_THREADS=16):
        pdfs, *_, levels = check_graph(3, arcs, *random.random((3, 6)))
    assert pdfs.shape[1] > 16 and levels.shape[1] > 2


def test_any_graph_with_pdfs_on_its_arcs_gives_the_sum_over_every_path(interpreted):
    interpreted(check_random_graph)


def test_a_den_fst_of_kaldi_gives_that_sum_too_and_hardly_grows(interpreted, shared):
    fst = kaldifst.StdVectorFst.read(str(shared / "kaldi-chain-an4/exp/chain/tdnn/den.fst"))
    found = [
        (state, arc.nextstate, arc.ilabel - 1, np.exp(-arc.weight.value))
        for state in range(fst.num_states)
        for arc in kaldifst.ArcIterator(fst, state)
    ]
    arcs, ones = [*map(np.array, zip(*found, strict=True))], np.ones(fst.num_states)
    pdfs, *_ = interpreted(check_graph, 2, arcs, ones / len(ones), ones, 0.1 * ones / len(ones))
    assert pdfs.shape[1] < 1.05 * fst.num_states


@pytest.mark.parametrize("name", LABELS)
def test_an_objective_is_a_few_operators_that_read_nothing_back(name):
    logits, minibatch = example(name, lengths=[500, 9, 9], device="meta")
    with Recording() as recording:
        _, gradient = evaluate(OBJECTIVES[name].criterion.kernel, logits.bfloat16(), minibatch)
    assert gradient.shape == logits.shape
    assert len([operator for operator, *_ in recording.kernels if not operator.is_view]) < 15


def check_compiling():
    """Through Triton's own launcher, up to the point where it needs a card."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    compiled, run = set(), JITFunction.run

    def compile_only(kernel, *arguments, warmup, **keywords):
        compiled.add(run(kernel, *arguments, warmup=True, **keywords))

    for capability, dtype in (70, torch.float16), (80, torch.float32), (90, torch.bfloat16):
        card = SimpleNamespace(
            get_current_device=partial(int, capability),
            get_current_stream=int,
            get_current_target=partial(GPUTarget, "cuda", capability, 32),
        )
        driver.set_active(card)
        compiled.clear()
        with mock.patch.object(JITFunction, "run", compile_only):
            for name in LABELS:
                for lengths in [6, 1, 2], [15, 3, 3]:
                    logits, minibatch = example(name, lengths=lengths)
                    for rows, part in zip(logits.to(dtype).split(2), minibatch.split(2), strict=True):
                        evaluate(OBJECTIVES[name].criterion.kernel, rows, part)
        assert len(compiled) == 6
        for kernel in compiled:
            assert f".target sm_{capability}" in kernel.asm["ptx"] and kernel.asm["cubin"]
            # That would pass values through shared memory, with barriers, in the loops over the arcs.
            assert "convert_layout" not in kernel.asm["ttgir"]


def test_each_kernel_compiles_once_for_volta_ampere_and_hopper(tmp_path):
    with process_with(TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path)) as process:
        process.submit(check_compiling).result()


def check_real_size(name, device="cuda", utterances=16, frames=410, graph_size=(51, 2000)):
    """Up to 100,000 arcs. A race between threads would show as a value that changes."""
    random, maker = np.random.default_rng(0), made_up_graphs(*graph_size)
    lengths = [frames, *random.integers(frames // 2, frames, utterances - 1).tolist()]
    most, frames_each = (len(maker.words), 8) if name == "lfmmi" else (40, 1.5)
    labels = [random.integers(1, most, int(each / frames_each)) for each in lengths]
    logits, minibatch = example(name, labels, lengths, maker, device)
    for dtype in torch.float32, torch.bfloat16, torch.float16:
        compare(name, logits.to(dtype), minibatch, 0.01)
    assert len({OBJECTIVES[name].criterion.kernel(logits, minibatch).item() for _ in range(utterances)}) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", LABELS)
def test_a_card_gives_what_torch_does_at_real_size(name, tmp_path):
    """In a process of its own, which holds the card's lock and leaves no context behind."""
    log = tmp_path / "kernel.log"
    command = [*KORCH, "run", "--gpu", "1", log, sys.executable, "-m", __name__]
    assert subprocess.run([*command, name], cwd=ROOT).returncode == 0, log.read_text()


if __name__ == "__main__":
    check_real_size(sys.argv[1])
