"""The worker's side of nnet2's final combination: L-BFGS on a weight for each layer of each late model."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.base.tensors import Array
from orchestrator.experiment.model_file import read_model, weights_of, write_model
from orchestrator.experiment.paths import DEV, TRAIN
from orchestrator.networks.base import Network
from orchestrator.objectives.nnet2 import Nnet2Options
from orchestrator.objectives.nnet2.loss import Chunks, ce
from orchestrator.objectives.nnet2.training import FitTask
from orchestrator.runtime.minibatch import Minibatch
from orchestrator.runtime.worker_state import WorkerState, to_host
from orchestrator.slots.worker import JobContext
from orchestrator.train.merge import Mean

# As get_egs2.sh and the script's call of nnet-combine-fast have them.
_LABELS = 10_000
_MINIBATCH_SIZE = 512
# Kaldi takes 40. The subset has been trained on, so a closer fit does not carry over to held-out data.
_EVALUATIONS = 10
# Late models differ little, so a layer's scale would otherwise move far faster than the mix.
_SCALE_STEP = 0.1


def fit_combination(worker: WorkerState, task: FitTask, context: JobContext) -> dict[str, Any]:
    last = read_model(task.models[-1])
    network, description = worker.trained_network(task.models[-1])
    means, count = _means_of_runs(task.models, description, task.options.max_models_combine, context)
    mix = _Mix(network, means)
    examples = Chunks(worker, task, network, TRAIN)
    parts = list(_subset(examples, _LABELS, context))
    frames = sum(sum(part.output_counts) for part in parts)
    # Without a loss scale, fp16 would lose these gradients.
    precision = "bf16" if last.fields["precision"] == worker.device.fastest_precision() == "bf16" else "fp32"
    tried: list[tuple[float, Tensor]] = []

    def evaluate() -> float:
        mix.apply()
        total = torch.zeros((), device=worker.device.torch)
        for part in parts:
            with worker.device.autocast(precision):
                logits = network(part.features, part.output_frames)
            value = ce(logits, part)
            (value / -frames).backward()
            total -= value.detach() / frames
            context.heartbeat()
        mix.take_gradient()
        tried.append((total.item(), mix.weights.detach().clone()))
        return tried[-1][0]

    search = torch.optim.LBFGS([mix.weights], max_eval=_EVALUATIONS, line_search_fn="strong_wolfe")
    search.step(evaluate)
    loss, fitted = min(tried, key=lambda each: each[0])
    context.log(f"The objective on {frames} training labels went from {-tried[0][0]:.6g} to {-loss:.6g}")

    dev = Chunks(worker, task.model_copy(update={"features": task.dev_features}), network, DEV)

    @torch.no_grad()
    def on_dev(weights: Tensor) -> float:
        mix.weights = weights
        mix.apply()
        own = _subset(dev, _LABELS, context)
        return float(sum(ce(network(part.features, part.output_frames), part) for part in own))

    # On a small corpus the fit only makes the network sure of what it has seen. Its start is the plain mean.
    mix.weights = max((tried[0][1], fitted), key=on_dev)
    mix.apply()
    context.log(f"The {'fit' if mix.weights is not tried[0][1] else 'plain mean'} does better on the dev set")

    subset = _subset(examples, Nnet2Options.of(task.options).prior_subset_size, context)
    network.finish(_posteriors(network, subset))
    write_model(task.output, to_host(network.state_dict()), {**last.fields, "combined": count}, durable=True)
    return {"models": count}


def _means_of_runs(
    paths: Sequence[Path], description: Mapping[str, Any], most: int, context: JobContext
) -> tuple[list[dict[str, Array]], int]:
    """At most `most` means of successive models, and how many models went into them."""
    means, count = [], 0
    for run in np.array_split(np.array(paths), min(most, len(paths))):
        mean = Mean()
        for model in map(read_model, run):
            # After `stage=N` with another schedule, a late model can be from before the last growth.
            if model.fields["network"] == description:
                mean.add(weights_of(model))
            context.heartbeat()
        means += [mean.value()] if mean.count else []
        count += mean.count
    return means, count


def _subset(examples: Chunks, labels: int, context: JobContext) -> Iterator[Minibatch]:
    pieces = max(1, len(examples.egs.labels) // max(labels, _MINIBATCH_SIZE))
    for minibatch in examples.piece(0, pieces, _MINIBATCH_SIZE)[0]:
        yield from minibatch.split(context.splits)
        context.heartbeat()


def _posteriors(network: Network, minibatches: Iterator[Minibatch]) -> Iterator[Tensor]:
    for each in minibatches:
        posteriors = network(each.features, each.output_frames).softmax(2)
        times = torch.arange(posteriors.shape[1], device=posteriors.device)
        yield (posteriors * (times < each.output_frames[:, None])[..., None]).flatten(0, 1)


class _Mix:
    """Each layer is the models' mean, plus multiples of that mean and of each model's difference from it."""

    def __init__(self, network: Network, models: Sequence[Mapping[str, Array]]) -> None:
        self._layers: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for name, parameter in network.named_parameters():
            if parameter.requires_grad:
                stack = torch.from_numpy(np.stack([model[name].ravel() for model in models]))
                mean = stack.mean(0, keepdim=True)
                directions = torch.cat([mean * _SCALE_STEP, stack - mean]).to(parameter.device)
                self._layers[name.rpartition(".")[0]].append((parameter, directions))
        self.weights = directions.new_zeros(len(self._layers), len(models) + 1)
        self.weights[:, 0] = 1 / _SCALE_STEP

    @torch.no_grad()
    def apply(self) -> None:
        for weights, layer in zip(self.weights, self._layers.values(), strict=True):
            for parameter, directions in layer:
                parameter.copy_((weights @ directions).view_as(parameter))
                parameter.grad = torch.zeros_like(parameter)

    def take_gradient(self) -> None:
        self.weights.grad = torch.zeros_like(self.weights)
        for gradient, layer in zip(self.weights.grad, self._layers.values(), strict=True):
            for parameter, directions in layer:
                assert parameter.grad is not None
                gradient += directions @ parameter.grad.flatten()
