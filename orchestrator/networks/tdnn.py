"""A time-delay network with residual layers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.networks.base import Dropout, PlainNetwork, output_dim
from orchestrator.networks.layers import InputLayer, speech_mask

_WIDEST_DELAY = 3


class Tdnn(PlainNetwork):
    runs_in_16_bits = True

    def __init__(self, description: Mapping[str, Any]) -> None:
        super().__init__(description)
        width = description["hidden_dim"]
        self.input = InputLayer(description)
        delays = layer_delays(description["num_hidden_layers"])
        self.layers = nn.ModuleList(_Layer(width, delay) for delay in delays)
        self.norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, output_dim(description))

    def forward(self, features: Tensor, output_frames: Tensor, dropout: Dropout | None = None) -> Tensor:
        hidden = self.input(features * self.input_scale)
        speech = speech_mask(hidden, output_frames)
        for layer in self.layers:
            change = layer(hidden, speech)
            hidden = hidden + (dropout(change) if dropout else change)
        logits: Tensor = self.output(self.norm(hidden))
        return logits


class _Layer(nn.Module):
    """Splicing and one matrix product, which gives the optimiser a matrix, as a convolution would not."""

    def __init__(self, width: int, delay: int) -> None:
        super().__init__()
        self.delay = delay
        self.norm = nn.LayerNorm(width)
        self.affine = nn.Linear(3 * width, width)

    def forward(self, hidden: Tensor, speech: Tensor) -> Tensor:
        now = self.norm(hidden).to(hidden.dtype) * speech
        before = functional.pad(now, (0, 0, self.delay, 0))[:, : -self.delay]
        after = functional.pad(now, (0, 0, 0, self.delay))[:, self.delay :]
        return functional.relu(self.affine(torch.cat([before, now, after], 2)))


def layer_delays(layers: int) -> list[int]:
    return [min(1 + depth // 2, _WIDEST_DELAY) for depth in range(layers)]
