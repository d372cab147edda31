"""What the layers of both time-delay networks share: how far they look, and where they must not."""

import torch
from torch import Tensor

_WIDEST_DELAY = 3


def layer_delays(layers: int) -> list[int]:
    return [min(1 + depth // 2, _WIDEST_DELAY) for depth in range(layers)]


def speech_mask(hidden: Tensor, output_frames: Tensor) -> Tensor:
    """[utterance, frame, 1]: 1 within an utterance, and 0 in its padding."""
    times = torch.arange(hidden.shape[1], device=hidden.device)
    return (times < output_frames[:, None]).unsqueeze(2).to(hidden.dtype)
