"""What korch's networks share."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_BINS = 8
_BIN_STRIDE = 2
_POOLED = 2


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


class FrameFilters(nn.Module):
    """One for each channel of [utterance, frame, channel]. They are no matrix to orthogonalise."""

    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.filters = nn.Parameter(torch.zeros(width, 1, 1, size))

    def forward(self, hidden: Tensor) -> Tensor:
        # As an image whose channels come last in memory, it needs no copy.
        image, (width, _, _, size) = hidden.unsqueeze(1).permute(0, 3, 1, 2), self.filters.shape
        filtered = functional.conv2d(image, self.filters, padding=(0, size // 2), groups=width)
        return filtered.permute(0, 2, 3, 1).squeeze(1)


def speech_mask(hidden: Tensor, output_frames: Tensor) -> Tensor:
    """[utterance, frame, 1]: 1 within an utterance, and 0 in its padding."""
    times = torch.arange(hidden.shape[1], device=hidden.device)
    return (times < output_frames[:, None]).unsqueeze(2).to(hidden.dtype)
