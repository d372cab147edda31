"""Reads examples into padded tensors, ahead of the device that needs them."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np
from torch import Tensor

from orchestrator.tensors import Array
from orchestrator.train.device import Device

# Fewer distinct shapes mean fewer kernels to set up and to cache.
_OUTPUT_FRAME_MULTIPLE = 4
_READ_AHEAD = 3


@dataclass(frozen=True)
class Minibatch:
    """A subclass only adds fields. Tensors and lists have a row for each utterance; all else is shared."""

    features: Tensor
    """[utterance, frame, dim]"""
    output_frames: Tensor
    labels: Tensor
    """[utterance, label]"""
    frame_counts: list[int]
    output_counts: list[int]
    label_counts: list[int]

    def tensors(self) -> dict[str, Tensor]:
        return {name: field for name, field in vars(self).items() if isinstance(field, Tensor)}

    def to(self, device: Device) -> Self:
        moved: dict[str, Any] = {name: device.put(tensor) for name, tensor in self.tensors().items()}
        return replace(self, **moved)

    def split(self, parts: int) -> Iterator[Self]:
        size = -(-len(self.frame_counts) // parts)
        for start in range(0, len(self.frame_counts), size):
            yield self._rows(slice(start, start + size))

    def _rows(self, rows: slice) -> Self:
        own: dict[str, Any] = {
            name: field[rows]
            for name, field in vars(self).items()
            if isinstance(field, Tensor | list) or name == "supervision"
        }
        return replace(self, **own)


def collate(
    matrices: Sequence[Array],
    labels: Sequence[Array],
    subsampling: int,
    device: Device,
    margins: tuple[int, int] = (0, 0),
) -> Minibatch:
    """An utterance's first and last frames are repeated to fill the `margins`, as Kaldi does."""
    output_counts = [-(-len(matrix) // subsampling) for matrix in matrices]
    if any(margins):
        matrices = [np.pad(each, (margins, (0, 0)), "edge" if len(each) else "constant") for each in matrices]
    return Minibatch(
        features=device.stage(_pad(matrices, subsampling * _OUTPUT_FRAME_MULTIPLE, np.float32, sum(margins))),
        output_frames=device.stage(np.array(output_counts)),
        labels=device.stage(_pad(labels, 1, np.int64)),
        frame_counts=[len(matrix) for matrix in matrices],
        output_counts=output_counts,
        label_counts=[len(sequence) for sequence in labels],
    )


def _pad(arrays: Sequence[Array], multiple: int, dtype: type, margin: int = 0) -> Array:
    length = -(-max(1, max(map(len, arrays)) - margin) // multiple) * multiple + margin
    padded: Array = np.zeros((len(arrays), length, *arrays[0].shape[1:]), dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)] = array
    return padded


_Request = TypeVar("_Request")


def read_ahead(
    reader: ThreadPoolExecutor,
    read: Callable[[_Request], Minibatch],
    requests: Sequence[_Request],
    threads: int = 1,
) -> Iterator[Minibatch]:
    pending: deque[Future[Minibatch]] = deque()
    for request in requests:
        pending.append(reader.submit(read, request))
        if len(pending) >= _READ_AHEAD + threads:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
