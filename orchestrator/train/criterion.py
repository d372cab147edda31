"""An objective's side in the worker: its first model, its examples and its loss."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from orchestrator.base.tensors import Array, TensorFile
from orchestrator.errors import KorchError
from orchestrator.experiment.model_file import read_model, weights_of
from orchestrator.experiment.paths import TRAIN
from orchestrator.features.store import FeatureSet
from orchestrator.networks import build_network, network_options
from orchestrator.networks.base import Network, PlainNetwork, output_dim
from orchestrator.optimizers.base import JobOptimizer
from orchestrator.options import Options
from orchestrator.recipe.init_model import InitModel, network_file
from orchestrator.registry import OBJECTIVES
from orchestrator.runtime.device import Device
from orchestrator.runtime.minibatch import Minibatch, collate
from orchestrator.runtime.worker_state import WorkerState, to_host
from orchestrator.slots.worker import JobContext
from orchestrator.train.examples import Examples, Utterances
from orchestrator.train.tasks import ExamplesTask, InitTask, MeasureTask, TrainTask, ValidateTask
from orchestrator.units import WORD_END

Loss = Callable[[Tensor, Minibatch], Tensor]
Model = tuple[dict[str, Any], dict[str, Array]]
"""Its description and its weights."""

_FRAMES_PER_PHONE = 10


def transfer(
    source: TensorFile, description: Mapping[str, Any], fresh: Mapping[str, Array], place: Path
) -> tuple[dict[str, Array], int]:
    """The weights, and how many outputs have kept theirs."""
    theirs = InitModel(place, source.fields["network"], None, source.checksum).with_outputs()
    trained = weights_of(source)
    if theirs["feature_dim"] != description["feature_dim"]:
        raise KorchError(
            f"init_model={place} takes features of {theirs['feature_dim']} dimensions, and the data has "
            f"{description['feature_dim']}. Give the features that it was trained on."
        )
    new, old = (OBJECTIVES[each["objective"]].output_names(each) for each in (description, theirs))
    row_of = {name: row for row, name in enumerate(old)}
    if WORD_END in theirs["units"]:
        row_of = {
            WORD_END.join(map(str.swapcase, name.split(WORD_END))): row for name, row in row_of.items()
        } | row_of
    # A unit in a new context starts as that unit alone.
    origins = [row_of.get(name, row_of.get(name.rpartition(" ")[2])) for name in new]
    new_rows = [row for row, origin in enumerate(origins) if origin is not None]
    old_rows = [origin for origin in origins if origin is not None]
    # A tensor belongs to the outputs if its shape follows their number.
    others = build_network({**description, "spare_outputs": 2}).state_dict()
    weights = {}
    for name, tensor in fresh.items():
        axes = [axis for axis, size in enumerate(others[name].shape) if size != tensor.shape[axis]]
        if name not in trained or _without(axes, trained[name]) != _without(axes, tensor):
            raise KorchError(
                f"init_model={place} has no {name} of shape {list(tensor.shape)}. "
                f"Go back to the source of {description['model']} that it was trained with."
            )
        if not axes:
            weights[name] = trained[name]
            continue
        weights[name] = tensor.copy()
        if all(tensor.shape[axis] == output_dim(description) for axis in axes):
            target, origin = (
                np.ix_(*(rows if axis in axes else range(size) for axis, size in enumerate(tensor.shape)))
                for rows in (new_rows, old_rows)
            )
            weights[name][target] = trained[name][origin]
    return weights, len(new_rows)


def _without(axes: list[int], tensor: Array) -> list[int]:
    return [size for axis, size in enumerate(tensor.shape) if axis not in axes]


def _from_options(options: Options) -> dict[str, Any]:
    inherited = InitModel.read(options.init_model).inherited() if options.init_model else {}
    return network_options(options) | inherited


class Criterion:
    """As it stands, it is for a `PlainNetwork` on whole utterances, and lacks only the loss."""

    loss: Loss
    """From the logits, a minibatch's summed log-probability, which training maximises."""
    kernel: Loss | None = None
    """The same in Triton. It reads only a minibatch's tensors, which may be padded with zeros."""
    examples: Callable[[WorkerState, ExamplesTask, Network, str], Examples] = Utterances

    def configured(self, options: Options) -> Self:
        """For a loss that has options: a copy that knows them."""
        return self

    def prepare_job(self, network: Network, optimizer: JobOptimizer, task: TrainTask) -> None:
        """Before a job's first step, with its start model loaded."""

    def evaluate(self, worker: WorkerState, task: ValidateTask, context: JobContext) -> float | None:
        """The dev objective, if it has its own way to measure that, which takes no sample."""
        return None

    def dev_size(self, task: ExamplesTask) -> int:
        """In the utterances that `Examples.whole` counts."""
        return len(FeatureSet(task.features, "none"))

    def scores(self, logits: Tensor, description: Mapping[str, Any]) -> Tensor:
        """What the decoder reads."""
        return logits.log_softmax(2)

    def describe(self, egs: Path) -> dict[str, Any]:
        """What a model's description takes from the egs, besides their units."""
        return {}

    def first_model(self, worker: WorkerState, task: InitTask, context: JobContext) -> Model:
        """It is made on the CPU, so that it is the same for every device."""
        description = _from_options(task.options)
        features, units = worker.features(task.features, description), worker.egs(task.egs, TRAIN).units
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
        return build_network(_from_options(task.options) | shape)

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
