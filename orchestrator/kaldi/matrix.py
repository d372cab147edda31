"""Matrices in Kaldi archives.

kaldiio's own loaders are never called: they unpickle an entry that starts with `PKL`, run file names as
commands, miss some cuts and fail under `python -O`. Nor does kaldiio write matrices here: transcribing stores
features, and must be free of kaldiio's licence.
"""

import os
import struct
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.kaldi.compression import Floats, code_values, look_up, quantise
from orchestrator.kaldi.location import slices_of

Matrix = NDArray[np.floating]

_BINARY = b"\0B"
_PLAIN_SHAPE = struct.Struct("<xixi")
# The least value and the span of the values come before the shape.
_COMPRESSED_SHAPE = struct.Struct("<ffii")
_VALUE_TYPES: dict[bytes, np.dtype[Any]] = {
    b"FM": np.dtype("<f4"),
    b"DM": np.dtype("<f8"),
    b"CM": np.dtype("u1"),
    b"CM2": np.dtype("<u2"),
    b"CM3": np.dtype("u1"),
}
COLUMN_HEADER_BYTES = 8
_LONGEST_HEADER_BYTES = len(_BINARY + b"CM2 ") + _COMPRESSED_SHAPE.size
# Segment times are rounded, so Kaldi lets a range end this far past the last row.
_ROW_OVERSHOOT = 3


class MatrixError(ValueError):
    """The bytes are not a whole Kaldi matrix. Callers know whose file it is, and so what to advise."""


class _Header(NamedTuple):
    kind: bytes
    rows: int
    columns: int
    values_start: int
    limits: list[float]
    """Of a compressed matrix: its least value, and the span of its values."""

    @property
    def entry_bytes(self) -> int:
        return self.values_start + self.rows * self.columns * _VALUE_TYPES[self.kind].itemsize


def encode_matrix(matrix: Matrix) -> bytes:
    kind = b"DM" if matrix.dtype == np.float64 else b"FM"
    # Kaldi refuses a matrix that has columns but no rows.
    rows, columns = matrix.shape if matrix.size else (0, 0)
    shape = struct.pack("<bibi", 4, rows, 4, columns)
    return b"".join([_BINARY, kind, b" ", shape, np.asarray(matrix, _VALUE_TYPES[kind]).tobytes()])


def compress_matrix(matrix: Floats) -> bytes:
    """In a byte for each value, or plain if `quantise` declines it."""
    if (quantised := quantise(matrix)) is None:
        return encode_matrix(matrix)
    least, span, knots, codes = quantised
    return b"".join(
        [_BINARY, b"CM ", _COMPRESSED_SHAPE.pack(least, span, *matrix.shape), knots.data, codes.data]
    )


def write_entry(stream: BinaryIO, key: str, encoded: bytes) -> int:
    """Append a matrix to an archive, and return the offset that an `.scp` file gives for it."""
    stream.write(f"{key} ".encode())
    offset = stream.tell()
    stream.write(encoded)
    return offset


def read_encoded(stream: BinaryIO) -> bytes:
    """The bytes of the matrix that starts at the file's position."""
    start = stream.tell()
    head = stream.read(_LONGEST_HEADER_BYTES)
    stream.seek(start)
    if head.lstrip().startswith(b"["):
        return _read_encoded_text(stream)
    size = _parse_header(head).entry_bytes
    # Checked before reading, because a corrupt header can ask for more than the machine's memory.
    if start + size > stream.seek(0, os.SEEK_END):
        raise MatrixError("the file ends inside the matrix")
    stream.seek(start)
    return stream.read(size)


def decode_matrix(encoded: bytes) -> Matrix:
    """The matrix in what `read_encoded` returned. It may be a read-only view of those bytes."""
    header, stored = _stored_values(encoded)
    if not header.limits:
        return stored
    matrix = np.empty(stored.shape, np.float32)
    decode_into(matrix, encoded)
    return matrix


def decode_into(
    out: Floats, encoded: bytes, part: str = "", mean: Floats | None = None, scale: Floats | None = None
) -> None:
    """Fill `out` with (that part of the matrix - `mean`) * `scale`, in a few calls that release the GIL."""
    header, stored = _stored_values(encoded)
    rows, columns = _slices_within(stored, part)
    stored = stored[rows, columns]
    if header.kind == b"CM":
        start = header.values_start - COLUMN_HEADER_BYTES * header.columns
        knots = np.frombuffer(encoded[start : header.values_start], "<u2").reshape(header.columns, 4)
        least, span = header.limits
        values = code_values(least, span, knots[columns])
        # There are fewer codes than frames to normalise.
        _normalise(values.T, mean, scale)
        look_up(values, stored.T, out)
        return
    out[:] = stored
    if header.limits:
        least, span = header.limits
        out *= span / np.iinfo(stored.dtype).max
        out += least
    _normalise(out, mean, scale)


def _normalise(matrix: Floats, mean: Floats | None, scale: Floats | None) -> None:
    if mean is not None:
        matrix -= mean
    if scale is not None:
        matrix *= scale


def _stored_values(encoded: bytes) -> tuple[_Header, NDArray[Any]]:
    """[row, column]: the values, or the codes of a compressed matrix."""
    if not encoded.startswith(_BINARY):
        matrix = _decode_text(encoded)
        return _Header(b"FM", len(matrix), matrix.shape[1], 0, []), matrix
    header = _parse_header(encoded)
    if len(encoded) != header.entry_bytes:
        raise MatrixError("the matrix does not have the size that its header gives")
    values = np.frombuffer(encoded, _VALUE_TYPES[header.kind], offset=header.values_start)
    return header, values.reshape((header.rows, header.columns), order="F" if header.kind == b"CM" else "C")


def select_part(matrix: Matrix, part: str) -> Matrix:
    """The rows and columns that a `MatrixLocation.part` names."""
    return matrix[_slices_within(matrix, part)]


def _slices_within(matrix: NDArray[Any], part: str) -> tuple[slice, slice]:
    if not part:
        return slice(None), slice(None)
    rows, columns = slices_of(part)
    height, width = matrix.shape
    if (
        (rows.start or 0) >= height
        or (rows.stop or 0) > height + _ROW_OVERSHOOT
        or (columns.stop or 0) > width
    ):
        raise MatrixError(f"the range [{part}] lies outside the matrix, which is {height} by {width}")
    return rows, columns


def _parse_header(head: bytes) -> _Header:
    if not head:
        raise MatrixError("the file ends before the matrix")
    if head.startswith(b"PKL"):
        raise MatrixError("the entry is a Python pickle, which could run code and is never loaded")
    kind = head[len(_BINARY) : _LONGEST_HEADER_BYTES].partition(b" ")[0]
    if not head.startswith(_BINARY) or kind not in _VALUE_TYPES:
        raise MatrixError("the entry is not a Kaldi matrix")
    shape = _COMPRESSED_SHAPE if kind.startswith(b"C") else _PLAIN_SHAPE
    shape_start = len(_BINARY + kind) + 1
    if len(head) < shape_start + shape.size:
        raise MatrixError("the file ends inside the matrix")
    *limits, rows, columns = shape.unpack_from(head, shape_start)
    if rows < 0 or columns < 0:
        raise MatrixError("the matrix has a corrupt header")
    column_headers = COLUMN_HEADER_BYTES * columns if kind == b"CM" else 0
    return _Header(kind, rows, columns, shape_start + shape.size + column_headers, limits)


def _read_encoded_text(stream: BinaryIO) -> bytes:
    lines = []
    for line in stream:
        lines.append(line)
        if b"]" in line:
            return b"".join(lines)
    raise MatrixError("the file ends inside the matrix")


def _decode_text(encoded: bytes) -> Matrix:
    lines = encoded.strip().removeprefix(b"[").removesuffix(b"]").splitlines()
    try:
        rows = [[float(value) for value in line.split()] for line in lines if line.strip()]
        return np.array(rows, np.float32) if rows else np.empty((0, 0), np.float32)
    except ValueError:
        raise MatrixError("the entry is not a Kaldi matrix") from None
