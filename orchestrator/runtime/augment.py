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
# The pace changes after so many frames. At a strength of 1, a frame moves by up to this share of them.
_PACE_FRAMES, _PACE = 40, 0.15
# At a strength of 1, the share of utterances with babble. It is quieter by so many nats: 15 to 30 dB.
_BABBLE_SHARE, _LOUDEST_BABBLE, _QUIETEST_BABBLE = 0.5, 3.5, 7.0


def perturb(features: Tensor, lengths: Tensor, strength: float, noise: Noise) -> Tensor:
    """Log mel energies, as another speaker in another place would give them."""
    times, last = torch.arange(features.shape[1], device=features.device), (lengths[:, None] - 1).clamp(min=0)
    speech = (times < lengths[:, None])[..., None]
    paced = _frames_at(features, _uneven(times, last, strength, noise))
    babble = _frames_at(features, (last - times).clamp(min=0))
    return _in_another_voice(_mixed(paced, babble, speech, strength, noise), strength, noise) * speech


def _frames_at(features: Tensor, times: Tensor) -> Tensor:
    return features.gather(1, times[..., None].expand_as(features))


def _uneven(times: Tensor, last: Tensor, strength: float, noise: Noise) -> Tensor:
    """[utterance, frame]: times that run now faster and now slower. They never go back, and keep the ends."""
    knots, before = 2 * noise.uniform(len(times) // _PACE_FRAMES + 2) - 1, times // _PACE_FRAMES
    curve = knots[:, before].lerp(knots[:, before + 1], times % _PACE_FRAMES / _PACE_FRAMES)
    reach = torch.minimum(times, last - times).clamp(0, _PACE_FRAMES) * min(_PACE * strength, 1 / 3)
    return times + (curve * reach).round().long()


def _mixed(features: Tensor, babble: Tensor, speech: Tensor, strength: float, noise: Noise) -> Tensor:
    """The utterance backwards serves as babble, so no other utterance of the minibatch counts."""
    chance, level = noise.uniform(2)[..., None, None].unbind(1)
    quieter = _LOUDEST_BABBLE + level * (_QUIETEST_BABBLE - _LOUDEST_BABBLE)
    rise = functional.softplus(babble - quieter - features) * (speech & (chance < _BABBLE_SHARE * strength))
    # Normalising the mean of real noisy speech would take this much away.
    return features + rise - rise.sum(1, keepdim=True) / speech.sum(1, keepdim=True).clamp(min=1)


def _in_another_voice(features: Tensor, strength: float, noise: Noise) -> Tensor:
    """And through another microphone (after Jaitly and Hinton, 2013)."""
    dim = features.shape[2]
    bins = torch.arange(dim, device=features.device)
    signed = (2 * noise.uniform(3 * (1 + _KNOTS)) - 1).unflatten(1, (3, -1)) * strength
    along = bins / max(1, dim - 1)
    wiggles = signed[..., 1:] @ _interpolation(along * (_KNOTS - 1), _KNOTS)
    whole, (warp, contrast, tilt) = signed[..., :1].unbind(1), wiggles.unbind(1)
    # A longer or shorter vocal tract moves the lowest mel bins least, and the highest have nowhere to go.
    moves = (whole[0] + warp / 2) * (_WARP * dim) * torch.sin(math.pi * (0.05 + 0.78 * along))
    matrices = _interpolation((bins + moves).clamp(0, dim - 1), dim)
    matrices = matrices * (1 + _CONTRAST * (whole[1] + contrast))[:, None]
    return torch.baddbmm(_TILT * (whole[2] + tilt)[:, None], features, matrices)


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
