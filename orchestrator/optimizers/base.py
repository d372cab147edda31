"""What a job needs of an optimiser."""

from collections.abc import Hashable
from typing import Protocol

import torch
from torch import Tensor


class JobOptimizer(Protocol):
    state: dict[str, Tensor]
    """It is stored with the weights, and merged like them."""
    steps: int

    def start_job(self, steps: int, rate: float, dtype: torch.dtype, /) -> None: ...

    def backward(self, objective: Tensor, frames: Tensor) -> None:
        """Takes the summed objective of one part of a minibatch, which has `frames` outputs in all."""

    def begin_step(self) -> Hashable | None:
        """The host's part before a step: counts it, and writes what varies into tensors.

        Steps that return the same value launch the same kernels, so one CUDA graph serves them all. With
        None, this step cannot be replayed.
        """

    def step(self) -> None:
        """With `backward`, the device's part. It changes tensors only in place, and reads none back."""

    def end_step(self) -> None:
        """The host's part after a step. It may read what `step` left in tensors that keep their place."""
