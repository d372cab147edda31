"""The worker's side of training. A job is a pure function of its payload and the files that it names."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from orchestrator.experiment.model_file import OPTIMIZER_PREFIX, write_model
from orchestrator.experiment.paths import DEV
from orchestrator.networks.base import Network
from orchestrator.networks.build import build_network, network_class
from orchestrator.objectives.losses import OBJECTIVES
from orchestrator.optimizers.build import JobOptimizer, build_optimizer
from orchestrator.runtime.cache import Lane, load, to_host
from orchestrator.runtime.compiling import compile_layers
from orchestrator.runtime.device import DTYPES
from orchestrator.slots.stopwatch import COMPUTE, INPUT, LOAD, SAVE
from orchestrator.slots.worker import JobContext
from orchestrator.train.examples import open_examples
from orchestrator.train.handover import Handover, copy_state
from orchestrator.train.start import first_model
from orchestrator.train.step import run_steps

Payload = Mapping[str, Any]


def initialise(lane: Lane, payload: Payload, context: JobContext) -> dict[str, Any]:
    description, weights = first_model(lane, payload, context)
    network = build_network(description)
    load(network.state_dict(), weights)
    state = to_host(model_state(network, build_optimizer(network, description, payload["settings"])))
    precision = lane.device.choose_precision(payload["precision"])
    fields = {"network": description, "precision": precision, "steps": 0}
    write_model(Path(payload["output"]), state, fields, durable=True)
    parameters = sum(parameter.numel() for parameter in network.parameters())
    context.log(f"{parameters} parameters\n{network}")
    return {"parameters": parameters, "precision": precision}


def train(lane: Lane, payload: Payload, context: JobContext) -> dict[str, Any]:
    context.begin(LOAD)
    began, handover = time.monotonic(), lane.keep("handover", None, Handover)
    description, start, steps = lane.keep(
        "start", (payload["parent"], payload["size"]), lambda: _start(lane, handover, payload)
    )
    network = lane.network(description).train()
    if payload["compile"]:
        lane.keep("compiled", network, lambda: compile_layers(network))
    optimizer = lane.keep("optimizer", network, lambda: build_optimizer(network, description, payload))
    copy_state(model_state(network, optimizer), start)
    optimizer.start_job(
        steps, payload["learning_rate"], payload["weight_decay"], DTYPES[payload["precision"]]
    )

    context.begin(INPUT)
    lane.use_readers(payload.get("num_readers", 1))
    examples = open_examples(lane, payload, description, network)
    minibatches, frames = examples.piece(payload["piece"], payload["pieces_per_epoch"], payload["minibatch"])
    context.begin(COMPUTE)
    total, outputs = run_steps(lane, network, optimizer, minibatches, description, payload, context)

    objective = total.item() / outputs
    context.begin(SAVE)  # not sooner: reading the objective waits for the steps that a GPU has yet to compute
    fields = {"network": description, "precision": payload["precision"], "steps": optimizer.steps}
    model, finite = handover.give(model_state(network, optimizer), fields, payload, time.monotonic() - began)
    context.log(
        f"piece {payload['piece']}: {optimizer.steps - steps} minibatches at learning rate "
        f"{payload['learning_rate']:.4g} in {payload['precision']}\n"
        f"Overall average objective function is {objective:.6g} over {outputs} output frames"
    )
    return {
        "objective": objective if finite and math.isfinite(objective) else None,
        "work": frames,
        **model,
        "splits": context.splits,
        "threads": torch.get_num_threads(),
        "peak_memory": lane.device.peak_memory(),
        **lane.report(),
    }


@torch.no_grad()
def validate(lane: Lane, payload: Payload, context: JobContext) -> dict[str, Any]:
    network, description = lane.trained_network(payload["model"])
    objective = OBJECTIVES[description["objective"]]
    total, outputs = torch.zeros((), device=lane.device.torch), 0
    for minibatch in open_examples(lane, payload, description, network, DEV).whole():
        for part in minibatch.split(context.splits):
            total += objective(network(part.features, part.output_frames), part)
        outputs += sum(minibatch.output_counts)
        context.heartbeat()
    context.log(f"The dev objective is {total.item() / outputs:.6g} over {outputs} output frames")
    return {"objective": total.item() / outputs}


def _start(lane: Lane, handover: Handover, payload: Payload) -> tuple[dict[str, Any], dict[str, Tensor], int]:
    """It stays on the device for all the jobs of an iteration.

    Each of them grows the model alike, so a checkpoint never holds an untrained layer.
    """
    tensors, fields = handover.start_model(payload)
    network = network_class(fields["network"])
    description, tensors = network.grown(fields["network"], tensors, payload["size"], payload["seed"])
    start = {name: torch.from_numpy(tensor).to(lane.device.torch) for name, tensor in tensors.items()}
    return description, start, fields["steps"]


def model_state(network: Network, optimizer: JobOptimizer) -> dict[str, Tensor]:
    moments = {OPTIMIZER_PREFIX + name: tensor for name, tensor in optimizer.state.items()}
    return {**network.state_dict(), **moments}
