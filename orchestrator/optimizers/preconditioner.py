"""Online natural gradient: Povey, Zhang and Khudanpur, arXiv 1410.7455, appendix C.

The device's part of a step is either `apply` and `finish_minibatch`, which precondition the rows themselves,
or `observe` and `precondition`, for a product of the rows. `reestimate` is the host's part.
"""

import math
from collections.abc import Callable, Mapping, Sequence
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


class Rows(NamedTuple):
    """What `precondition` needs of one part of a minibatch."""

    number: int
    energies: Tensor
    """Of the rows, and that which preconditioning takes from them."""
    scatter: Tensor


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
        self._restoring = torch.ones((), device=device)
        self.reset()

    def reset(self) -> None:
        """The next rows make a new estimate, for which `apply` waits for the device."""
        self._started = False

    def apply(self, rows: Tensor, learns: bool) -> tuple[Tensor, Part]:
        """The preconditioned rows and their norms still lack the factor of `finish_minibatch`."""
        result, along, scatter = rows, self._nothing, None
        if self.rank:
            if not self._started:
                energy = torch.linalg.vector_norm(rows, dtype=torch.float32).square()
                self._start(
                    len(rows), energy, lambda: _scatter(rows @ self._factors[0].T, rows), _FIRST_PASSES
                )
            along = rows @ self._factors[0].T
            result = torch.addmm(rows, along, self._factors[1], alpha=-1)
            scatter = _scatter(along, rows) if learns else None
        return result, Part(torch.linalg.vector_norm(result, dim=1), along, scatter)

    def observe(self, pieces: Sequence[Tensor], ones: bool = False) -> Rows:
        """Rows to learn from: the `pieces` side by side, and perhaps a column of ones. None is copied."""
        count, first = len(pieces[0]), pieces[0]
        energy = torch.stack(list(map(_energy, pieces))).sum() + count * ones

        def project() -> tuple[Tensor, Tensor]:
            widths = [*(piece.shape[1] for piece in pieces), int(ones)]
            *factors, last = self._factors[0].to(first.dtype).T.split(widths)
            along = torch.addmm(last, first, factors[0]) if ones else first @ factors[0]
            for piece, factor in zip(pieces[1:], factors[1:], strict=True):
                along.addmm_(piece, factor)
            constant = [along.sum(0, dtype=torch.float32)[:, None]] if ones else []
            return along, torch.cat([_scatter(along, piece).float() for piece in pieces] + constant, 1)

        if not self._started:
            self._start(count, energy, lambda: project()[1], _FIRST_PASSES if count > self.rank else 1)
        along, scatter = project()
        return Rows(count, torch.stack([energy, _energy(along)]), scatter)

    def precondition(self, product: Tensor, parts: Sequence[Rows]) -> Tensor:
        """Some matrix times a minibatch's rows, as if those had been preconditioned.

        Without `parts`, the factor that restores the rows' norm is that of the last minibatch that had some.
        """
        if parts:
            before, lost = torch.stack([part.energies for part in parts]).sum(0)
            scatter = torch.stack([part.scatter for part in parts]).sum(0)
            self._iterate(sum(part.number for part in parts), before, scatter)
            # No direction is damped to less than this, whatever rounding makes of the difference.
            least = before * (self._alpha / (self._dim + self._alpha)) ** 2 + 1e-30
            restoring = (before / torch.maximum(before - lost, least)).sqrt()
            self._restoring.copy_(restoring.where(restoring > 0, 1).nan_to_num(1, 1))
        result = torch.addmm(product, product @ self._factors[0].T, self._factors[1], alpha=-1)
        return result.mul_(self._restoring)

    def _start(self, count: int, energy: Tensor, scatter: Callable[[], Tensor], passes: int) -> None:
        # Any orthonormal rows do, if no mix of them is constant: a softmax's derivative has no such part.
        rank, columns = self.rank, torch.arange(self._dim, device=energy.device)
        basis = (columns % rank == columns[:rank, None]) * torch.where(columns < rank, 1.1, 1.0)
        torch.div(basis, basis.norm(dim=1, keepdim=True), out=self._basis)
        self._adopt(np.full(rank, _SMALLEST_VARIANCE), _SMALLEST_VARIANCE)
        for _ in range(passes):
            self._iterate(count, energy, scatter())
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


def _energy(rows: Tensor) -> Tensor:
    # On a CPU, only a norm along the rows is vectorised for 16 bits.
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1)
    return norms.float().square().sum()


def _scatter(along: Tensor, rows: Tensor) -> Tensor:
    # These sums would overflow fp16.
    return along.T.float() @ rows.float() if rows.dtype == torch.float16 else along.T @ rows


def _single(array: Array) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array)).float()
