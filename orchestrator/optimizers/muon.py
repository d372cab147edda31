"""The optimiser inside a job: Muon on the hidden matrices, and Adam on the rest.

Muon (Jordan et al., 2024) gives every direction of a matrix's update the same size. That does for plain
averaging what natural gradient does in Kaldi. torch's own Muon always works in bf16, which most CPUs and
older GPUs only emulate, and takes the matrices one at a time.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from itertools import chain

import torch
from torch import Tensor, nn

from orchestrator.networks.base import PlainNetwork
from orchestrator.optimizers import MuonOptions
from orchestrator.options import Options

_MOMENTUM = 0.9
_SQUARES_DECAY = 0.98
_WARM_UP_STEPS = 10
_MAX_GRADIENT_NORM = 2.0
_FIRST_FP16_LOSS_SCALE = 1024.0
# An orthogonal matrix times this and the root of its longer side has entries as large as Adam's.
_MUON_SCALE = 0.2
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def muon(network: PlainNetwork, options: Options) -> "Optimizer":
    return adam(network, options, network.hidden_matrices())


def adam(network: nn.Module, options: Options, but_for: Collection[str] = ()) -> "Optimizer":
    own, on_gpu = MuonOptions.of(options), not next(network.parameters()).is_cpu
    return Optimizer(
        {key: value for key, value in network.named_parameters() if value.requires_grad},
        but_for,
        own.newton_schulz_steps,
        own.weight_decay,
        # Autocast gives cuDNN's recurrent layers fp16, whichever type it is asked for.
        fp16_inside=on_gpu and any(isinstance(layer, nn.RNNBase) for layer in network.modules()),
    )


class Optimizer:
    """Its state is a flat dict of tensors, which the merge averages like the weights.

    Gradients and moments each lie end to end in one tensor, so a step has as many launches for any depth.
    With `fp16_inside`, some layers work in fp16 when asked for bf16, so the loss is scaled then too.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        orthogonalised: Collection[str],
        newton_schulz_steps: int = 5,
        weight_decay: float = 0.0,
        *,
        fp16_inside: bool = False,
    ) -> None:
        self._newton_schulz_steps, self._weight_decay = newton_schulz_steps, weight_decay
        self._scaled_dtypes = {torch.float16, torch.bfloat16} if fp16_inside else {torch.float16}
        by_shape: dict[torch.Size, list[str]] = defaultdict(list)
        for name, parameter in parameters.items():
            if name in orthogonalised:
                by_shape[parameter.shape].append(name)
        adam = [name for name in parameters if name not in orthogonalised]
        self._parameters = {name: parameters[name] for name in chain(*by_shape.values(), adam)}
        # A convolution counts as a matrix with a row for each filter.
        self._stacks = [(len(names), shape[0], shape[1:].numel()) for shape, names in by_shape.items()]
        self._muon_size = sum(map(math.prod, self._stacks))

        size = sum(parameter.numel() for parameter in parameters.values())
        zeros = next(iter(parameters.values())).new_zeros
        self._update, self._momentum, self._squares = zeros(size), zeros(size), zeros(size - self._muon_size)
        self._updates = list(self._views(self._update, self._parameters).values())
        self.state = self._views(self._momentum, self._parameters, "momentum.")
        self.state |= self._views(self._squares, adam, "squares.")
        self.loss_scale, self._step_size, self._adam_step_size, self._shrinkage = zeros(4).unbind()

    def _views(self, flat: Tensor, names: Collection[str], prefix: str = "") -> dict[str, Tensor]:
        parts = flat.split([self._parameters[name].numel() for name in names])
        return {
            prefix + name: part.view(self._parameters[name].shape)
            for name, part in zip(names, parts, strict=True)
        }

    def start_job(self, steps: int, rate: float, dtype: torch.dtype) -> None:
        self.steps, self._rate, self._dtype = steps, rate, dtype
        self.loss_scale.fill_(_FIRST_FP16_LOSS_SCALE if dtype in self._scaled_dtypes else 1.0)
        for parameter in self._parameters.values():
            parameter.grad = None

    def begin_step(self) -> Hashable:
        self.steps += 1
        rate = self._rate * min(1.0, self.steps / _WARM_UP_STEPS)
        unbiasing = (1 - _SQUARES_DECAY**self.steps) ** 0.5 / (1 - _MOMENTUM**self.steps)
        self._step_size.fill_(rate)
        self._adam_step_size.fill_(rate * unbiasing)
        self._shrinkage.fill_(max(0.0, 1 - rate * self._weight_decay))
        return self._dtype

    def backward(self, objective: Tensor, frames: Tensor) -> None:
        (objective * self.loss_scale / -frames).backward()

    @torch.no_grad()
    def step(self) -> None:
        """`_update` holds the gradient, and then what is taken from the weights."""
        parameters = list(self._parameters.values())
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters]
        torch.cat([each.flatten() for each in gradients], out=self._update)
        for parameter in parameters:
            parameter.grad = None
        self._unscale_and_clip(self._update)
        self._momentum.lerp_(self._update, 1 - _MOMENTUM)
        self._muon(self._update[: self._muon_size], self._momentum[: self._muon_size])
        self._adam(self._update[self._muon_size :], self._momentum[self._muon_size :])
        if matrices := [parameter for parameter in parameters if parameter.ndim > 1]:
            torch._foreach_mul_(matrices, self._shrinkage)
        torch._foreach_sub_(parameters, self._updates)

    def end_step(self) -> None:
        pass

    def _unscale_and_clip(self, gradient: Tensor) -> None:
        """After an overflow it becomes zero, which is decided on the device."""
        norm = gradient.norm() / self.loss_scale
        factor = (_MAX_GRADIENT_NORM / norm).clamp(max=1.0) / self.loss_scale
        if self._dtype in self._scaled_dtypes:
            finite = norm.isfinite()
            factor = torch.where(finite, factor, 0.0)
            self.loss_scale.mul_(torch.where(finite, 1.0, 0.25))
            gradient.nan_to_num_(0.0, 0.0, 0.0)
        gradient.mul_(factor)

    def _adam(self, gradient: Tensor, momentum: Tensor) -> None:
        self._squares.lerp_(gradient.square_(), 1 - _SQUARES_DECAY)
        sizes = torch.sqrt(self._squares, out=gradient).add_(1e-8)
        torch.div(momentum, sizes, out=gradient).mul_(self._adam_step_size)

    def _muon(self, gradient: Tensor, momentum: Tensor) -> None:
        ahead = gradient.lerp_(momentum, _MOMENTUM)
        for part, shape in zip(ahead.split(list(map(math.prod, self._stacks))), self._stacks, strict=True):
            matrices = part.view(shape)
            matrices.copy_(orthogonalise(matrices, self._dtype, self._newton_schulz_steps))
            matrices.mul_(self._step_size * (_MUON_SCALE * max(shape[1:]) ** 0.5))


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
