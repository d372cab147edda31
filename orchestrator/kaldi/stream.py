"""The tokens, numbers and arrays of which Kaldi's model files are made, in binary or text."""

import io
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.errors import InputError
from orchestrator.kaldi.matrix import MatrixError, decode_matrix

BINARY_MARK = b"\0B"

_WORD = re.compile(rb"\s*(\S{1,200})\s")
_BRACKETED = re.compile(rb"\s*(\[[^\]]*\])")
_FLOATS: dict[str, np.dtype[Any]] = {"F": np.dtype("<f4"), "D": np.dtype("<f8")}
_SIZED_INTEGER = struct.Struct("<bi")


class FormatError(ValueError):
    """The bytes are not what Kaldi writes at this place."""


class Reader:
    def __init__(self, content: bytes) -> None:
        self._content = content
        self.binary = content.startswith(BINARY_MARK)
        self.position = len(BINARY_MARK) if self.binary else 0

    def token(self) -> str:
        match = _WORD.match(self._content, self.position)
        if match is None:
            raise FormatError(
                "it ends early" if len(self._content) - self.position < 200 else "it is garbled"
            )
        self.position = match.end()
        return match[1].decode("ascii", errors="replace")

    def peek(self) -> str | None:
        match = _WORD.match(self._content, self.position)
        return match[1].decode("ascii", errors="replace") if match else None

    def line(self) -> str:
        return self.take_until(b"\n").decode("ascii", errors="replace").strip()

    def expect(self, expected: str) -> None:
        if (found := self.token()) != expected:
            raise FormatError(f"it has {found[:40]!a} in place of {expected}")

    def integer(self) -> int:
        if not self.binary:
            return parse_integer(self.token())
        size, value = _SIZED_INTEGER.unpack(self.take(_SIZED_INTEGER.size))
        if size != 4:
            raise FormatError("an integer is garbled")
        return int(value)

    def count(self) -> int:
        if (value := self.integer()) < 0:
            raise FormatError("a size is negative")
        return value

    def real(self) -> float:
        if not self.binary:
            return float(_parse_reals([self.token()])[0])
        size = self.take(1)[0]
        if size not in (4, 8):
            raise FormatError("a number is garbled")
        return float(np.frombuffer(self.take(size), f"<f{size}")[0])

    def boolean(self) -> bool:
        return self.take(1) == b"T" if self.binary else self.token() == "T"

    def integers(self) -> list[int]:
        if not self.binary:
            return [parse_integer(word) for word in self._bracketed_words()]
        return [int(value) for value in np.frombuffer(self.take(4 * self.count()), "<i4")]

    def vector(self) -> NDArray[np.float32]:
        return self._binary_array("V", 1) if self.binary else _parse_reals(self._bracketed_words())

    def matrix(self) -> NDArray[np.float32]:
        if self.binary:
            return self._binary_array("M", 2)
        try:
            return np.asarray(decode_matrix(self._bracketed()), np.float32)
        except MatrixError:
            raise FormatError("a matrix is garbled") from None

    def _binary_array(self, kind: str, axes: int) -> NDArray[np.float32]:
        token = self.token()
        if token[0] not in _FLOATS or token[1:] != kind:
            raise FormatError(f"it has {token[:40]!a} in place of an array")
        shape = [self.count() for _ in range(axes)]
        dtype = _FLOATS[token[0]]
        values = np.frombuffer(self.take(int(np.prod(shape, dtype=object)) * dtype.itemsize), dtype)
        return values.reshape(shape).astype(np.float32)

    def _bracketed(self) -> bytes:
        match = _BRACKETED.match(self._content, self.position)
        if match is None:
            raise FormatError("it ends inside an array, or an array is garbled")
        self.position = match.end()
        return match[1]

    def _bracketed_words(self) -> list[str]:
        return self._bracketed()[1:-1].decode("ascii", errors="replace").split()

    def take_until(self, end: bytes) -> bytes:
        """Passes over `end`, and leaves it out."""
        if (found := self._content.find(end, self.position)) < 0:
            raise FormatError("it ends early")
        return self.take(found + len(end) - self.position)[: -len(end)]

    def take(self, size: int) -> bytes:
        if self.position + size > len(self._content):
            raise FormatError("it ends early")
        self.position += size
        return self._content[self.position - size : self.position]


def parse_integer(word: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,9}", word):
        raise FormatError(f"it has {word[:40]!a} in place of an integer")
    return int(word)


def _parse_reals(words: Sequence[str]) -> NDArray[np.float32]:
    try:
        return np.array(words, np.float32)
    except ValueError:
        raise FormatError("a number is garbled") from None


@contextmanager
def reading(path: Path) -> Iterator[Reader]:
    try:
        reader = Reader(path.read_bytes())
    except OSError as error:
        raise InputError(path, None, f"cannot read it: {error.strerror}. Check the path.") from None
    try:
        yield reader
    except FormatError as error:
        problem = f"this is not a whole Kaldi model: at byte {reader.position:,}, {error}. Copy it again."
        raise InputError(path, None, problem) from None


def encode(*items: Any) -> bytes:
    """Kaldi's binary form of tokens, booleans, numbers, lists of integers or pairs, vectors and matrices."""
    return b"".join(map(_encode, items))


def _encode(item: Any) -> bytes:
    if isinstance(item, str):
        return f"{item} ".encode()
    if isinstance(item, bool):
        return b"T" if item else b"F"
    if isinstance(item, int):
        return _SIZED_INTEGER.pack(4, item)
    if isinstance(item, float):
        return struct.pack("<bf", 4, item)
    if isinstance(item, list):
        return _encode(len(item)) + np.array(item, "<i4").tobytes()
    # Imported late, so that only those who write a model for Kaldi come under its licence.
    from kaldiio.matio import write_array

    values, stream = np.ascontiguousarray(item, "<f4"), io.BytesIO()
    # Kaldi refuses a matrix that has columns but no rows.
    write_array(stream, values if values.size else values.reshape([0] * values.ndim))
    return stream.getvalue().removeprefix(BINARY_MARK)


def encode_text(*items: Any) -> bytes:
    """The text form of the same."""
    return "".join(f"{_text(item)} " for item in items).encode() + b"\n"


def _text(item: Any) -> str:
    if isinstance(item, bool):
        return "T" if item else "F"
    if isinstance(item, list):
        return " ".join(["[", *(",".join(map(str, np.ravel(each))) for each in item), "]"])
    if isinstance(item, np.ndarray):
        rows = (" ".join(f"{value:.9g}" for value in row) for row in np.atleast_2d(item).tolist())
        return "[ " + "\n".join(rows) + " ]\n"
    return str(item)
