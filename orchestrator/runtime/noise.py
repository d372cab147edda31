"""Random numbers made on the device, as a hash of a seed and their place; and SpecAugment with them.

A generator's numbers depend on the tensor's shape and on the kind of device, and a CUDA graph must be told of
it. These are the same for a padded minibatch, a split one and a replayed one, on a CPU and on a GPU.
"""

import torch
from torch import Tensor

# SplitMix64's multipliers, as signed numbers.
_GOLDEN, _FIRST, _SECOND = (
    each - 2**64 for each in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
_COLUMN_BITS, _DRAW_BITS, _FLOAT_BITS = 24, 16, 24


_BANDS = 2
_LONGEST_GAP_FRAMES = 10


class Noise:
    def __init__(self, seed: Tensor, rows: range) -> None:
        """`rows` are the places of these utterances in their minibatch."""
        places = torch.arange(rows.start, rows.stop, device=seed.device)
        self._rows = torch.add(seed, places, alpha=1 << (_COLUMN_BITS + _DRAW_BITS))[:, None]
        self._draws = 0

    def uniform(self, count: int) -> Tensor:
        """[row, count], from 0 to below 1. A larger count adds columns, and changes nothing else."""
        first = self._draws << _COLUMN_BITS
        self._draws += 1
        bits = (self._rows + torch.arange(first, first + count, device=self._rows.device)).mul_(_GOLDEN)
        for shift, multiplier in ((32, _FIRST), (29, _SECOND)):
            bits.bitwise_xor_(bits >> shift).mul_(multiplier)
        return ((bits >> (64 - _FLOAT_BITS)) * 2.0**-_FLOAT_BITS).add_(0.5)


def spec_augment(
    features: Tensor, lengths: Tensor, frequency_mask: float, time_mask: float, noise: Noise
) -> Tensor:
    """As in Park et al. (2019). `features` are [utterance, frame, dim], and `lengths` count their frames."""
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
