"""A gated convolutional network, which is made to learn much from little computing.

A block mixes nearby frames channel by channel, and then the channels through a gate (Dauphin et al., 2017;
Shazeer, 2020). It sees few frames and has much dropout, or it would learn a small corpus by heart.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.networks.base import Dropout, PlainNetwork, output_dim
from orchestrator.networks.layers import FrameFilters, InputLayer, speech_mask

# An utterance's mean is taken as if it had so many more frames, all 0. A short one says little of its voice.
_PRIOR_FRAMES = 25


class _Frames(NamedTuple):
    speech: Tensor
    """[utterance, frame, 1]"""
    shares: Tensor
    """[utterance, 1, frame]: those of the utterance's mean."""

    @classmethod
    def of(cls, speech: Tensor) -> "_Frames":
        count = speech.sum(1, keepdim=True, dtype=torch.float32) + _PRIOR_FRAMES
        return cls(speech, (speech / count).to(speech.dtype).mT)


class Gcnn(PlainNetwork):
    runs_in_16_bits = True

    def __init__(self, description: Mapping[str, Any]) -> None:
        super().__init__(description)
        width = description["hidden_dim"]
        self.input = _Spectrogram(description) if description["conv_channels"] else InputLayer(description)
        self.first_norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(
            _Block(width, description["kernel_size"]) for _ in range(description["num_hidden_layers"])
        )
        self.norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, output_dim(description))

    def forward(self, features: Tensor, output_frames: Tensor, dropout: Dropout | None = None) -> Tensor:
        scaled, is_plain = features * self.input_scale, isinstance(self.input, InputLayer)
        hidden = self.input(scaled) if is_plain else self.input(scaled, output_frames, dropout)
        hidden = self.first_norm(hidden).to(hidden.dtype)
        frames = _Frames.of(speech_mask(hidden, output_frames))
        for block in self.layers:
            change = block(hidden, frames, dropout.mask(hidden) if dropout else None)
            hidden = hidden + (dropout(change) if dropout else change)
        normal = self.norm(hidden).to(hidden.dtype)
        logits: Tensor = self.output(normal * dropout.mask(normal) if dropout else normal)
        return logits


class _Block(nn.Module):
    """It takes away a learnt share of the utterance's mean, which holds the voice and the room."""

    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.norm, self.mean_share = nn.LayerNorm(width), nn.Parameter(torch.full((width,), 0.5))
        self.nearby = FrameFilters(width, kernel_size)
        self.gated, self.mix = nn.Linear(width, 2 * width), nn.Linear(width, width)

    def forward(self, hidden: Tensor, frames: _Frames, mask: Tensor | None) -> Tensor:
        normal = self.norm(hidden).to(hidden.dtype)
        centred = (normal - (frames.shares @ normal) * self.mean_share.to(normal.dtype)) * frames.speech
        gate, value = self.gated(centred + self.nearby(centred)).chunk(2, 2)
        gated = functional.silu(gate) * value
        change: Tensor = self.mix(gated if mask is None else gated * mask)
        return change


class _Spectrogram(nn.Module):
    """Three convolutions over time and frequency. What is learnt from one voice so serves another."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        super().__init__()
        channels, subsampling = description["conv_channels"], description["frame_subsampling_factor"]
        self.first = _Convolution(1, channels, (2 * max(2, subsampling) + 1, 5), (subsampling, 2))
        self.second = _Convolution(channels, channels, (3, 3), (1, 2))
        self.third = _Convolution(channels, channels, (3, 3), (1, 1))
        self.join = nn.Linear(-(-description["feature_dim"] // 4) * channels, description["hidden_dim"])

    def forward(self, features: Tensor, output_frames: Tensor, dropout: Dropout | None) -> Tensor:
        maps = self.first(features.unsqueeze(3))
        speech = speech_mask(maps, output_frames).unsqueeze(3)
        maps = self.second(maps * speech) * speech
        maps = (maps + self.third(maps)).flatten(2)
        hidden: Tensor = self.join(dropout(maps) * dropout.mask(maps) if dropout else maps)
        return hidden


class _Convolution(nn.Linear):
    """With a ReLU, over [utterance, frame, band, channel]. The optimiser sees its filters as a matrix."""

    def __init__(self, inputs: int, outputs: int, size: tuple[int, int], stride: tuple[int, int]) -> None:
        super().__init__(size[0] * size[1] * inputs, outputs)
        self.size, self.stride = size, stride

    def forward(self, maps: Tensor) -> Tensor:
        filters = self.weight.view(self.out_features, *self.size, -1).permute(0, 3, 1, 2)
        padding = self.size[0] // 2, self.size[1] // 2
        image = functional.conv2d(maps.permute(0, 3, 1, 2), filters, self.bias, self.stride, padding)
        return image.relu_().permute(0, 2, 3, 1)
