"""The factorised time-delay network (Povey et al., Interspeech 2018)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.networks.base import Dropout, PlainNetwork, output_dim
from orchestrator.networks.layers import InputLayer, speech_mask
from orchestrator.networks.tdnn import layer_delays

_BYPASS_SCALE = 0.66
_STEPS_BETWEEN_CONSTRAINTS = 4


class Tdnnf(PlainNetwork):
    runs_in_16_bits = True

    def __init__(self, description: Mapping[str, Any]) -> None:
        super().__init__(description)
        width = description["hidden_dim"]
        self.input = InputLayer(description)
        self.norm = nn.LayerNorm(width)
        delays = layer_delays(description["num_hidden_layers"])
        self.layers = nn.ModuleList(_Layer(width, description["bottleneck_dim"], delay) for delay in delays)
        self.output = nn.Linear(width, output_dim(description))

    def initialise(self, generator: torch.Generator) -> None:
        super().initialise(generator)
        for factor in self._factors():
            nn.init.orthogonal_(factor, generator=generator)

    def forward(self, features: Tensor, output_frames: Tensor, dropout: Dropout | None = None) -> Tensor:
        hidden = self.input(features * self.input_scale)
        hidden = self.norm(hidden).to(hidden.dtype)
        speech = speech_mask(hidden, output_frames)
        for layer in self.layers:
            change = layer(hidden, speech)
            hidden = torch.add(dropout(change) if dropout else change, hidden, alpha=_BYPASS_SCALE)
        logits: Tensor = self.output(hidden)
        return logits

    @torch.no_grad()
    def after_step(self, steps: int) -> None:
        """The paper's step towards semi-orthogonal factors, each of which keeps a scale of its own."""
        if steps % _STEPS_BETWEEN_CONSTRAINTS == 0:
            factors = torch.stack(self._factors())
            gram = factors @ factors.mT
            scale = gram.square().sum((1, 2), keepdim=True) / factors.square().sum((1, 2), keepdim=True)
            nearer = torch.baddbmm(factors, gram / scale, factors, beta=1.5, alpha=-0.5)
            torch._foreach_copy_(self._factors(), nearer.unbind())

    def _factors(self) -> list[Tensor]:
        return [layer.get_parameter("semi_orthogonal") for layer in self.layers]


class _Layer(nn.Module):
    """Two frames go into the bottleneck, and two of its frames back to the full width."""

    def __init__(self, width: int, bottleneck: int, delay: int) -> None:
        super().__init__()
        self.delay = delay
        # The merge knows it by this name.
        self.semi_orthogonal = nn.Parameter(torch.eye(bottleneck, 2 * width))
        self.affine = nn.Linear(2 * bottleneck, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, hidden: Tensor, speech: Tensor) -> Tensor:
        before = functional.pad(hidden, (0, 0, self.delay, 0))[:, : -self.delay]
        narrow = functional.linear(torch.cat([before, hidden], 2), self.semi_orthogonal) * speech
        after = functional.pad(narrow, (0, 0, 0, self.delay))[:, self.delay :]
        change: Tensor = self.norm(self.affine(torch.cat([narrow, after], 2)).relu())
        return change.to(hidden.dtype)
