"""Arrays with a row for each utterance, read from their file as needed, so that memory does not grow."""

import math
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.errors import DamagedFileError

# A column of up to this size is kept in memory, and a larger one is scanned in blocks of it.
BLOCK_BYTES = 1 << 20
# Rows that are this near to each other are cheaper to read together.
_NEAR_BYTES = 1 << 14


class OpenFile:
    """Threads may share it. Unlike a mapping, it neither grows with what is read nor dies of SIGBUS."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self._descriptor, size, offset)
        # Linux gives at most 2 GB at once.
        while len(data) < size and (more := os.pread(self._descriptor, size - len(data), offset + len(data))):
            data += more
        if len(data) < size:
            raise DamagedFileError(self._path, "it is cut short or overwritten")
        return data


class Column:
    """`read` gives so many bytes from an offset."""

    def __init__(
        self, read: Callable[[int, int], bytes], offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]
    ) -> None:
        self.dtype, self.shape = dtype, shape
        self._read, self._offset = read, offset
        self._row_bytes = dtype.itemsize * math.prod(shape[1:])
        self._held: NDArray[Any] | None = None
        if len(self) * self._row_bytes <= BLOCK_BYTES:
            self._held = self.whole()

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, row: int) -> Any:
        if self._held is not None:
            return self._held[row]
        row = range(len(self))[row]
        return self.between(row, row + 1)[0]

    def between(self, start: int, end: int) -> NDArray[Any]:
        if self._held is not None:
            return self._held[start:end]
        data = self._read(self._offset + start * self._row_bytes, (end - start) * self._row_bytes)
        return np.ndarray((end - start, *self.shape[1:]), self.dtype, data)

    def whole(self) -> NDArray[Any]:
        return self.between(0, len(self))

    def blocks(self) -> Iterator[NDArray[Any]]:
        step = self._rows_in(BLOCK_BYTES)
        return (self.between(start, min(start + step, len(self))) for start in range(0, len(self), step))

    def take(self, rows: NDArray[Any]) -> NDArray[Any]:
        """The `rows` are in rising order."""
        runs = np.split(rows, np.flatnonzero(np.diff(rows // self._rows_in(_NEAR_BYTES))) + 1)
        return self._join(
            self.between(int(run[0]), int(run[-1]) + 1)[run - run[0]] for run in runs if len(run)
        )

    def spans(self, starts: NDArray[Any], ends: NDArray[Any]) -> NDArray[Any]:
        """The rows from each start to its end."""
        return self._join(map(self.between, starts.tolist(), ends.tolist()))

    def _join(self, parts: Iterable[NDArray[Any]]) -> NDArray[Any]:
        return np.concatenate([self.between(0, 0), *parts])

    def _rows_in(self, size: int) -> int:
        return max(1, size // max(1, self._row_bytes))
