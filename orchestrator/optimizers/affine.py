"""A linear layer that shows an optimiser the two factors of its gradient."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional


class Affine(nn.Module):
    def __init__(self, inputs: int, outputs: int, uses_per_label: int = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.uses_per_label = uses_per_label
        """At how many times one label needs this layer. Kaldi counts each as a sample."""
        self.observer: Callable[[Tensor, Tensor], None] | None = None
        """In training it gets the rows of input and of output derivative, and autograd leaves the weights."""

    def forward(self, rows: Tensor) -> Tensor:
        if not (self.observer and self.training and torch.is_grad_enabled()):
            return functional.linear(rows, self.weight, self.bias)
        outputs = functional.linear(rows, self.weight.detach(), self.bias.detach()).requires_grad_()
        outputs.register_hook(partial(self.observer, rows.detach()))
        return outputs

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]} to {self.weight.shape[0]}"
