"""Online natural gradient: Povey, Zhang and Khudanpur, arXiv 1410.7455, appendix C.

`Preconditioner.apply` and `finish_minibatch` are the device's part of a step, and `reestimate` is the host's.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from orchestrator.base.tensors import Array

_SMALLEST_VARIANCE = 1e-10
_SMALLEST_SHARE_OF_LARGEST = 5e-4
_FIRST_PASSES = 3
_WORST_CONDITION = 1e8


class Part(NamedTuple):
    """What `finish_minibatch` needs of one part of a minibatch."""

    norms: Tensor
    """Of the preconditioned rows."""
    along: Tensor
    scatter: Tensor | None


class Preconditioner:
    """Multiplies rows by the inverse of a running, smoothed estimate of their covariance.

    The estimate is `basis.T @ diag(excess) @ basis + floor * I`, with orthonormal rows in `basis`.
    Its tensors keep their addresses for life, so that a CUDA graph can use them.
    """

    def __init__(
        self, dim: int, rank: int, alpha: float, history: float, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.rank = rank = min(rank, dim - 1)
        self._dim, self._alpha, self._history = dim, alpha, history
        self._basis, self._image = torch.zeros(2, rank, dim, device=device)
        # The basis, scaled for the product into it and for the one back.
        self._factors = torch.zeros(2, rank, dim, dtype=dtype, device=device)
        # The scales of those two, the inverse of the first, and the variances.
        self._scales = torch.zeros(4, rank, 1, device=device)
        # For the host: the image's Gram matrix, and the minibatch's energy and rows.
        self._report = torch.zeros(rank * rank + 2, dtype=torch.float64, device=device)
        self._nothing = torch.zeros(1, dtype=dtype, device=device)
        self.reset()

    def reset(self) -> None:
        """The next rows make a new estimate, for which `apply` waits for the device."""
        self._started = False

    def apply(self, rows: Tensor, learns: bool) -> tuple[Tensor, Part]:
        """The preconditioned rows and their norms still lack the factor of `finish_minibatch`."""
        result, along, scatter = rows, self._nothing, None
        if self.rank:
            if not self._started:
                self._start(rows)
            along = rows @ self._factors[0].T
            result = torch.addmm(rows, along, self._factors[1], alpha=-1)
            scatter = _scatter(along, rows) if learns else None
        return result, Part(torch.linalg.vector_norm(result, dim=1), along, scatter)

    def _start(self, rows: Tensor) -> None:
        # Any orthonormal rows do, if no mix of them is constant: a softmax's derivative has no such part.
        rank, columns = self.rank, torch.arange(self._dim, device=rows.device)
        basis = (columns % rank == columns[:rank, None]) * torch.where(columns < rank, 1.1, 1.0)
        torch.div(basis, basis.norm(dim=1, keepdim=True), out=self._basis)
        self._adopt(np.full(rank, _SMALLEST_VARIANCE), _SMALLEST_VARIANCE)
        energy = torch.linalg.vector_norm(rows, dtype=torch.float32).square()
        for _ in range(_FIRST_PASSES):
            self._iterate(len(rows), energy, _scatter(rows @ self._factors[0].T, rows))
            reestimate([self])
        self._started = True

    def _share_of(self, count: float) -> float:
        return min(0.9, 1 - math.exp(-count / self._history))

    def _iterate(self, count: int, energy: Tensor, scatter: Tensor) -> None:
        """One power iteration on the mix of the estimate and this minibatch, times `count / new`."""
        new = self._share_of(count)
        torch.mul(scatter, self._scales[2], out=self._image)
        self._image.addcmul_(self._scales[3], self._basis, value=(1 - new) * count / new)
        exact = self._image.double()
        torch.mm(exact, exact.T, out=self._report[:-2].view(self.rank, self.rank))
        self._report[-2].copy_(energy)
        self._report[-1].fill_(count)

    def _solve(self, report: Tensor) -> None:
        """Makes the image's rows orthonormal. The eigenproblem is too small to gain from the device."""
        energy, count = report[-2:].tolist()
        rank, dim, new = self.rank, self._dim, self._share_of(count)
        squares, rotation = (each.numpy() for each in torch.linalg.eigh(report[:-2].view(rank, rank)))
        squares, least = squares[::-1] * (new / count) ** 2, (self._floor * (1 - new)) ** 2
        variances = np.sqrt(squares.clip(min=least))
        mix = _single((rotation[:, ::-1] * (new / count / variances)).T)
        torch.mm(mix.to(self._image.device, non_blocking=True), self._image, out=self._basis)
        if squares[-1] < max(least, squares[0] / _WORST_CONDITION):
            # On the host too: torch loads CUDA's solvers on first use, which fails in two threads at once.
            self._basis.copy_(torch.linalg.qr(self._basis.cpu().T).Q.T)
        total = new / count * energy + (1 - new) * (dim * self._floor + self._excess.sum())
        floor = (total - variances.sum()) / (dim - rank)
        smallest = max(_SMALLEST_VARIANCE, _SMALLEST_SHARE_OF_LARGEST * variances[0])
        self._adopt((variances - floor).clip(min=smallest), max(floor, smallest))

    def _adopt(self, excess: Array, floor: float) -> None:
        self._excess, self._floor = excess, floor
        smoothed_floor = floor * (1 + self._alpha) + self._alpha * excess.sum() / self._dim
        damping = excess / (excess + smoothed_floor)
        # At this scale, the energy of `along` is that which the rows lose.
        scale = np.sqrt(damping * (2 - damping))
        scales = np.stack([scale, damping / scale, 1 / scale, excess + floor])
        self._scales.copy_(_single(scales[..., None]), non_blocking=True)
        torch.mul(self._basis, self._scales[:2], out=self._factors)


def finish_minibatch(parts: Mapping[Preconditioner, Sequence[Part]]) -> Tensor:
    """For each, the factor that gives the preconditioned rows the Frobenius norm that they came with."""
    tensors = [tensor for own in parts.values() for part in own for tensor in (part.norms, part.along)]
    roots = torch.stack(torch._foreach_norm(tensors, 2, torch.float32))
    energies = roots.square().view(len(parts), -1, 2).sum(1)
    before, after = energies.sum(1), energies[:, 0]
    for (each, own), energy in zip(parts.items(), before, strict=True):
        if scatters := [part.scatter for part in own if part.scatter is not None]:
            each._iterate(sum(len(part.norms) for part in own), energy, sum(scatters[1:], scatters[0]))
    return (before / after.clamp(min=1e-30)).sqrt()


def reestimate(preconditioners: Sequence[Preconditioner]) -> None:
    """Follows a minibatch that they learn from, and waits for the device once for all of them."""
    learners = [each for each in preconditioners if each.rank]
    reports = torch.cat([each._report for each in learners]).cpu()
    for each, report in zip(learners, reports.split([len(each._report) for each in learners]), strict=True):
        if report.isfinite().all():
            each._solve(report)


def _scatter(along: Tensor, rows: Tensor) -> Tensor:
    # These sums would overflow fp16.
    return along.T.float() @ rows.float() if rows.dtype == torch.float16 else along.T @ rows


def _single(array: Array) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array)).float()
