import numpy as np
import pytest
import torch

from orchestrator.networks import build_network
from orchestrator.networks.constraint import constrain
from orchestrator.objectives.lfmmi.batches import Supervisor
from orchestrator.optimizers import build_optimizer
from orchestrator.options import Options
from orchestrator.runtime.device import DTYPES, Device
from orchestrator.runtime.minibatch import collate
from orchestrator.runtime.worker_state import WorkerState
from orchestrator.slots.worker import JobContext
from orchestrator.train.job import run_steps
from tests.objectives.lfmmi.test_sums import graph_maker
from tests.train.test_step import steps_of

MAKER = graph_maker()
CHAIN = {
    "feature_dim": 8,
    "hidden_dim": 16,
    "frame_subsampling_factor": 3,
    "model": "tdnnf",
    "objective": "lfmmi",
    "optimizer": "muon",
    "bottleneck_dim": 8,
    "num_hidden_layers": 3,
    "num_pdfs": MAKER.tree.num_pdfs,
}
CALM = {"objective": "lfmmi", "leaky_hmm_coefficient": 0.01}


def unevenness(matrix):
    sizes = np.linalg.svd(matrix, compute_uv=False)
    return sizes.max() / sizes.min() - 1


def new_network(model="tdnnf"):
    network = build_network(CHAIN | {"model": model})
    network.initialise(torch.Generator().manual_seed(0))
    return network


def examples(device):
    random, labels = np.random.default_rng(0), [np.array(each) for each in ([0, 1], [1, 0], [1], [0])]
    matrices = [random.normal(size=(length, 8)).astype(np.float32) for length in (22, 17, 10, 1)]
    plain = collate(matrices, labels, 3, device)
    return Supervisor(MAKER, Options(**CALM), device).supervise(plain, labels).to(device)


def train(network, steps, *, device="cpu", splits=1, **settings):
    worker, job = WorkerState(Device(device)), steps_of(**CALM, **settings)
    optimizer = build_optimizer(network.to(device), job.options)
    optimizer.start_job(0, 0.02, DTYPES[job.precision])
    minibatches = [examples(worker.device)] * steps
    return run_steps(worker, network, optimizer, minibatches, job, JobContext(splits))[0]


def test_padding_does_not_change_an_utterances_output():
    network, minibatch = new_network(), examples(Device("cpu"))
    together = network(minibatch.features, minibatch.output_frames)
    alone = network(minibatch.features[1:2, :17], minibatch.output_frames[1:2])
    torch.testing.assert_close(alone[0], together[1, :6])


@pytest.mark.parametrize("precision", DTYPES)
def test_each_precision_learns_and_keeps_the_factors_semi_orthogonal(precision):
    network = new_network()
    first = train(network, 1, precision=precision)
    train(network, 32, precision=precision)
    assert max(unevenness(layer.semi_orthogonal.detach()) for layer in network.layers) < 0.05
    assert first < -5 and train(network, 1, precision=precision) > -1


@pytest.mark.parametrize("weight", [0.0, 0.5])
def test_the_decoder_reads_the_chain_output_and_a_share_of_the_other(weight):
    logits = torch.tensor([[[1.0, 99.0, 5.0, 5.0]]])
    scores = build_network(CHAIN | {"xent_score_weight": weight}).scores(logits)
    assert scores.flatten().tolist() == pytest.approx(np.array([1, 30]) + weight * np.log(0.5))


def test_a_split_minibatch_takes_the_same_steps():
    whole, split = new_network(), new_network()
    train(whole, 3)
    train(split, 3, splits=3)
    torch.testing.assert_close(split.state_dict(), whole.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", ["tdnn", "deepspeech"])
def test_the_other_networks_learn_too(model):
    network = new_network(model)
    first = train(network, 1)
    train(network, 15)
    assert first < -5 and train(network, 1) > -2


def test_steps_leave_no_tensor_on_the_host_and_read_none_back():
    noise = {"dropout": 0.1, "frequency_mask": 0.2, "time_mask": 0.1}
    assert train(new_network(), 4, device="meta", precision="fp16", **noise).is_meta


def test_a_mean_of_factors_goes_to_the_nearest_that_is_semi_orthogonal():
    mean = np.random.default_rng(0).normal(size=(4, 9)).astype(np.float32)
    names = [f"{owner}layers.0.semi_orthogonal" for owner in ("", "optimizer.momentum.", "module.")]
    constrain(tensors := {name: mean.copy() for name in [*names, "output.weight"]})
    factor, *others = tensors.values()
    left, sizes, right = np.linalg.svd(mean, full_matrices=False)
    np.testing.assert_allclose(factor, sizes.mean() * left @ right, atol=1e-5)
    assert all((other == mean).all() for other in others)
