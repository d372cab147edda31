"""The arithmetic of Kaldi's CompressedMatrix with column headers, which has a byte for each value.

The matrix's header lays a 16-bit grid over its range. A column's header has four points of that grid, the
knots, which are the values of the codes 0, 64, 192 and 255. The other codes lie evenly between them.
"""

import threading
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_GRID_STEPS, _CODES = 65535, 256
_BLOCK_VALUES = 1 << 16
_KNOT_CODES = np.array([0, 64, 192, 255])
# [knot, code]
_INTERPOLATION = np.array([np.interp(range(_CODES), _KNOT_CODES, knot) for knot in np.eye(4)], np.float32)


class Quantised(NamedTuple):
    least: float
    span: float
    knots: NDArray[np.uint16]
    """[column, knot]"""
    codes: NDArray[np.uint8]
    """[column, row]"""


def quantise(matrix: Floats) -> Quantised | None:
    """None if it is empty or not finite, or has a column that is constant on the grid.

    Such a column would come back a little different in each matrix, and normalising would blow that up.
    Kaldi puts the inner knots at the quartiles. Even steps need no sorting, and lose less of real speech.
    """
    if not matrix.size:
        return None
    columns = np.array(matrix.T, np.float32, order="C")
    lows, highs = columns.min(1), columns.max(1)
    least = float(lows.min())
    # A code's step is a whole number of the grid's, so a column may end up to 255 of those above its values.
    unit = (float(highs.max()) - least) / (_GRID_STEPS - _CODES)
    if not (np.isfinite(unit) and (highs - lows).min() > unit):
        return None
    firsts = np.floor((lows - least) / unit)
    steps = np.ceil(((highs - least) / unit - firsts) / (_CODES - 1))
    columns -= (least + firsts * unit)[:, None]
    columns *= (1 / unit / steps)[:, None]
    codes = np.minimum(np.rint(columns, out=columns), _CODES - 1, out=columns).astype(np.uint8)
    knots = firsts[:, None] + steps[:, None] * _KNOT_CODES
    return Quantised(least, unit * _GRID_STEPS, knots.astype("<u2"), codes)


def code_values(least: float, span: float, knots: NDArray[np.uint16]) -> Floats:
    """[column, code]"""
    values: Floats = (knots * (np.float32(span) * np.float32(1 / _GRID_STEPS)) + least) @ _INTERPOLATION
    return values


def look_up(values: Floats, codes: NDArray[np.uint8], out: Floats) -> None:
    """Fill `out` [row, column] from `values` [column, code] and `codes` [column, row]."""
    if not out.size:
        return
    blank = _blank_places(len(values), threading.get_ident())
    for start in range(0, len(out), len(blank)):
        block = out[start : start + len(blank)]
        places = blank[: len(block)]
        places.view(np.uint8)[:, :: places.itemsize] = codes.T[start : start + len(block)]
        # `take` fills `out` with no copy only if that is contiguous, and not in its default mode.
        if block.flags.c_contiguous:
            values.take(places, out=block, mode="wrap")
        else:
            block[:] = values.take(places, mode="wrap")


@lru_cache(256)
def _blank_places(columns: int, thread: int) -> NDArray[np.int64]:
    """[row, column], for one thread to reuse: places in a table [column, code]. The code is the low byte."""
    return np.tile(np.arange(columns, dtype="<i8") * _CODES, (max(1, _BLOCK_VALUES // columns), 1))
