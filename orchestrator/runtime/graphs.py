"""CUDA graphs, and the buckets of padded minibatches that they read."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from orchestrator.runtime.compiling import TURN

MOST_BUCKETS = 64
# A bucket serves a minibatch if its features hold at most this many times as much.
_MOST_PADDING = 1.2
# The room that a new bucket leaves: little for frames, which cost time, and more for labels and graphs.
_FRAME_ROOM, _OTHER_ROOM = 1.06, 1.5
_MULTIPLE = 16


@dataclass
class Bucket:
    tensors: dict[str, Tensor]
    graphs: dict[Hashable, Callable[[], None] | None] = field(default_factory=dict)
    """By the kind of step. None if one has run, and so set its kernels up for a capture."""

    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        if padded := [own for name, own in self.tensors.items() if own.shape != tensors[name].shape]:
            torch._foreach_zero_(padded)
        for name, own in self.tensors.items():
            own[tuple(map(slice, tensors[name].shape))].copy_(tensors[name])


class Buckets:
    """A minibatch's tensors have the utterance first, and one of them is `features`."""

    def __init__(self, *, pad: bool, pad_features: bool = True) -> None:
        """Without `pad_features`, no utterance or frame is added, and only the other tensors get wider."""
        self._pad, self._pad_features = pad, pad and pad_features
        self._buckets: list[Bucket] = []
        self._memory: dict[str, Tensor] = {}
        self._largest: dict[str, list[int]] = {}

    def __len__(self) -> int:
        return len(self._buckets)

    def holding(self, tensors: Mapping[str, Tensor]) -> Bucket | None:
        """The smallest that serves, filled with them. None if there are too many buckets for another."""
        # The dimensions between the first and the last are small, and most of them never vary.
        for name, each in tensors.items():
            inner = each.shape[1:-1]
            self._largest[name] = list(map(max, inner, self._largest.get(name, inner)))
        bucket = next((each for each in self._buckets if self._serves(each, tensors)), None)
        if bucket is None:
            if len(self) == MOST_BUCKETS:
                return None
            bucket = Bucket({name: self._place(name, each) for name, each in tensors.items()})
            self._buckets = sorted([*self._buckets, bucket], key=lambda b: b.tensors["features"].numel())
        bucket.fill(tensors)
        return bucket

    def _serves(self, bucket: Bucket, tensors: Mapping[str, Tensor]) -> bool:
        if not self._pad_features and bucket.tensors["features"].shape != tensors["features"].shape:
            return False
        most = tensors["features"].numel() * _MOST_PADDING
        new = math.prod(self._shape("features", tensors["features"]))
        return bucket.tensors["features"].numel() <= max(most, new) and all(
            size <= room
            for name, own in bucket.tensors.items()
            for size, room in zip(tensors[name].shape, own.shape, strict=True)
        )

    def _shape(self, name: str, tensor: Tensor) -> list[int]:
        if not (self._pad_features if name == "features" else self._pad):
            return list(tensor.shape)
        rows, *rest = tensor.shape
        if name == "features":
            rest[0] = _rounded(rest[0] * _FRAME_ROOM)
        elif rest:
            rest = [*self._largest[name], _rounded(rest[-1] * _OTHER_ROOM)]
        return [rows + rows // _MULTIPLE * self._pad_features, *rest]

    def _place(self, name: str, tensor: Tensor) -> Tensor:
        """One step runs at a time, so the buckets share their memory."""
        shape = self._shape(name, tensor)
        size = math.prod(shape)
        if name not in self._memory or len(self._memory[name]) < size:
            self._memory[name] = tensor.new_empty(2 * size)
        return self._memory[name][:size].view(shape)


def _rounded(size: float) -> int:
    return math.ceil(size / _MULTIPLE) * _MULTIPLE


class Graphs:
    """They run one at a time and keep no result of their own, so they share their memory."""

    def __init__(self) -> None:
        self._pool: Any = None
        self._launches: list[Callable[[], None]] = []
        self._spans: list[tuple[torch.Event, torch.Event]] = []

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Records the kernels, and runs none of them. They must have run before, on the same shapes."""
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would first wait for the whole card, and empty its caches.
        with TURN:
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                launch()
            finally:
                graph.capture_end()
        self._pool = graph.pool()
        # A graph knows only the addresses of the tensors that `launch` holds.
        self._launches.append(launch)
        return graph.replay

    def time(self, launch: Callable[[], None]) -> None:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        launch()
        end.record()
        self._spans.append((start, end))

    def take_seconds(self) -> float:
        """How long the device took for what was timed since the last call. It waits for that work."""
        spans, self._spans = self._spans, []
        if spans:
            spans[-1][1].synchronize()
        return float(sum(start.elapsed_time(end) for start, end in spans)) / 1000
