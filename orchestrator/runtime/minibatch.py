"""Reads examples into padded tensors, ahead of the device that needs them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from orchestrator.base.tensors import Array
from orchestrator.runtime.device import Device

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

    @property
    def is_replayable(self) -> bool:
        """Whether its step launches what any other does."""
        return True

    def after_random_start(self, steps: int) -> Self:
        """As it is trained on, so many steps after the network had random weights."""
        return self

    def tensors(self) -> dict[str, Tensor]:
        return {name: field for name, field in vars(self).items() if isinstance(field, Tensor)}

    def to(self, device: Device) -> Self:
        moved: dict[str, Any] = {name: device.put(tensor) for name, tensor in self.tensors().items()}
        return replace(self, **moved)

    def split(self, parts: int) -> Iterator[Self]:
        return self.in_parts_of(-(-len(self.frame_counts) // parts))

    def in_parts_of(self, size: int) -> Iterator[Self]:
        for start in range(0, len(self.frame_counts), size):
            yield self._rows(slice(start, start + size))

    def _rows(self, rows: slice) -> Self:
        own: dict[str, Any] = {
            name: field[rows] for name, field in vars(self).items() if isinstance(field, Tensor | list)
        }
        return replace(self, **own)


def host_buffer(shape: tuple[int, ...], device: Device) -> Tensor:
    """Floats to fill, which `device.put` sends without the copy that `device.stage` makes."""
    return torch.empty(shape, dtype=torch.float32, pin_memory=device.torch.type == "cuda")


def collate(
    matrices: Sequence[Array],
    labels: Sequence[Array],
    subsampling: int,
    device: Device,
    margins: tuple[int, int] = (0, 0),
) -> Minibatch:
    def copy(number: int, out: Array) -> None:
        out[:] = matrices[number]

    shape = list(map(len, matrices)), matrices[0].shape[1]
    return read_minibatch(copy, *shape, labels, subsampling, device, margins)


def read_minibatch(
    read_into: Callable[[int, Array], None],
    frames: Sequence[int],
    dim: int,
    labels: Sequence[Array],
    subsampling: int,
    device: Device,
    margins: tuple[int, int],
) -> Minibatch:
    """`read_into` puts the minibatch's nth utterance straight into the memory that the device copies from.

    An utterance's first and last frames are repeated to fill the `margins`, as Kaldi does.
    """
    (left, right), multiple = margins, subsampling * _OUTPUT_FRAME_MULTIPLE
    length = left + -(-max(1, *frames) // multiple) * multiple + right
    features = host_buffer((len(frames), length, dim), device)
    for number, (row, count) in enumerate(zip(features.numpy(), frames, strict=True)):
        end = left + count
        read_into(number, row[left:end])
        if count and any(margins):
            # The right margin counts from the end of the last output's frames.
            last, end = row[end - 1], end + -count % subsampling
            row[:left], row[left + count : end + right] = row[left], last
        row[end + right if count else 0 :] = 0
    padded_labels = np.zeros((len(labels), max(1, *map(len, labels))), np.int64)
    for row, sequence in zip(padded_labels, labels, strict=True):
        row[: len(sequence)] = sequence
    output_counts = [-(-count // subsampling) for count in frames]
    return Minibatch(
        features=features,
        output_frames=device.stage(np.array(output_counts)),
        labels=device.stage(padded_labels),
        frame_counts=[left + count + right for count in frames],
        output_counts=output_counts,
        label_counts=[len(sequence) for sequence in labels],
    )


_Request = TypeVar("_Request")
_Read = TypeVar("_Read", bound=Minibatch)


def read_ahead(
    reader: ThreadPoolExecutor,
    read: Callable[[_Request], _Read],
    requests: Iterable[_Request],
    threads: int = 1,
) -> Iterator[_Read]:
    """Reading starts at once, so the first minibatches are made while the caller gets ready for them."""
    futures = (reader.submit(read, request) for request in requests)
    pending = deque(islice(futures, _READ_AHEAD + threads - 1))

    def results() -> Iterator[_Read]:
        while pending:
            pending.extend(islice(futures, 1))
            yield pending.popleft().result()

    return results()
