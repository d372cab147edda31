"""The optimiser inside a job: Muon on the hidden matrices, and Adam on the rest.

Muon (Jordan et al., 2024) gives every direction of a matrix's update the same size. That does for plain
averaging what natural gradient does in Kaldi. torch's own Muon always works in bf16, which most CPUs and
older GPUs only emulate, and takes the matrices one at a time.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from orchestrator.train.compiling import Replay, compilers_turn

_MOMENTUM = 0.9
_SQUARES_DECAY = 0.98
_WARM_UP_STEPS = 10
_MAX_GRADIENT_NORM = 2.0
_FIRST_FP16_LOSS_SCALE = 1024.0
# An orthogonal matrix times this and the root of its longer side has entries as large as Adam's.
_MUON_SCALE = 0.2
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


class Optimizer:
    """Its state is a flat dict of tensors, which the merge averages like the weights.

    All that varies between steps is in tensors that keep their place, so that a step can be `replayed`.
    With `fp16_inside`, some layers work in fp16 when asked for bf16, so the loss is scaled then too.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        orthogonalised: Collection[str],
        newton_schulz_steps: int = 5,
        *,
        replayed: bool = False,
        fp16_inside: bool = False,
    ) -> None:
        self._parameters = dict(parameters)
        self._newton_schulz_steps, self._replayed = newton_schulz_steps, replayed
        self._scaled_dtypes = {torch.float16, torch.bfloat16} if fp16_inside else {torch.float16}
        self._adam = [name for name in parameters if name not in orthogonalised]
        self._muon_by_shape: dict[torch.Size, list[str]] = defaultdict(list)
        for name, parameter in parameters.items():
            if name in orthogonalised:
                self._muon_by_shape[parameter.shape].append(name)
        self.state = {f"momentum.{name}": torch.zeros_like(value) for name, value in parameters.items()}
        self.state |= {f"squares.{name}": torch.zeros_like(parameters[name]) for name in self._adam}
        scalars = next(iter(self.state.values())).new_zeros(4)
        self.loss_scale, self._step_size, self._adam_step_size, self._shrinkage = scalars.unbind()
        self._dtype: torch.dtype | None = None

    def start_job(self, steps: int, rate: float, weight_decay: float, dtype: torch.dtype) -> None:
        if dtype != self._dtype:
            self._apply = Replay(self._update) if self._replayed else self._update
        self.steps, self._rate, self._weight_decay, self._dtype = steps, rate, weight_decay, dtype
        self.loss_scale.fill_(_FIRST_FP16_LOSS_SCALE if dtype in self._scaled_dtypes else 1.0)
        for parameter in self._parameters.values():
            parameter.grad = None

    def backward(self, objective: Tensor, frames: int) -> None:
        # Compiled layers compile their backward pass when it first runs.
        with compilers_turn() if self._replayed else nullcontext():
            (objective * self.loss_scale / -frames).backward()

    def begin_step(self) -> None:
        pass

    def end_step(self) -> None:
        pass

    @torch.no_grad()
    def step(self) -> None:
        self.steps += 1
        rate = self._rate * min(1.0, self.steps / _WARM_UP_STEPS)
        unbiasing = (1 - _SQUARES_DECAY**self.steps) ** 0.5 / (1 - _MOMENTUM**self.steps)
        self._step_size.fill_(rate)
        self._adam_step_size.fill_(rate * unbiasing)
        self._shrinkage.fill_(max(0.0, 1 - rate * self._weight_decay))
        gradients = []
        for parameter in self._parameters.values():
            gradients.append(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
            parameter.grad = None
        self._apply(gradients)

    def _update(self, tensors: Sequence[Tensor]) -> None:
        self._unscale_and_clip(list(tensors))
        gradients = dict(zip(self._parameters, tensors, strict=True))
        momenta = [self.state[f"momentum.{name}"] for name in gradients]
        torch._foreach_lerp_(momenta, list(tensors), 1 - _MOMENTUM)
        if matrices := [parameter for parameter in self._parameters.values() if parameter.ndim > 1]:
            torch._foreach_mul_(matrices, self._shrinkage)
        if self._adam:
            self._adam_step(gradients)
        for names in self._muon_by_shape.values():
            self._muon_step(names, gradients)

    def _unscale_and_clip(self, gradients: list[Tensor]) -> None:
        """After an overflow they become zero, which is decided on the device."""
        norm = torch.stack(torch._foreach_norm(gradients)).norm() / self.loss_scale
        factor = (_MAX_GRADIENT_NORM / norm).clamp(max=1.0) / self.loss_scale
        if self._dtype in self._scaled_dtypes:
            finite = norm.isfinite()
            factor = torch.where(finite, factor, 0.0)
            self.loss_scale.mul_(torch.where(finite, 1.0, 0.25))
            for gradient in gradients:
                gradient.nan_to_num_(0.0, 0.0, 0.0)
        torch._foreach_mul_(gradients, factor)

    def _adam_step(self, gradients: Mapping[str, Tensor]) -> None:
        own = [gradients[name] for name in self._adam]
        squares = [self.state[f"squares.{name}"] for name in self._adam]
        torch._foreach_lerp_(squares, torch._foreach_mul(own, own), 1 - _SQUARES_DECAY)
        sizes = torch._foreach_sqrt(squares)
        torch._foreach_add_(sizes, 1e-8)
        steps = torch._foreach_mul([self.state[f"momentum.{n}"] for n in self._adam], self._adam_step_size)
        torch._foreach_addcdiv_([self._parameters[name] for name in self._adam], steps, sizes, -1)

    def _muon_step(self, names: list[str], gradients: Mapping[str, Tensor]) -> None:
        assert self._dtype
        ahead = [gradients[name].lerp_(self.state[f"momentum.{name}"], _MOMENTUM) for name in names]
        # A convolution counts as a matrix with a row for each filter.
        updates = orthogonalise(torch.stack(ahead).flatten(2), self._dtype, self._newton_schulz_steps).float()
        size = _MUON_SCALE * max(updates.shape[1:]) ** 0.5
        updates = updates.unflatten(2, ahead[0].shape[1:])
        parameters = [self._parameters[name] for name in names]
        torch._foreach_add_(parameters, updates.mul_(self._step_size).unbind(), alpha=-size)


def orthogonalise(matrices: Tensor, dtype: torch.dtype, steps: int = 5) -> Tensor:
    """Pushes the singular values of each of [matrix, row, column] towards 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, dtype, steps).mT
    linear, cubic, quintic = _NEWTON_SCHULZ
    current: Tensor = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(dtype)
    for _ in range(steps):
        gram = current @ current.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        current = torch.baddbmm(current, polynomial, current, beta=linear)
    return current
