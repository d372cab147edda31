"""For a pretrained encoder: the run's optimiser trains the new layers, and Adam the encoder, more gently."""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from orchestrator.networks.pretrained import PretrainedOptions
from orchestrator.optimizers.muon import Optimizer, adam
from orchestrator.options import Options

if TYPE_CHECKING:
    from orchestrator.networks.pretrained.network import Pretrained

# Of the training that follows the frozen start.
_WARM_UP_SHARE = 0.1


class FineTuning:
    def __init__(
        self, network: "Pretrained", options: Options, build: Callable[[nn.Module, Options], Optimizer]
    ) -> None:
        own = PretrainedOptions.of(options)
        assert own.encoder_lrate
        self._frozen_start, self._peak, self._rate = own.frozen_start, own.encoder_lrate, own.encoder_lrate
        self._encoder, self._head = network.encoder.requires_grad_(), build(network.head, options)
        self._gentle: list[Optimizer] = []
        if any(True for _ in self._encoder.parameters()):
            self._gentle.append(adam(self._encoder, options.model_copy(update={"weight_decay": 0.0})))
            self._gentle[0].loss_scale = self._head.loss_scale
        parts = zip(("head", "encoder"), [self._head, *self._gentle], strict=False)
        self.state = {f"{name}.{key}": each for name, part in parts for key, each in part.state.items()}

    def pace(self, progress: float, jobs: int) -> None:
        """Before a job. After the frozen start the encoder's rate rises, and then falls to 0, in lines.

        The schedule's rate is multiplied by the number of jobs. Pretrained weights would not survive that.
        """
        share = (progress - self._frozen_start) / (1 - self._frozen_start)
        height = max(0.0, min(share / _WARM_UP_SHARE, (1 - share) / (1 - _WARM_UP_SHARE)))
        self._rate = self._peak * height * jobs**0.5

    def start_job(self, steps: int, rate: float, dtype: torch.dtype) -> None:
        # A frozen encoder needs no backward pass.
        self._encoder.requires_grad_(self._rate > 0)
        self._active = [self._head, *(self._gentle if self._rate else [])]
        for optimizer, own_rate in zip(self._active, (rate, self._rate), strict=False):
            optimizer.start_job(steps, own_rate, dtype)
        self.steps = steps

    def begin_step(self) -> Hashable:
        self.steps += 1
        return tuple(optimizer.begin_step() for optimizer in self._active)

    def backward(self, objective: Tensor, frames: Tensor) -> None:
        self._head.backward(objective, frames)

    def step(self) -> None:
        for optimizer in self._active:
            optimizer.step()

    def end_step(self) -> None:
        for optimizer in self._active:
            optimizer.end_step()
