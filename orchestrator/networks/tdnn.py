"""A time-delay network with residual layers, and what `tdnnf` shares with it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.networks.base import Dropout, PlainNetwork, output_dim

_WIDEST_DELAY = 3
_BINS = 8
_BIN_STRIDE = 2
_POOLED = 2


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


class InputLayer(nn.Linear):
    """From features [utterance, frame, dim] to [utterance, output frame, hidden_dim].

    It subsamples, so every later layer runs at the low frame rate.
    With `conv_channels`, the same filters slide along the frequency axis first, and neighbouring places are
    pooled. What is learnt from one voice then serves a higher or a lower one.
    """

    def __init__(self, description: Mapping[str, Any]) -> None:
        self.subsampling: int = description["frame_subsampling_factor"]
        self.context = max(2, self.subsampling)
        frames, dim = 2 * self.context + 1, description["feature_dim"]
        channels, bins = description.get("conv_channels", 0), min(_BINS, dim)
        places = -(-((dim - bins) // _BIN_STRIDE + 1) // _POOLED)
        super().__init__(channels * places if channels else frames * dim, description["hidden_dim"])
        # They are kept as a matrix, which is what the optimiser orthogonalises.
        self.filters = nn.Linear(frames * bins, channels) if channels else None

    def forward(self, features: Tensor) -> Tensor:
        padded = functional.pad(features, (0, 0, self.context, self.context))
        frames = 2 * self.context + 1
        if self.filters is None:
            return super().forward(padded.unfold(1, frames, self.subsampling).flatten(2)).relu()
        # Channels come last in memory, where pooling is fast and flattening is free.
        image = padded.unsqueeze(3).permute(0, 3, 1, 2)
        kernels = self.filters.weight.view(self.filters.out_features, frames, -1, 1).permute(0, 3, 1, 2)
        maps = functional.conv2d(image, kernels, self.filters.bias, (self.subsampling, _BIN_STRIDE))
        pooled = functional.max_pool2d(maps, (1, _POOLED), ceil_mode=True)
        return super().forward(pooled.permute(0, 2, 3, 1).flatten(2).relu()).relu()


def layer_delays(layers: int) -> list[int]:
    return [min(1 + depth // 2, _WIDEST_DELAY) for depth in range(layers)]


def speech_mask(hidden: Tensor, output_frames: Tensor) -> Tensor:
    """[utterance, frame, 1]: 1 within an utterance, and 0 in its padding."""
    times = torch.arange(hidden.shape[1], device=hidden.device)
    return (times < output_frames[:, None]).unsqueeze(2).to(hidden.dtype)
