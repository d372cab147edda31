"""Random changes to features [utterance, frame, dim], whose frames `lengths` count."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from orchestrator.runtime.noise import Noise

_BANDS = 2
_LONGEST_GAP_FRAMES = 10

# A random curve along the frequencies is straight between so many points.
_KNOTS = 5
# At a strength of 1: as a share of the mel bins, as a factor, and in nats.
_WARP, _CONTRAST, _TILT = 0.0375, 0.1, 0.3


def perturb(features: Tensor, lengths: Tensor, strength: float, subsampling: int, noise: Noise) -> Tensor:
    """Log mel energies, as another voice and microphone would give them (after Jaitly and Hinton, 2013).

    Each utterance also starts a few frames late, so that the outputs fall on other frames.
    """
    _, frames, dim = features.shape
    bins, times = (torch.arange(size, device=features.device) for size in (dim, frames))
    draws = noise.uniform(1 + 3 * (1 + _KNOTS))
    signed = (2 * draws[:, 1:] - 1).unflatten(1, (3, -1)) * strength
    along = bins / max(1, dim - 1)
    wiggles = signed[..., 1:] @ _interpolation(along * (_KNOTS - 1), _KNOTS)
    whole, (warp, contrast, tilt) = signed[..., :1].unbind(1), wiggles.unbind(1)
    # A longer or shorter vocal tract moves the lowest mel bins least, and the highest have nowhere to go.
    moves = (whole[0] + warp / 2) * (_WARP * dim) * torch.sin(math.pi * (0.05 + 0.78 * along))
    matrices = _interpolation((bins + moves).clamp(0, dim - 1), dim)
    matrices = matrices * (1 + _CONTRAST * (whole[1] + contrast))[:, None]
    late = times + (draws[:, :1] * subsampling).long()
    shifted = functional.pad(features, (0, 0, 0, subsampling)).gather(1, late[..., None].expand(-1, -1, dim))
    changed = torch.baddbmm(_TILT * (whole[2] + tilt)[:, None], shifted, matrices)
    return changed * (times < lengths[:, None])[..., None]


def _interpolation(places: Tensor, size: int) -> Tensor:
    """[..., size, place]: what takes values at 0, 1, ... to those at the `places` [..., place]."""
    return (1 - (places.unsqueeze(-2) - torch.arange(size, device=places.device)[:, None]).abs()).relu()


def spec_augment(
    features: Tensor, lengths: Tensor, frequency_mask: float, time_mask: float, noise: Noise
) -> Tensor:
    """As in Park et al. (2019)."""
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
