"""An objective's side in the worker: its first model, its examples and its loss."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from orchestrator.base.tensors import Array
from orchestrator.experiment.model_file import read_model
from orchestrator.experiment.paths import TRAIN
from orchestrator.features.store import FeatureSet
from orchestrator.networks import build_network, network_options
from orchestrator.networks.base import Network, PlainNetwork, output_dim
from orchestrator.options import Options
from orchestrator.recipe.init_model import network_file
from orchestrator.runtime.cache import Lane, to_host
from orchestrator.runtime.device import Device
from orchestrator.runtime.minibatch import Minibatch, collate
from orchestrator.slots.worker import JobContext
from orchestrator.train.examples import Examples, Utterances
from orchestrator.train.tasks import ExamplesTask, InitTask, MeasureTask
from orchestrator.train.transfer import transfer

Loss = Callable[[Tensor, Minibatch], Tensor]
Model = tuple[dict[str, Any], dict[str, Array]]
"""Its description and its weights."""

_FRAMES_PER_PHONE = 10


class Criterion:
    """As it stands, it is for a `PlainNetwork` on whole utterances, and lacks only the loss."""

    loss: Loss
    """From the logits, a minibatch's summed log-probability, which training maximises."""
    kernel: Loss | None = None
    """The same in Triton. It reads only a minibatch's tensors, which may be padded with zeros."""
    examples: Callable[[Lane, ExamplesTask, Network, str], Examples] = Utterances

    def configured(self, options: Options) -> Self:
        """For a loss that has options: a copy that knows them."""
        return self

    def dev_size(self, task: ExamplesTask) -> int:
        """In the utterances that `Examples.whole` counts."""
        return len(FeatureSet(task.features, "none"))

    def scores(self, logits: Tensor, description: Mapping[str, Any]) -> Tensor:
        """What the decoder reads."""
        return logits.log_softmax(2)

    def describe(self, egs: Path) -> dict[str, Any]:
        """What a model's description takes from the egs, besides their units."""
        return {}

    def first_model(self, lane: Lane, task: InitTask, context: JobContext) -> Model:
        """It is made on the CPU, so that it is the same for every device."""
        description = network_options(task.options)
        features, units = lane.features(task.features, description), lane.egs(task.egs, TRAIN).units
        description |= {"feature_dim": features.dim, "units": units, **self.describe(task.egs)}
        network = build_network(description)
        assert isinstance(network, PlainNetwork)
        description |= network.provenance()
        network.initialise(torch.Generator().manual_seed(task.options.seed))
        network.input_scale.copy_(torch.from_numpy(features.scale()))
        weights = to_host(network.state_dict())
        if place := task.options.init_model:
            weights, kept = transfer(read_model(network_file(place)), description, weights, place)
            context.log(f"{kept} of {output_dim(description)} outputs keep their weights from {place}")
        return description, weights

    def made_up_network(self, task: MeasureTask) -> Network:
        shape = {"feature_dim": task.feature_dim, "units": [""] * task.units, **self.describe(task.egs)}
        torch.manual_seed(0)
        return build_network(network_options(task.options) | shape)

    def made_up_minibatch(
        self, task: MeasureTask, network: Network, device: Device, stretch: float
    ) -> Minibatch:
        """`stretch` times as long as the usual one."""
        random, count = np.random.default_rng(0), task.options.minibatch_size
        frames = max(1, round(stretch * task.frames / task.utterances))
        features = random.standard_normal((count, frames, task.feature_dim), np.float32)
        labels = random.integers(
            1, task.units + 1, (count, frames // max(_FRAMES_PER_PHONE, 2 * network.subsampling))
        )
        return collate(list(features), list(labels), network.subsampling, device, network.margins)
