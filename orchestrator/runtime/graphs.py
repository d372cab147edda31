"""CUDA graphs: work that the host launches once, and then replays with one call."""

from collections.abc import Callable
from typing import Any

import torch

from orchestrator.runtime.compiling import TURN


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
