"""The worker's side of `korch plan`: the cost of a job, from a few steps on made-up examples."""

import resource
import statistics
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from orchestrator.kaldi.nnet2 import read_nnet2
from orchestrator.networks.base import Network
from orchestrator.networks.build import build_network
from orchestrator.objectives.lfmmi.batches import Supervisor, chain_description
from orchestrator.objectives.lfmmi.egs import read_graph_maker
from orchestrator.objectives.nnet2 import weights as pnorm_weights
from orchestrator.objectives.nnet2.chunks import chunk_frames, chunk_width
from orchestrator.optimizers.build import build_optimizer
from orchestrator.runtime.cache import Lane, load
from orchestrator.runtime.device import DTYPES, Device
from orchestrator.runtime.minibatch import Minibatch, collate
from orchestrator.slots.worker import JobContext
from orchestrator.train.examples import chunk_minibatch
from orchestrator.train.job import model_state
from orchestrator.train.step import run_steps

Payload = Mapping[str, Any]

# Natural gradient does more work in its first ten steps, and then in every fourth.
_STEPS_IN_A_ROUND = 4
_FEWEST_ROUNDS = 5
_SECONDS = 2.0
_FRAMES_PER_PHONE = 10
# Memory goes by the largest minibatch, with its padding and long utterances, and by the heap's holes between
# arrays of varying size. On Mini LibriSpeech that comes to about so many usual minibatches.
_LARGEST_MINIBATCH = 1.7
# A worker maps its two outboxes, and the two means that the loop alternates between.
_SHARED_MODELS = 4


def measure(lane: Lane, payload: Payload, context: JobContext) -> dict[str, Any]:
    random = np.random.default_rng(0)
    description, network = _NETWORKS.get(payload["network"]["model"], _plain_network)(payload, random)
    network.to(lane.device.torch)
    usual, largest = (
        _MINIBATCHES[description["objective"]]({**payload, "stretch": stretch}, network, lane.device, random)
        for stretch in (1, _LARGEST_MINIBATCH)
    )
    payload = {**payload, "piece": 0, "precision": lane.device.choose_precision(payload["precision"])}
    payload["learning_rate"] = payload["final_effective_lrate"]
    optimizer = build_optimizer(network, description, payload)

    def seconds_for(steps: int, minibatch: Minibatch = usual) -> float:
        minibatches, start = [minibatch.to(lane.device)] * steps, time.perf_counter()
        run_steps(lane, network, optimizer, minibatches, description, payload, context)[0].item()
        return time.perf_counter() - start

    # The first job of a worker also sets up its kernels.
    for _ in range(2):
        optimizer.start_job(0, payload["learning_rate"], 0.0, DTYPES[payload["precision"]])
        first = seconds_for(1)
    rounds = (payload["frames_per_job"] / sum(usual.frame_counts) - 1) / _STEPS_IN_A_ROUND
    times: list[float] = []
    while len(times) < rounds and (len(times) < _FEWEST_ROUNDS or sum(times) < _SECONDS):
        times.append(seconds_for(_STEPS_IN_A_ROUND))
    rest = sum(times) + (rounds - len(times)) * statistics.median(times[len(times) // 2 :] or [0.0])

    seconds_for(1, largest)
    host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    state = model_state(network, optimizer)
    outbox = {name: torch.zeros_like(each, device="cpu") for name, each in state.items()}
    start = time.perf_counter()
    for name, each in state.items():
        outbox[name].copy_(each)
    model_bytes = sum(each.nbytes for each in state.values())
    return {
        "step_seconds": first + rest,
        "copy_seconds": time.perf_counter() - start,
        "model_bytes": model_bytes,
        "host_bytes": host_bytes + _SHARED_MODELS * model_bytes,
        "gpu_bytes": lane.device.peak_memory(),
        "precision": payload["precision"],
    }


def _plain_network(payload: Payload, _random: np.random.Generator) -> tuple[Payload, Network]:
    description = {
        **payload["network"],
        "feature_dim": payload["feature_dim"],
        "units": [""] * payload["units"],
    }
    description |= chain_description(description, Path(payload["egs"]))
    torch.manual_seed(0)
    return description, build_network(description)


def _pnorm_network(payload: Payload, random: np.random.Generator) -> tuple[Payload, Network]:
    dims = payload["feature_dim"], payload["ivector_dim"]
    description = pnorm_weights.describe(payload["network"], *dims, payload["frames"])
    if payload["init_model"]:
        model = read_nnet2(Path(payload["init_model"]))
        description, weights = pnorm_weights.with_shape(description, model.shape), dict(model.tensors)
    else:
        dim = pnorm_weights.spliced_dim(description)
        lda, counts = np.eye(description["lda_dim"] or dim, dim + 1), np.full(payload["units"], 100)
        description, weights = pnorm_weights.first_model(description, lda, counts, 0)
    description, weights = pnorm_weights.grown(description, weights, payload["size"], 0)
    network = build_network(description)
    load(network.state_dict(), weights)
    return description, network


def _utterances(payload: Payload, network: Network, device: Device, random: np.random.Generator) -> Minibatch:
    count = payload["minibatch_size"]
    frames = max(1, round(payload["stretch"] * payload["frames"] / payload["utterances"]))
    features = random.standard_normal((count, frames, payload["feature_dim"]), np.float32)
    labels = random.integers(
        1, payload["units"] + 1, (count, frames // max(_FRAMES_PER_PHONE, 2 * network.subsampling))
    )
    return collate(list(features), list(labels), network.subsampling, device, network.margins)


def _supervised(payload: Payload, network: Network, device: Device, random: np.random.Generator) -> Minibatch:
    minibatch, maker = _utterances(payload, network, device, random), read_graph_maker(Path(payload["egs"]))
    words = np.resize(np.arange(len(maker.words)), int(payload["stretch"] * len(maker.words)))
    transcripts = [words] * payload["minibatch_size"]
    return Supervisor(maker, payload, device).supervise(minibatch, transcripts)


def _chunks(payload: Payload, network: Network, device: Device, random: np.random.Generator) -> Minibatch:
    width = chunk_width(payload["shared_labels"], payload["minibatch_size"])
    count = payload["minibatch_size"] // width
    frames = chunk_frames(width, network.label_stride, network.margins)
    features = random.standard_normal((count, frames, payload["feature_dim"]), np.float32)
    return chunk_minibatch(features, random.integers(payload["units"], size=(count, width)), device)


_NETWORKS = {"pnorm": _pnorm_network}
_MINIBATCHES = {"ctc": _utterances, "ce": _chunks, "lfmmi": _supervised}
