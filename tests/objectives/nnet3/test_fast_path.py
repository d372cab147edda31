"""A GPU's path through a job. On the CPU, a recording stands in for the graph, and refuses to read back."""

from itertools import islice

import pytest
import torch

from orchestrator.objectives.nnet3.loss import chain
from orchestrator.optimizers import build_optimizer
from orchestrator.options import Options
from orchestrator.registry import OBJECTIVES
from orchestrator.runtime import c_sums
from orchestrator.runtime.device import DTYPES, Device
from orchestrator.runtime.worker_state import WorkerState
from orchestrator.slots.worker import JobContext
from orchestrator.train.job import run_steps
from orchestrator.train.tasks import Steps
from tests.objectives.nnet3.in_torch import minibatches, network_of
from tests.runtime import recording
from tests.runtime.test_kernels import evaluate
from tests.train.test_fast_paths import assert_alike

STEPS = 16


def shortest(tdnn, network, size, device="cpu"):
    every = minibatches(tdnn, tdnn / "egs/cegs.1.ark", network, str(size), l2=1e-3, device=device)
    return (each for each in every if each.output_counts[0] == 20)


def train(tdnn, optimizer, *, fast, device="cpu", precision="fp32"):
    """Two jobs on one worker. Gives their objectives, the change in the weights, and the report."""
    worker, network = WorkerState(Device(device)), network_of(tdnn / "0.mdl").to(device).train()
    worker.has_fast_paths, options = fast, Options(objective="nnet3", optimizer=optimizer)
    update, totals = build_optimizer(network, options), []
    first = torch.nn.utils.parameters_to_vector(network.parameters()).detach()
    examples = list(islice(shortest(tdnn, network, 2, device), 2))
    for rate, steps in ((2e-4, STEPS), (1e-4, 3)):
        update.start_job(0, rate, DTYPES[precision])
        job = Steps(options=options, learning_rate=rate, precision=precision)
        totals.append(run_steps(worker, network, update, (examples * steps)[:steps], job, JobContext())[0])
    change = torch.nn.utils.parameters_to_vector(network.parameters()).detach() - first
    return [each.item() for each in totals], change.cpu(), worker.report()


def test_replayed_steps_read_nothing_back_and_are_the_plain_ones(tdnn, monkeypatch):
    monkeypatch.setattr(c_sums, "serves", lambda scores: False)  # A GPU has no use for it.
    replays = recording.replace_graphs(monkeypatch)
    monkeypatch.setattr(OBJECTIVES["nnet3"].criterion, "kernel", chain)
    fast = train(tdnn, "nnet3", fast=True)
    assert fast[2]["fast_paths"] == ["graph", "kernel"] and not fast[2]["fallbacks"]
    assert len(replays) > STEPS - 3
    assert_alike(fast, train(tdnn, "nnet3", fast=False), 0.02)


def test_the_kernels_objective_reads_nothing_back(tdnn):
    minibatch = next(shortest(tdnn, network_of(tdnn / "0.mdl"), 2, "meta"))
    with recording.Recording():
        _, gradient = evaluate(
            OBJECTIVES["nnet3"].criterion.kernel, torch.empty(2, 20, 480, device="meta"), minibatch
        )
    assert gradient.shape == (2, 20, 480)


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", ["nnet3", "muon"])
@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_a_card_takes_the_fast_paths_and_agrees_with_the_cpu(tdnn, optimizer, precision):
    precision = Device("cuda").choose_precision(precision)
    fast = train(tdnn, optimizer, fast=True, device="cuda", precision=precision)
    assert fast[2]["fast_paths"] == ["graph", "kernel"] and not fast[2]["fallbacks"]
    assert_alike(fast, train(tdnn, optimizer, fast=False), 0.1 if precision == "fp32" else 0.5)
