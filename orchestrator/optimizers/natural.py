"""nnet2's optimiser: SGD on the summed gradient, with natural gradient and caps on each layer's change."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.optimizers import NaturalSgdOptions
from orchestrator.optimizers.affine import Affine
from orchestrator.optimizers.preconditioner import Part, Preconditioner, finish_minibatch, reestimate
from orchestrator.options import Options

_ALWAYS_UPDATED_STEPS = 10


class _Gradient(NamedTuple):
    """A layer's, over the parts of a minibatch so far."""

    direction: Tensor
    inputs: list[Part]
    derivatives: list[Part]


class NaturalSgd:
    """It stores nothing in a checkpoint: as in Kaldi, each job estimates its preconditioners afresh."""

    def __init__(self, network: nn.Module, options: Options, *, natural: bool = True) -> None:
        settings = NaturalSgdOptions.of(options)
        layers = (module for module in network.modules() if isinstance(module, Affine))
        self._layers = [layer for layer in layers if layer.weight.requires_grad]
        self._settings, self._device = settings, self._layers[0].weight.device
        # At rank 0 a preconditioner changes nothing, which leaves plain SGD with the same caps.
        self._ranks = [settings.precondition_rank_in, settings.precondition_rank_out] if natural else [0, 0]
        self._rate = torch.zeros((), device=self._device)
        caps = [settings.max_change_per_sample * layer.uses_per_label for layer in self._layers]
        self._caps = torch.tensor(caps, device=self._device)
        self._longest_steps = torch.full_like(self._caps, torch.inf)
        # A graph that was captured in one precision may be replayed after a job in another.
        self._by_dtype: dict[torch.dtype, list[Preconditioner]] = {}
        self.state: dict[str, Tensor] = {}

    def start_job(self, steps: int, rate: float, dtype: torch.dtype, /) -> None:
        self.steps = self._steps_before = steps
        self._rate.fill_(rate)
        # The output layer starts at zero, so it has no such cap.
        norms = _norms([layer.weight.detach() for layer in self._layers], 2)
        torch.mul(norms[:-1], self._settings.max_relative_change, out=self._longest_steps[:-1])
        if dtype not in self._by_dtype:
            shared = self._settings.alpha, self._settings.num_samples_history, dtype, self._device
            self._by_dtype[dtype] = [
                Preconditioner(dim, rank, *shared)
                for outputs, inputs in (layer.weight.shape for layer in self._layers)
                for dim, rank in zip((inputs + 1, outputs), self._ranks, strict=True)
            ]
        self._preconditioners = self._by_dtype[dtype]
        for preconditioner in self._preconditioners:
            preconditioner.reset()
        for number, layer in enumerate(self._layers):
            layer.observer = partial(self._observe, number)
        self._gradients: dict[int, _Gradient] = {}

    def begin_step(self) -> Hashable | None:
        """Whether the step renews the estimates. A job's first step makes them, which no graph can."""
        self.steps += 1
        number = self.steps - self._steps_before
        later = number - _ALWAYS_UPDATED_STEPS
        self._learns = any(self._ranks) and (later <= 0 or later % self._settings.update_period == 0)
        return self._learns if number > 1 else None

    def backward(self, objective: Tensor, frames: Tensor) -> None:
        # Only a whole pass counts: after a capture that fails half-way, the step runs again.
        self._earlier, self._gradients = self._gradients, {}
        self._frames, self._seen = frames, dict[int, _Gradient]()
        objective.backward()
        self._gradients, self._seen = self._seen, {}

    def _observe(self, number: int, inputs: Tensor, derivatives: Tensor) -> None:
        # The bias is the weight of a constant input.
        inputs = functional.pad(inputs.to(derivatives.dtype), (0, 1), value=1)
        inputs, input_part = self._preconditioners[2 * number].apply(inputs, self._learns)
        derivatives, derivative_part = self._preconditioners[2 * number + 1].apply(derivatives, self._learns)
        gradient = _Gradient(derivatives.T @ inputs, [input_part], [derivative_part])
        if earlier := self._earlier.pop(number, None):
            gradient = _Gradient(
                earlier.direction.float() + gradient.direction,
                [*earlier.inputs, input_part],
                [*earlier.derivatives, derivative_part],
            )
        self._seen[number] = gradient

    @torch.no_grad()
    def step(self) -> None:
        gradients = [self._gradients.pop(number) for number in range(len(self._layers))]
        parts = (side for each in gradients for side in (each.inputs, each.derivatives))
        factors = finish_minibatch(dict(zip(self._preconditioners, parts, strict=True)))
        sizes = self._rate * factors[::2] * factors[1::2]
        # The lengths of the rows' own gradients.
        products = torch._foreach_mul(
            [part.norms for each in gradients for part in each.inputs],
            [part.norms for each in gradients for part in each.derivatives],
        )
        if self._settings.max_change_per_sample:
            lengths = _norms(products, 1).view(len(sizes), -1).sum(1)
            sizes = torch.minimum(sizes, self._caps * self._frames / lengths)
        if self._settings.max_relative_change:
            # Kaldi's cap can exceed the weights themselves. Where the rows pull one way, such a step
            # overshoots, the next is larger, and the job diverges. The rest of a step is noise. It stays
            # whole, as it makes the weights grow, and so calms the later steps.
            noise = _norms(products, 2).square().view(len(sizes), -1).sum(1)
            common = (_norms([each.direction for each in gradients], 2).square() - noise).clamp(min=0).sqrt()
            sizes = torch.minimum(sizes, self._longest_steps / common)
        for layer, gradient, size in zip(self._layers, gradients, sizes, strict=True):
            layer.weight.addcmul_(gradient.direction[:, :-1], size)
            layer.bias.addcmul_(gradient.direction[:, -1], size)

    def end_step(self) -> None:
        if self._learns:
            reestimate(self._preconditioners)


def sgd(network: nn.Module, options: Options) -> NaturalSgd:
    return NaturalSgd(network, options, natural=False)


def _norms(tensors: Sequence[Tensor], order: int) -> Tensor:
    return torch.stack(torch._foreach_norm(list(tensors), order, torch.float32))
