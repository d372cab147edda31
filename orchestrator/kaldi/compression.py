"""The arithmetic of Kaldi's CompressedMatrix with column headers, which has a byte for each value.

The matrix's header lays a 16-bit grid over its range. A column's header has four points of that grid, the
knots, which are the values of the codes 0, 64, 192 and 255. The other codes lie evenly between them.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_GRID_STEPS, _CODES = 65535, 256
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
    codes = np.rint(columns, out=columns).clip(0, _CODES - 1, out=columns).astype(np.uint8)
    knots = firsts[:, None] + steps[:, None] * _KNOT_CODES
    return Quantised(least, unit * _GRID_STEPS, knots.astype("<u2"), codes)


def code_values(least: float, span: float, knots: NDArray[np.uint16]) -> Floats:
    """[column, code]"""
    values: Floats = (knots * (np.float32(span) * np.float32(1 / _GRID_STEPS)) + least) @ _INTERPOLATION
    return values


def look_up(values: Floats, codes: NDArray[np.uint8], out: Floats) -> None:
    """Fill `out` [row, column] from `values` [column, code] and `codes` [column, row]."""
    starts = np.arange(0, values.size, _CODES, np.min_scalar_type(values.size))
    # In its default mode, `take` would fill a buffer first.
    values.take((codes + starts[:, None]).T.astype(np.intp, order="C"), out=out, mode="wrap")
