"""A GPU's path through a job, on the CPU. A recording stands in for the graph, and a toy for the kernel."""

import copy

import numpy as np
import pytest
import torch

from benchmarks.made_up import made_up_graphs, made_up_job
from orchestrator.networks import build_network
from orchestrator.objectives.nnet2.loss import chunk_minibatch
from orchestrator.optimizers import build_optimizer
from orchestrator.options import Options
from orchestrator.registry import OBJECTIVES
from orchestrator.runtime.device import DTYPES, Device
from orchestrator.runtime.graphs import Graphs
from orchestrator.runtime.minibatch import Minibatch
from orchestrator.runtime.worker_state import WorkerState
from orchestrator.slots.worker import JobContext, OutOfMemoryError
from orchestrator.train import stepper
from orchestrator.train.job import run_steps
from orchestrator.train.tasks import Steps
from tests.networks.test_encoders import SMALL_CONFORMER, SMALL_GCNN
from tests.objectives.nnet2 import test_pnorm
from tests.runtime import recording
from tests.train.test_step import DESCRIPTION, NOISE, examples, steps_of

LENGTHS = [(31, 40, 17, 25, 9), (33, 38, 20, 22, 12), (90, 80), (29, 41, 17, 25, 9), (85, 88), (84, 70)]
JOBS = (0, 0.01), (50, 0.03)


def first_label_everywhere(logits, minibatch):
    spoken = torch.arange(logits.shape[1]) < minibatch.output_frames[:, None]
    labels = minibatch.labels[:, None, :1].expand(-1, logits.shape[1], 1)
    return (logits.float().log_softmax(2).gather(2, labels)[..., 0] * spoken).sum()


@pytest.fixture
def replays(monkeypatch):
    counts = recording.replace_graphs(monkeypatch)
    for name in "loss", "kernel":
        monkeypatch.setattr(OBJECTIVES["ctc"].criterion, name, first_label_everywhere)
    return counts


def train(*, fast, model="tdnnf", splits=1, crashes=0, device="cpu", **settings):
    """Two jobs on one worker. Gives their objectives, the change in the weights, and the report."""
    worker, description = (
        WorkerState(Device(device)),
        {"bottleneck_dim": 8, "optimizer": "muon", **DESCRIPTION},
    )
    worker.has_fast_paths, description["model"] = fast, model
    description |= {"conformer": SMALL_CONFORMER, "gcnn": SMALL_GCNN}.get(model, {})
    network = build_network(description)
    network.initialise(torch.Generator().manual_seed(0))
    first = copy.deepcopy(network.to(device).state_dict())
    optimizer, totals = build_optimizer(network, Options(weight_decay=0.5)), []
    for piece, (steps, rate) in enumerate(JOBS):
        job = steps_of(rate, piece=piece, **NOISE | settings)
        optimizer.start_job(steps, rate, DTYPES[job.precision])
        minibatches = [examples(worker.device, lengths) for lengths in LENGTHS]
        context = JobContext(splits, crashes=crashes)
        total, _ = run_steps(worker, network, optimizer, minibatches, job, context, random_start=True)
        totals.append(total.item())
    change = torch.cat([(each - first[name]).flatten() for name, each in network.state_dict().items()])
    return totals, change.cpu(), worker.report()


def assert_alike(fast, plain, tolerance):
    assert fast[0] == pytest.approx(plain[0], rel=tolerance)
    assert (fast[1] - plain[1]).norm() < tolerance * plain[1].norm()


@pytest.mark.parametrize("model", ["tdnnf", "deepspeech", "conformer", "gcnn"])
def test_padded_and_replayed_steps_are_the_plain_ones_whatever_the_job(model, replays, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # Its LSTM cannot be recorded.
    fast = train(fast=True, model=model)
    assert fast[2]["fast_paths"] == ["graph", "kernel"] and not fast[2]["fallbacks"]
    assert len(replays) >= 2 * len(LENGTHS)
    assert_alike(fast, train(fast=False, model=model), 1e-3)


@pytest.mark.parametrize(
    ("model", "precision"), [("tdnn", "bf16"), ("tdnn", "fp16"), ("conformer", "bf16"), ("gcnn", "bf16")]
)
def test_sixteen_bits_are_cast_in_one_launch(model, precision, replays):
    fast = train(fast=True, model=model, precision=precision)
    assert fast[2]["fast_paths"] == ["fused", "graph", "kernel"]
    assert_alike(fast, train(fast=False, model=model, precision=precision), 0.2)


def test_a_card_that_splits_minibatches_keeps_the_kernel_alone(replays):
    assert train(fast=True, splits=2)[2] == {
        "fast_paths": ["kernel"],
        "fallbacks": [],
        "device_seconds": None,
    }


@pytest.mark.parametrize(("given", "said"), [({"crashes": 2}, True), ({"fast_paths": False}, False)])
def test_a_job_that_keeps_crashing_takes_the_plain_path_and_so_may_a_user(given, said, replays):
    report = train(fast=True, **given)[2]
    assert not report["fast_paths"] and not replays and bool(report["fallbacks"]) == said


def no_compiler(*_):
    raise RuntimeError("Failed to find C compiler.\nPlease specify one.")


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (no_compiler, "it failed with RuntimeError: Failed to find C compiler."),
        (lambda *inputs: first_label_everywhere(*inputs) + 43 * 0.25, "its result is off by 25.0%"),
        (lambda *inputs: first_label_everywhere(*inputs) * np.nan, "its result is off by nan%"),
        (
            lambda logits, each: (
                first_label_everywhere(logits, each) + (logits - logits.detach())[:, -1].sum()
            ),
            "off",
        ),
    ],
)
def test_a_faulty_kernel_gives_way_and_leaves_no_trace(kernel, reason, replays, monkeypatch, capsys):
    monkeypatch.setattr(OBJECTIVES["ctc"].criterion, "kernel", kernel)
    totals, change, report = train(fast=True)
    (said,) = report["fallbacks"]
    assert reason in said and "Triton kernel" in said and said in capsys.readouterr().err
    assert report["fast_paths"] == [] and report["device_seconds"] is None
    plain = train(fast=False)
    assert totals == plain[0] and torch.equal(change, plain[1])


def test_a_graph_that_repeats_its_noise_gives_way(replays, monkeypatch):
    def capture(_, launch):
        seed = launch.func.__self__._seed
        frozen = seed.clone()
        return recording.capture(lambda: (seed.copy_(frozen), launch()))

    monkeypatch.setattr(Graphs, "capture", capture)
    fast = train(fast=True)
    assert (
        fast[2]["fast_paths"] == ["kernel"] and "CUDA graph, as its result is off" in fast[2]["fallbacks"][0]
    )
    assert_alike(fast, train(fast=False), 1e-3)


def test_a_capture_that_fails_later_costs_no_step(replays, monkeypatch):
    def capture(_, launch):
        if replays:
            with monkeypatch.context() as patch:
                patch.setattr(torch, "_foreach_sub_", no_compiler)
                recording.capture(launch)
        replay = recording.capture(launch)
        return lambda: replays.append(replay())

    monkeypatch.setattr(Graphs, "capture", capture)
    fast = train(fast=True)
    assert fast[2]["fast_paths"] == ["kernel"] and len(replays) > 3
    assert_alike(fast, train(fast=False), 1e-3)


def test_a_wrong_cast_gives_way(replays, monkeypatch):
    call_in = stepper.call_in
    monkeypatch.setattr(stepper, "call_in", lambda *arguments: -call_in(*arguments))
    assert train(fast=True, precision="bf16")[2]["fast_paths"] == ["graph", "kernel"]


def test_running_out_of_memory_is_left_to_the_pool(replays, monkeypatch):
    def kernel(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(OBJECTIVES["ctc"].criterion, "kernel", kernel)
    with pytest.raises(OutOfMemoryError):
        train(fast=True)


@pytest.mark.parametrize("capturable", [False, True])
def test_a_users_module_is_captured_only_if_it_says_so(capturable, replays, monkeypatch, tmp_path):
    name = f"dropping_{capturable}"
    (tmp_path / f"{name}.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        f"    capturable = {capturable}\n"
        "    def forward(self, features, lengths):\n"
        "        return super().forward(torch.nn.functional.dropout(features[:, ::3], 0.2, self.training))\n"
    )
    monkeypatch.chdir(tmp_path)
    report = train(fast=True, model=f"{name}:Net")[2]
    assert ("graph" in report["fast_paths"]) == bool(replays) == capturable and not report["fallbacks"]


def test_the_first_steps_after_a_random_start_may_be_unlike_the_others(replays, monkeypatch):
    class Early(Minibatch):
        is_replayable = False

    def after_random_start(minibatch, steps):
        seen.append(steps)
        return Early(**vars(minibatch) | {"features": -minibatch.features}) if steps < 50 else minibatch

    usual, every, seen = train(fast=True), len(replays), []
    monkeypatch.setattr(Minibatch, "after_random_start", after_random_start)
    fast = train(fast=True)
    assert seen == [*range(6), *range(50, 56)] and 0 < len(replays) - every < every
    assert "graph" in fast[2]["fast_paths"] and fast[0] != usual[0]
    assert_alike(fast, train(fast=False), 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["tdnn", "tdnnf", "deepspeech", "conformer", "gcnn"])
@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_a_card_takes_every_fast_path_and_agrees_with_the_cpu(model, precision):
    precision = Device("cuda").choose_precision(precision)
    fast = train(fast=True, model=model, device="cuda", precision=precision)
    assert {"graph", "kernel"} <= set(fast[2]["fast_paths"]) and not fast[2]["fallbacks"]
    assert fast[2]["device_seconds"] > 0
    assert_alike(fast, train(fast=False, model=model), 0.02 if precision == "fp32" else 0.5)


def train_nnet2(*, fast, device="cpu"):
    worker, options = WorkerState(Device(device)), Options(objective="ce", precondition_rank_out=8)
    worker.has_fast_paths, network = fast, test_pnorm.network_of(*test_pnorm.new_model()).to(device)
    optimizer, totals = build_optimizer(network, options), []
    first = torch.nn.utils.parameters_to_vector(network.parameters()).detach()
    for rate in (0.01, 0.003):
        optimizer.start_job(0, rate, torch.float32)
        batches = (test_pnorm.examples(network, 32 if step < 15 else 9, seed=step) for step in range(16))
        minibatches = [chunk_minibatch(*batch, worker.device).to(worker.device) for batch in batches]
        job = Steps(options=options, learning_rate=rate, precision="fp32")
        totals.append(run_steps(worker, network, optimizer, minibatches, job, JobContext())[0])
    change = torch.nn.utils.parameters_to_vector(network.parameters()).detach() - first
    return [each.item() for each in totals], change.cpu(), worker.report()


def test_nnet2_replays_all_but_a_jobs_first_steps(replays):
    fast, plain = train_nnet2(fast=True), train_nnet2(fast=False)
    assert fast[2]["fast_paths"] == ["graph"] and len(replays) > 26
    assert fast[0] == plain[0] and torch.equal(fast[1], plain[1])


@pytest.mark.gpu
def test_a_card_replays_nnet2():
    fast = train_nnet2(fast=True, device="cuda")
    assert fast[2]["fast_paths"] == ["graph"]
    assert_alike(fast, train_nnet2(fast=False), 0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("objective", ["ctc", "lfmmi"])
def test_no_step_waits_for_a_card(objective):
    worker, maker = WorkerState(Device("cuda")), made_up_graphs(12, 50) if objective == "lfmmi" else None
    network, optimizer, minibatch, *rest = made_up_job(
        Options(objective=objective), worker.device, 300, maker
    )
    run_steps(worker, network, optimizer, [minibatch], *rest, JobContext())
    torch.cuda.set_sync_debug_mode("error")
    try:
        total, _ = run_steps(worker, network, optimizer, [minibatch] * 8, *rest, JobContext())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert total.isfinite() and {"graph", "kernel"} <= set(worker.report()["fast_paths"])
