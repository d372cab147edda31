"""Random numbers made on the device, as a hash of a seed and their place.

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
_ROW = 1 << (_COLUMN_BITS + _DRAW_BITS)


class Noise:
    def __init__(self, seed: Tensor, rows: range) -> None:
        """`rows` are the places of these utterances in their minibatch."""
        places = torch.arange(rows.start, rows.stop, device=seed.device)
        self._rows = torch.add(seed, places, alpha=_ROW)[:, None]
        self._seed = seed
        self._draws = 0

    def uniform(self, count: int) -> Tensor:
        """[row, count], from 0 to below 1. A larger count adds columns, and changes nothing else."""
        return self._draw(self._rows, count)

    def common(self, count: int) -> Tensor:
        """[count], the same whichever the rows are."""
        return self._draw(self._seed - _ROW, count)

    def _draw(self, rows: Tensor, count: int) -> Tensor:
        first = self._draws << _COLUMN_BITS
        self._draws += 1
        bits = (rows + torch.arange(first, first + count, device=rows.device)).mul_(_GOLDEN)
        for shift, multiplier in ((32, _FIRST), (29, _SECOND)):
            bits.bitwise_xor_(bits >> shift).mul_(multiplier)
        return ((bits >> (64 - _FLOAT_BITS)) * 2.0**-_FLOAT_BITS).add_(0.5)
