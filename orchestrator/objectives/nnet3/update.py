"""nnet3's optimiser: SGD on the summed gradient, with natural gradient, l2, momentum and max-change.

Kaldi preconditions the rows of a layer's input and of its output's derivative, and then multiplies them.
Here the product is preconditioned, which gives the same. So the rows are read only in the steps that renew
the estimates. The factor that restores their norm is measured then too, where Kaldi measures it in each step.
"""

import math
from collections.abc import Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from orchestrator.objectives.nnet3 import Nnet3SgdOptions
from orchestrator.objectives.nnet3.layers import Affine, Convolution, Weighted
from orchestrator.objectives.nnet3.network import Nnet3Network
from orchestrator.optimizers.preconditioner import Preconditioner, Rows, reestimate
from orchestrator.options import Options

_ALWAYS_UPDATED_STEPS = 11
_UPDATE_PERIOD = 4


class Nnet3Sgd:
    """It stores nothing in a checkpoint: as in Kaldi, each job starts its momentum and estimates afresh."""

    def __init__(self, network: Nnet3Network, options: Options) -> None:
        self._own = Nnet3SgdOptions.of(options)
        self._layers = [
            each for each in network.layers.values() if isinstance(each, Weighted) and each.learns
        ]
        fields, new = [layer.fields for layer in self._layers], self._layers[0].weight.new_tensor
        self._rate_factors = new([each.get("LearningRateFactor", 1.0) for each in fields])
        self._l2 = new([each.get("L2Regularize", 0.0) for each in fields])
        self._max_changes = new([each.get("MaxChange") or math.inf for each in fields])
        self._period = min(each.get("UpdatePeriod", _UPDATE_PERIOD) for each in fields)
        self._rate, self._l2_factor, self._max_change = new([0.0, 1.0, math.inf]).unbind()
        self._changes = [torch.zeros_like(_joined(layer.weight, layer.bias)) for layer in self._layers]
        self._sides = [_preconditioners(layer) for layer in self._layers]
        self._network, self._chunks = network, 0
        self._seen: list[list[tuple[Rows, Rows]]] = []
        self.state: dict[str, Tensor] = {}

    def configure(self, jobs: int, *, first_iteration: bool) -> None:
        """The rate grows with the jobs of an iteration, and l2 must not. The first takes smaller steps."""
        self._l2_factor.fill_(1 / jobs)
        self._max_change.fill_((self._own.max_param_change or math.inf) / math.sqrt(1 + first_iteration))

    def start_job(self, steps: int, rate: float, _dtype: torch.dtype, /) -> None:
        self.steps = self._steps_before = steps
        self._rate.fill_(rate)
        torch._foreach_zero_(self._changes)
        for number, (layer, sides) in enumerate(zip(self._layers, self._sides, strict=True)):
            layer.zero_grad()
            for side in sides:
                side.reset()
            if sides and isinstance(layer, Affine):
                layer.observer = partial(self._observe, number)

    def begin_step(self) -> Hashable | None:
        """Whether the step renews the estimates. A job's first step makes them, which no graph can."""
        self.steps += 1
        number = self.steps - self._steps_before
        later = number - _ALWAYS_UPDATED_STEPS
        self._learns = later <= 0 or later % self._period == 0
        return self._learns if number > 1 else None

    def backward(self, objective: Tensor, frames: Tensor) -> None:
        # Without a gradient this is a minibatch's first part, also after a capture that failed half-way.
        if all(layer.weight.grad is None for layer in self._layers):
            self._chunks, self._seen = 0, [[] for _ in self._layers]
        self._chunks += self._network.last_chunks
        objective.backward()

    def _observe(self, number: int, inputs: Tensor, taps: Sequence[slice], derivative: Tensor) -> None:
        if self._learns:
            (inward, outward), has_bias = self._sides[number], self._layers[number].bias is not None
            pieces = [inputs[tap].flatten(0, 1).to(derivative.dtype) for tap in taps]
            seen = inward.observe(pieces, has_bias), outward.observe([derivative.flatten(0, 1)])
            self._seen[number].append(seen)

    @torch.no_grad()
    def step(self) -> None:
        rates = self._rate * self._rate_factors
        decays = -2 * self._chunks * self._l2_factor * rates * self._l2
        for number, (layer, change) in enumerate(zip(self._layers, self._changes, strict=True)):
            change.addcmul_(self._direction(number), rates[number])
            for part, tensor in _parts(change, layer):
                part.addcmul_(tensor, decays[number])
        lengths = torch.stack(torch._foreach_norm(self._changes)) * (1 - self._own.momentum)
        sizes = (self._max_changes / lengths).clamp(max=1)
        length = (sizes * lengths).norm()
        # As in Kaldi, a change that is not finite is dropped, and the momentum with it.
        finite = length.isfinite()
        sizes = torch.where(
            finite, sizes * (self._max_change / length).clamp(max=1) * (1 - self._own.momentum), 0.0
        )
        for layer, change, size in zip(self._layers, self._changes, sizes, strict=True):
            for part, tensor in _parts(change.nan_to_num_(0, 0, 0), layer):
                tensor.addcmul_(part, size)
        torch._foreach_mul_(self._changes, self._own.momentum * finite)

    def _direction(self, number: int) -> Tensor:
        layer, seen = self._layers[number], self._seen[number]
        if layer.weight.grad is None:
            return torch.zeros_like(self._changes[number])
        gradient = _joined(layer.weight.grad, None if layer.bias is None else layer.bias.grad)
        layer.zero_grad()
        for axis, side in enumerate(self._sides[number]):
            own = [both[axis] for both in seen]
            # A convolution has too many rows, so Kaldi takes those of its gradient.
            if self._learns and isinstance(layer, Convolution):
                own = [side.observe([gradient])]
            gradient = side.precondition(gradient, own).T
        return gradient

    def end_step(self) -> None:
        if self._learns and (learners := [side for sides in self._sides for side in sides]):
            reestimate(learners)


def _joined(weight: Tensor, bias: Tensor | None) -> Tensor:
    """The bias is the weight of a constant input."""
    return weight if bias is None else torch.cat([weight, bias[:, None]], 1)


def _parts(joined: Tensor, layer: Weighted) -> list[tuple[Tensor, Tensor]]:
    if layer.bias is None:
        return [(joined, layer.weight)]
    return [(joined[:, :-1], layer.weight), (joined[:, -1], layer.bias)]


def _preconditioners(layer: Weighted) -> list[Preconditioner]:
    """Of the input and of the output, or none."""
    fields = layer.fields
    # Kaldi's LinearComponent pays no heed to its own switch.
    if fields["kind"] == "Affine" or not (
        fields.get("UseNaturalGradient", True) or fields["kind"] == "Linear"
    ):
        return []
    outputs, inputs = _joined(layer.weight, layer.bias).shape
    if min(outputs, inputs) == 1:
        return []
    ranks = fields.get("RankInOut") or (fields["RankIn"], fields["RankOut"])
    alphas = fields.get("AlphaInOut") or [fields.get("Alpha", 4.0)] * 2
    if isinstance(layer, Convolution):
        histories = [rows / -math.log1p(-1 / fields["NumMinibatchesHistory"]) for rows in (outputs, inputs)]
    else:
        histories = [fields["NumSamplesHistory"]] * 2
    sides = zip((inputs, outputs), ranks, alphas, histories, strict=True)
    return [Preconditioner(*side, torch.float32, layer.weight.device) for side in sides]
