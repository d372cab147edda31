"""The optimiser inside a job: Muon on the hidden matrices, and Adam on the rest.

Muon (Jordan et al., 2024) gives every direction of a matrix's update the same size. That does for plain
averaging what natural gradient does in Kaldi. torch's own Muon always works in bf16, which most CPUs and
older GPUs only emulate, and takes the matrices one at a time.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

_MOMENTUM = 0.9
_SQUARES_DECAY = 0.98
_WARM_UP_STEPS = 10
_MAX_GRADIENT_NORM = 2.0
_FIRST_FP16_LOSS_SCALE = 1024.0
# An orthogonal matrix times this and the root of its longer side has entries as large as Adam's.
_MUON_SCALE = 0.2
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5


class Optimizer:
    """Its state is a flat dict of tensors, which the merge averages like the weights."""

    def __init__(self, parameters: Mapping[str, Tensor], orthogonalised: Collection[str]) -> None:
        self._parameters = dict(parameters)
        self._adam = [name for name in parameters if name not in orthogonalised]
        self._muon_by_shape: dict[torch.Size, list[str]] = defaultdict(list)
        for name, parameter in parameters.items():
            if name in orthogonalised:
                self._muon_by_shape[parameter.shape].append(name)
        self.state = {f"momentum.{name}": torch.zeros_like(value) for name, value in parameters.items()}
        self.state |= {f"squares.{name}": torch.zeros_like(parameters[name]) for name in self._adam}

    def start_job(self, steps: int, rate: float, weight_decay: float, dtype: torch.dtype) -> None:
        self.steps, self._rate, self._weight_decay, self._dtype = steps, rate, weight_decay, dtype
        scale = _FIRST_FP16_LOSS_SCALE if dtype == torch.float16 else 1.0
        self.loss_scale = next(iter(self.state.values())).new_full((), scale)
        for parameter in self._parameters.values():
            parameter.grad = None

    def backward(self, objective: Tensor, frames: int) -> None:
        (objective * self.loss_scale / -frames).backward()

    @torch.no_grad()
    def step(self) -> None:
        self.steps += 1
        rate = self._rate * min(1.0, self.steps / _WARM_UP_STEPS)
        gradients = self._take_gradients()
        momenta = [self.state[f"momentum.{name}"] for name in gradients]
        torch._foreach_lerp_(momenta, list(gradients.values()), 1 - _MOMENTUM)
        matrices = [parameter for parameter in self._parameters.values() if parameter.ndim > 1]
        torch._foreach_mul_(matrices, max(0.0, 1 - rate * self._weight_decay))
        self._adam_step(gradients, rate)
        for names in self._muon_by_shape.values():
            self._muon_step(names, gradients, rate)

    def _take_gradients(self) -> dict[str, Tensor]:
        """Unscaled and clipped. After an overflow they are zero, which is decided on the device."""
        gradients = {}
        for name, parameter in self._parameters.items():
            gradients[name] = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = None
        tensors = list(gradients.values())
        norm = torch.stack(torch._foreach_norm(tensors)).norm() / self.loss_scale
        factor = (_MAX_GRADIENT_NORM / norm).clamp(max=1.0) / self.loss_scale
        if self._dtype == torch.float16:
            finite = norm.isfinite()
            factor = torch.where(finite, factor, 0.0)
            self.loss_scale = torch.where(finite, self.loss_scale, self.loss_scale / 4)
            for tensor in tensors:
                tensor.nan_to_num_(0.0, 0.0, 0.0)
        torch._foreach_mul_(tensors, factor)
        return gradients

    def _adam_step(self, gradients: Mapping[str, Tensor], rate: float) -> None:
        own = [gradients[name] for name in self._adam]
        squares = [self.state[f"squares.{name}"] for name in self._adam]
        torch._foreach_lerp_(squares, torch._foreach_mul(own, own), 1 - _SQUARES_DECAY)
        sizes = torch._foreach_sqrt(torch._foreach_div(squares, 1 - _SQUARES_DECAY**self.steps))
        torch._foreach_add_(sizes, 1e-8)
        torch._foreach_addcdiv_(
            [self._parameters[name] for name in self._adam],
            [self.state[f"momentum.{name}"] for name in self._adam],
            sizes,
            -rate / (1 - _MOMENTUM**self.steps),
        )

    def _muon_step(self, names: list[str], gradients: Mapping[str, Tensor], rate: float) -> None:
        ahead = [gradients[name].lerp_(self.state[f"momentum.{name}"], _MOMENTUM) for name in names]
        updates = orthogonalise(torch.stack(ahead), self._dtype).float()
        size = rate * _MUON_SCALE * max(updates.shape[1:]) ** 0.5
        torch._foreach_add_([self._parameters[name] for name in names], updates.unbind(), alpha=-size)


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Pushes the singular values of each of [matrix, row, column] towards 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, dtype).mT
    linear, cubic, quintic = _NEWTON_SCHULZ
    current: Tensor = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(dtype)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = current @ current.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        current = torch.baddbmm(current, polynomial, current, beta=linear)
    return current
