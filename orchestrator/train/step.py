"""A job's steps."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.slots.worker import JobContext
from orchestrator.train.augment import spec_augment
from orchestrator.train.lane import Lane
from orchestrator.train.minibatch import Minibatch
from orchestrator.train.models.network import Dropout, Network
from orchestrator.train.objectives import OBJECTIVES
from orchestrator.train.optimizers import JobOptimizer

Payload = Mapping[str, Any]


def run_steps(
    lane: Lane,
    network: Network,
    optimizer: JobOptimizer,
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
    masks = payload["frequency_mask"], payload["time_mask"]
    total, outputs = torch.zeros((), device=device.torch), 0
    for minibatch in context.awaiting(minibatches):
        if any(masks):
            minibatch = spec_augment(minibatch, *masks, random, device)
        frames = sum(minibatch.output_counts)
        optimizer.begin_step()
        # The parts' gradients add up to the whole's, so running out of memory changes only the dropout.
        for part in minibatch.split(context.splits):
            with device.autocast(payload["precision"]):
                logits = network(part.features, part.output_frames, dropout)
            value = objective(logits, part)
            optimizer.backward(value, frames)
            total += value.detach()
        optimizer.step()
        optimizer.end_step()
        network.after_step(optimizer.steps)
        outputs += frames
        context.heartbeat()
    return total, outputs
