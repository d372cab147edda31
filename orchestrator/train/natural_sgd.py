"""nnet2's optimiser: SGD on the summed gradient, with natural gradient and a cap on each layer's change."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.train.models.affine import Affine
from orchestrator.train.preconditioner import Preconditioner


class NaturalSgd:
    """It stores nothing in a checkpoint: as in Kaldi, each job estimates its preconditioners afresh."""

    def __init__(self, network: nn.Module, settings: Mapping[str, Any], *, natural: bool) -> None:
        layers = (module for module in network.modules() if isinstance(module, Affine))
        self._layers = [layer for layer in layers if layer.weight.requires_grad]
        self._settings, self._natural = settings, natural
        self.state: dict[str, Tensor] = {}

    def start_job(self, steps: int, rate: float, _weight_decay: float, _dtype: torch.dtype, /) -> None:
        self.steps = steps
        self._learners = [_Learner(layer, rate, self._settings, self._natural) for layer in self._layers]

    def backward(self, objective: Tensor, frames: int) -> None:
        self._frames = frames
        objective.backward()

    def begin_step(self) -> None:
        pass

    def end_step(self) -> None:
        pass

    @torch.no_grad()
    def step(self) -> None:
        self.steps += 1
        for learner in self._learners:
            learner.step(self._frames)


class _Learner:
    def __init__(self, layer: Affine, rate: float, settings: Mapping[str, Any], natural: bool) -> None:
        self._layer = layer
        self._rate, self._max_change = rate, settings["max_change_per_sample"]
        shared = settings["alpha"], settings["num_samples_history"], settings["update_period"]
        # At rank 0 a preconditioner changes nothing, which leaves plain SGD with the same cap.
        self._inputs, self._derivatives = (
            Preconditioner(settings[f"precondition_rank_{side}"] if natural else 0, *shared)
            for side in ("in", "out")
        )
        self._sums: tuple[Tensor, Tensor] | None = None
        layer.observer = self._observe

    def _observe(self, inputs: Tensor, derivatives: Tensor) -> None:
        # The bias is the weight of a constant input.
        inputs, input_norms = self._inputs.apply(
            functional.pad(inputs.to(derivatives.dtype), (0, 1), value=1)
        )
        derivatives, derivative_norms = self._derivatives.apply(derivatives)
        direction, length = derivatives.T @ inputs, input_norms.dot(derivative_norms)
        if self._sums is not None:
            direction, length = direction.float() + self._sums[0], length + self._sums[1]
        self._sums = direction, length

    def step(self, frames: int) -> None:
        assert self._sums is not None
        (direction, length), self._sums = self._sums, None
        size = self._rate * self._inputs.finish_minibatch() * self._derivatives.finish_minibatch()
        if self._max_change:
            size = torch.minimum(size, self._max_change * frames * self._layer.uses_per_label / length)
        self._layer.weight.addcmul_(direction[:, :-1], size)
        self._layer.bias.addcmul_(direction[:, -1], size)
