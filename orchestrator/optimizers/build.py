"""What a job needs of an optimiser, and how one is made from a model's description."""

from collections.abc import Hashable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from orchestrator.networks.base import Network, PlainNetwork
from orchestrator.optimizers.muon import Optimizer
from orchestrator.optimizers.natural import NaturalSgd


class JobOptimizer(Protocol):
    state: dict[str, Tensor]
    """It is stored with the weights, and merged like them."""
    steps: int

    def start_job(self, steps: int, rate: float, weight_decay: float, dtype: torch.dtype, /) -> None: ...

    def backward(self, objective: Tensor, frames: Tensor) -> None:
        """Takes the summed objective of one part of a minibatch, which has `frames` outputs in all."""

    def begin_step(self) -> Hashable | None:
        """The host's part before a step: counts it, and writes what varies into tensors.

        Steps that return the same value launch the same kernels, so one CUDA graph serves them all. With
        None, this step cannot be replayed.
        """

    def step(self) -> None:
        """With `backward`, the device's part. It changes tensors only in place, and reads none back."""

    def end_step(self) -> None:
        """The host's part after a step. It may read what `step` left in tensors that keep their place."""


def build_optimizer(
    network: Network, description: Mapping[str, Any], settings: Mapping[str, Any]
) -> JobOptimizer:
    name = description["optimizer"]
    if name in ("natural", "sgd"):
        return NaturalSgd(network, settings, natural=name == "natural")
    assert isinstance(network, PlainNetwork)
    on_gpu = not network.input_scale.is_cpu
    return Optimizer(
        {key: value for key, value in network.named_parameters() if value.requires_grad},
        network.hidden_matrices() if name == "muon" else set(),
        settings["newton_schulz_steps"],
        # Autocast gives cuDNN's recurrent layers fp16, whichever type it is asked for.
        fp16_inside=on_gpu and any(isinstance(layer, nn.RNNBase) for layer in network.modules()),
    )
