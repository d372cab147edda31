"""The worker's side of training. A job is a pure function of its payload and the files that it names."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.egs.pieces import Pieces, in_length_order
from orchestrator.experiment import DEV, TRAIN
from orchestrator.slots.worker import JobContext
from orchestrator.tensors import Array
from orchestrator.train.augment import spec_augment
from orchestrator.train.checkpoint import OPTIMIZER_PREFIX, read_model, write_model
from orchestrator.train.device import DTYPES
from orchestrator.train.lane import Lane, load
from orchestrator.train.minibatch import Minibatch, read_ahead, read_examples
from orchestrator.train.models import build_network
from orchestrator.train.models.network import Dropout, Network
from orchestrator.train.objectives import OBJECTIVES
from orchestrator.train.optimizer import Optimizer

Payload = Mapping[str, Any]


def initialise(lane: Lane, payload: Payload, context: JobContext) -> dict[str, Any]:
    features = lane.features(payload["features"], payload["network"]["cmvn"])
    description = {
        **payload["network"],
        "feature_dim": features.dim,
        "units": lane.egs(payload["egs"], TRAIN).units,
    }
    # On the CPU, so that the first weights are the same for every device.
    network = build_network(description)
    network.initialise(torch.Generator().manual_seed(payload["seed"]))
    network.input_scale.copy_(torch.from_numpy(features.scale()))
    precision = lane.device.fastest_precision() if payload["precision"] == "auto" else payload["precision"]
    state = _to_host(_state(network, _optimizer(network, description)))
    fields = {"network": description, "precision": precision, "steps": 0}
    write_model(Path(payload["output"]), state, fields, durable=True)
    parameters = sum(parameter.numel() for parameter in network.parameters())
    context.log(f"{parameters} parameters\n{network}")
    return {"parameters": parameters, "precision": precision}


def train(lane: Lane, payload: Payload, context: JobContext) -> dict[str, Any]:
    start = lane.keep("start", payload["parent"], lambda: read_model(Path(payload["model"])))
    description = start.fields["network"]
    network = lane.network(description).train()
    optimizer = lane.keep("optimizer", network, lambda: _optimizer(network, description))
    load(_state(network, optimizer), start.tensors)
    dtype = DTYPES[payload["precision"]]
    optimizer.start_job(start.fields["steps"], payload["learning_rate"], payload["weight_decay"], dtype)

    egs = lane.egs(payload["egs"], TRAIN)
    cut = payload["pieces_per_epoch"], payload["minibatch_size"], payload["seed"]
    pieces = lane.keep("pieces", (payload["egs"], cut), lambda: Pieces(egs.frames, *cut))
    requests = pieces.minibatches(payload["piece"], payload["minibatch"])
    minibatches = _read(lane, payload, TRAIN, description, requests)
    total, outputs = run_steps(lane, network, optimizer, minibatches, description, payload, context)

    state = _to_host(_state(network, optimizer))
    fields = {"network": description, "precision": payload["precision"], "steps": optimizer.steps}
    checksum = write_model(Path(payload["output"]), state, fields, durable=False)
    objective = total.item() / outputs
    frames = sum(int(egs.frames[examples].sum()) for examples in requests)
    context.log(
        f"piece {payload['piece']}: {len(requests)} minibatches at learning rate "
        f"{payload['learning_rate']:.4g} in {payload['precision']}\n"
        f"Overall average objective function is {objective:.6g} over {outputs} output frames"
    )
    finite = np.isfinite(objective) and all(np.isfinite(tensor).all() for tensor in state.values())
    return {
        "objective": objective if finite else None,
        "work": frames,
        "checksum": checksum,
        "splits": context.splits,
        "threads": torch.get_num_threads(),
        "peak_memory": lane.device.peak_memory(),
    }


def run_steps(
    lane: Lane,
    network: Network,
    optimizer: Optimizer,
    minibatches: Iterable[Minibatch],
    description: Payload,
    payload: Payload,
    context: JobContext,
) -> tuple[Tensor, int]:
    """The summed objective and its output frames. Nothing here reads a value back from the device."""
    device = lane.device
    objective = OBJECTIVES[description["objective"]]
    # The 1 keeps this stream apart from the shuffle's, which is seeded by [seed, epoch].
    random = np.random.default_rng([payload["seed"], payload["piece"], 1])
    dropout = Dropout(payload["dropout"], device.generator(int(random.integers(2**62))))
    total, outputs = torch.zeros((), device=device.torch), 0
    for minibatch in minibatches:
        minibatch = spec_augment(minibatch, payload["frequency_mask"], payload["time_mask"], random, device)
        frames = sum(minibatch.output_counts)
        # The parts' gradients add up to the whole's, so running out of memory changes no step.
        for part in minibatch.split(context.splits):
            with device.autocast(payload["precision"]):
                logits = network(part.features, part.output_frames, dropout)
            value = objective(logits, part)
            (value * optimizer.loss_scale / -frames).backward()
            total += value.detach()
        optimizer.step()
        outputs += frames
        context.heartbeat()
    return total, outputs


@torch.no_grad()
def validate(lane: Lane, payload: Payload, context: JobContext) -> dict[str, Any]:
    network, description = lane.trained_network(payload["model"])
    objective = OBJECTIVES[description["objective"]]
    requests = in_length_order(lane.egs(payload["egs"], DEV).frames, payload["minibatch"])
    total, outputs = torch.zeros((), device=lane.device.torch), 0
    for minibatch in _read(lane, payload, DEV, description, requests):
        for part in minibatch.split(context.splits):
            total += objective(network(part.features, part.output_frames), part)
        outputs += sum(minibatch.output_counts)
        context.heartbeat()
    context.log(f"The dev objective is {total.item() / outputs:.6g} over {outputs} output frames")
    return {"objective": total.item() / outputs}


def _read(
    lane: Lane, payload: Payload, name: str, description: Payload, requests: list[Array]
) -> Iterable[Minibatch]:
    egs = lane.egs(payload["egs"], name)
    features = lane.features(payload["features"], description["cmvn"])

    def read(examples: Array) -> Minibatch:
        return read_examples(examples, egs, features, description["frame_subsampling_factor"], lane.device)

    return (minibatch.to(lane.device) for minibatch in read_ahead(lane.reader, read, requests))


def _optimizer(network: Network, description: Payload) -> Optimizer:
    orthogonalised = network.hidden_matrices() if description["optimizer"] == "muon" else set()
    return Optimizer(dict(network.named_parameters()), orthogonalised)


def _state(network: Network, optimizer: Optimizer) -> dict[str, Tensor]:
    moments = {OPTIMIZER_PREFIX + name: tensor for name, tensor in optimizer.state.items()}
    return {**network.state_dict(), **moments}


def _to_host(state: Mapping[str, Tensor]) -> dict[str, Array]:
    return {name: tensor.cpu().numpy() for name, tensor in state.items()}
