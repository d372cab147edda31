"""SpecAugment (Park et al., 2019), drawn and applied on the device."""

import torch
from torch import Tensor

from orchestrator.runtime.noise import Noise

_BANDS = 2
_LONGEST_GAP_FRAMES = 10


def spec_augment(
    features: Tensor, lengths: Tensor, frequency_mask: float, time_mask: float, noise: Noise
) -> Tensor:
    """`features` are [utterance, frame, dim], and `lengths` count their frames."""
    _, frames, dim = features.shape
    gaps_per_frame = time_mask / (_LONGEST_GAP_FRAMES / 2)
    most_gaps = int(frames * gaps_per_frame) + 1
    draws = noise.uniform(1 + 2 * (_BANDS + most_gaps))
    rounding, (bands, gaps) = draws[:, :1], draws[:, 1:].unflatten(1, (-1, 2)).split([_BANDS, most_gaps], 1)

    widest_band, lengths = round(frequency_mask * dim), lengths[:, None]
    keep_dims = _outside(*_spans(bands, dim, widest_band), widest_band, dim)
    wanted = torch.arange(1, most_gaps + 1, device=lengths.device) <= lengths * gaps_per_frame + rounding
    widest_gaps = (lengths // 2).clamp(max=_LONGEST_GAP_FRAMES) * wanted
    keep_frames = _outside(*_spans(gaps, lengths, widest_gaps), _LONGEST_GAP_FRAMES, frames)
    return features * keep_dims[:, None] * keep_frames[:, :, None]


def _spans(draws: Tensor, size: Tensor | int, widest: Tensor | int) -> tuple[Tensor, Tensor]:
    """Starts and widths, from two draws for each."""
    widths = (draws[..., 0] * (widest + 1)).long()
    return (draws[..., 1] * (size - widths + 1)).long(), widths


def _outside(starts: Tensor, widths: Tensor, widest: int, size: int) -> Tensor:
    """[utterance, size]: 0 within any of the spans, and 1 elsewhere."""
    offsets = torch.arange(widest, device=starts.device)
    # What lies beyond a span goes to a spare column.
    places = torch.where(offsets < widths[..., None], starts[..., None] + offsets, size).clamp_(max=size)
    keep = torch.ones(len(starts), size + 1, device=starts.device)
    return keep.scatter_(1, places.flatten(1), 0.0)[:, :size]
