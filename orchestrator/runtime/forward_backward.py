"""Sums over the paths of graphs in torch, for a minibatch at once. Nothing reads a value from the device.

Each pass takes scores [utterance, frame, pdf], and gives each utterance's log-sum, and its derivative: the
posterior of each pdf in each frame. A CPU hands the work to `c_sums` where it can.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from orchestrator.base.tensors import Array
from orchestrator.runtime import c_sums
from orchestrator.runtime.device import Device
from orchestrator.runtime.packing import FINAL, INITIAL, LEAK, LOOP, Graph, pack_denominator

# Finite, so that the difference of two is a number.
_IMPOSSIBLE = -1e30
# A term this far below a sum's largest adds nothing to it, and would take exp's slow path.
_NEGLIGIBLE = -50.0
_FRAMES_BETWEEN_SHIFTS = 8
_PDFS_PER_STATE = 2


class _SparseMatrix(NamedTuple):
    """By rows. `embedding_bag` multiplies it faster than torch.sparse does, and sums in a fixed order."""

    row_starts: Tensor
    """With the end of the last."""
    columns: Tensor
    values: Tensor

    @classmethod
    def of(cls, rows: Array, columns: Array, values: Array, height: int, device: Device) -> Self:
        order = np.argsort(rows, kind="stable")
        starts = np.searchsorted(rows[order], np.arange(height + 1))
        parts = starts, columns[order].astype(np.int64), values[order]
        return cls(*(device.put(device.stage(part)) for part in parts))

    def times(self, dense: Tensor) -> Tensor:
        return functional.embedding_bag(
            self.columns, dense, self.row_starts[:-1], mode="sum", per_sample_weights=self.values
        )


class PackedDenominator(NamedTuple):
    """As the kernel reads it. Its rows are the states, and then the bundles of arcs that are summed first."""

    pdfs: Tensor
    """[entering or looping, state]"""
    state_weights: Tensor
    """[initial, final, loop or leak, state]"""
    neighbours: Tensor
    """[direction, arc, row]"""
    arc_weights: Tensor
    levels: Tensor
    """[direction, level]: where the states end, and then each level of bundles, which reads those before."""

    @classmethod
    def of(cls, graph: Graph, device: Device) -> Self:
        return cls(*(device.put(device.stage(part)) for part in pack_denominator(graph)))


class Denominator:
    """One graph for all utterances. It sums probabilities, scaled to 1 in each frame.

    After each frame, a path may leak to any state, with the weight that the graph has for it. That keeps
    every state's probability within the range of a float, however long the utterance.
    """

    def __init__(self, graph: Graph, num_pdfs: int, device: Device, dtype: type = np.float32) -> None:
        states, pdfs, (targets, sources) = graph.pdfs.shape[1], graph.pdfs.ravel(), graph.arcs
        weights: Array = graph.arc_weights.astype(dtype)
        self._into = _SparseMatrix.of(targets, sources, weights, states, device)
        self._out_of = _SparseMatrix.of(sources, targets, weights, states, device)
        self._by_pdf = _SparseMatrix.of(
            pdfs, np.arange(len(pdfs)), np.ones_like(pdfs, dtype), num_pdfs, device
        )
        self._pdfs = device.put(device.stage(pdfs.astype(np.int64)))
        self._state_weights = device.put(device.stage(graph.state_weights.astype(dtype)))
        self._initial, self._final, self._loop, self._leak = self._state_weights[..., None]
        self.num_pdfs = num_pdfs
        self.packed = PackedDenominator.of(graph, device)

    def sum_paths(self, scores: Tensor, lengths: Tensor, counts: Sequence[int]) -> tuple[Tensor, Tensor]:
        """`counts` are the `lengths`, on the host."""
        if c_sums.serves(scores):
            graph = self._pdfs, self._state_weights, *self._into, *self._out_of
            return c_sums.sum_denominator(scores, counts[: len(scores)], graph)
        likelihoods = scores.permute(1, 2, 0).contiguous().exp()  # [frame, pdf, utterance]
        frames, _, utterances = likelihoods.shape
        # The paths that enter each state in a frame, and those that stay in it.
        terms = scores.new_empty(frames, _PDFS_PER_STATE, len(self._leak), utterances)
        flat, entered, stayed = terms.flatten(1, 2).unbind(), terms[:, 0].unbind(), terms[:, 1].unbind()
        totals = scores.new_empty(frames, utterances)
        alpha = self._initial
        for time, (likelihood, total) in enumerate(zip(likelihoods, totals, strict=True)):
            torch.index_select(likelihood, 0, self._pdfs, out=flat[time])
            alpha = entered[time].mul_(self._into.times(alpha)) + stayed[time].mul_(alpha * self._loop)
            alpha = torch.addcdiv(self._leak, alpha, torch.sum(alpha, 0, out=total))

        last = terms.gather(0, (lengths - 1).expand(1, *terms.shape[1:]))[0].sum(0)
        ending = ((last / last.sum(0) + self._leak) * self._final).sum(0)
        remaining = lengths - 1 - torch.arange(frames, device=lengths.device)[:, None]
        log_sums = (totals.log() * (remaining >= 0)).sum(0) + ending.log()

        ends, last_frames = (remaining == 0) / ending, {count - 1 for count in counts}
        likelihoods /= totals[:, None]
        beta, leak, both = torch.zeros_like(alpha), self._leak.T, torch.empty_like(flat[0])
        entering, staying = both.chunk(_PDFS_PER_STATE)
        posteriors = []
        for time in reversed(range(frames)):
            if time in last_frames:
                beta.addcmul_(self._final, ends[time])
            beta += leak @ beta
            entered[time].mul_(beta)
            stayed[time].mul_(beta)
            posteriors.append(self._by_pdf.times(flat[time]))
            torch.index_select(likelihoods[time], 0, self._pdfs, out=both)
            beta = self._out_of.times(entering.mul_(beta)).addcmul_(staying.mul_(self._loop), beta)
        return log_sums, (torch.stack(posteriors[::-1]) / totals[:, None]).permute(2, 0, 1)


class Numerators(NamedTuple):
    """A `Graph` for each utterance, padded with zeros, as the kernel reads them too.

    It sums logarithms: with no leak, the paths that matter can trail by far. One loop runs from the start of
    each utterance and from its end, which halves the calls into torch.
    """

    pdfs: Tensor
    """[utterance, entering or looping, state]"""
    state_weights: Tensor
    """[utterance, initial, final or loop, state]"""
    neighbours: Tensor
    """[utterance, direction, arc, state]: the sources of a state's arcs, then the targets."""
    arc_weights: Tensor

    def trimmed(self, utterances: int) -> "Numerators":
        """The first so many, without the padding that only some of the tensors have."""
        states = min(tensor.shape[-1] for tensor in self)
        arcs = min(self.neighbours.shape[2], self.arc_weights.shape[2])
        return Numerators(
            self.pdfs[:utterances, :2, :states],
            self.state_weights[:utterances, :LEAK, :states],
            self.neighbours[:utterances, :2, :arcs, :states],
            self.arc_weights[:utterances, :2, :arcs, :states],
        )

    def sum_paths(self, scores: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        if not c_sums.serves(scores):
            return self._sum_logarithms(scores, lengths)
        log_sums, posteriors = c_sums.sum_numerators(scores, lengths, self)
        if (lost := log_sums.isnan()).any():
            rest = Numerators(*(tensor[lost] for tensor in self))
            log_sums[lost], posteriors[lost] = rest._sum_logarithms(scores[lost], lengths[lost])
        return log_sums, posteriors

    def _sum_logarithms(self, scores: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        utterances, frames, _ = scores.shape
        times = torch.arange(frames, device=lengths.device)[:, None]
        spoken, rows = times < lengths, torch.arange(utterances, device=lengths.device)
        mirrored = torch.where(spoken, lengths - 1 - times, times), rows
        pdfs = self.pdfs.flatten(1).long().expand(frames, -1, -1)
        # [frame, utterance, entering or looping, state]
        emitted = scores.transpose(0, 1).gather(2, pdfs).unflatten(2, (_PDFS_PER_STATE, -1))
        state_weights = _log(self.state_weights)
        emitted[:, :, 1] += state_weights[:, LOOP]
        alphas, betas, shifts = self._recurse(
            emitted, emitted[mirrored], state_weights[:, INITIAL : FINAL + 1]
        )

        log_sums = (alphas[lengths - 1, rows] + state_weights[:, None, FINAL]).logsumexp((1, 2))
        log_sums += (shifts * (times < lengths - 1)).sum(0)
        shares = _relative_exp(alphas.add_(betas[mirrored][:, :, None]).flatten(2), 2)[0]
        shares *= spoken[..., None] / shares.sum(2, keepdim=True)
        posteriors = scores.new_zeros(frames, utterances, scores.shape[2]).scatter_add_(2, pdfs, shares)
        return log_sums, posteriors.transpose(0, 1)

    def _recurse(self, emitted: Tensor, mirrored: Tensor, ends: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The paths up to each pdf of a state; those after a state, last frame first; the former's shifts.

        Forward, an arc reads its target's first pdf after it is taken, and backward before.
        """
        frames, utterances, _, states = emitted.shape
        after_arc = torch.stack([emitted[:, :, 0], torch.zeros_like(emitted[:, :, 0])], 2)
        before_arc = torch.stack([torch.zeros_like(emitted[:, :, 0]), mirrored[:, :, 0]], 2)
        stayed = torch.stack([emitted[:, :, 1], mirrored[:, :, 1]], 2)
        neighbours, weights = self.neighbours.flatten(2).long(), _log(self.arc_weights)
        shifts = emitted.new_zeros(frames, utterances, 2, 1)
        values = emitted.new_empty(frames + 1, utterances, 2, states)
        value = values[0].copy_(ends)
        steps = zip(before_arc, after_arc, stayed, values[1:], strict=True)
        for time, (before, after, stay, following) in enumerate(steps):
            arriving = before.add_(value).gather(2, neighbours).view_as(weights).add_(weights)
            shares, largest = _relative_exp(arriving, 2)
            entering = shares.sum(2).log_().add_(largest.squeeze(2))
            value = torch.logaddexp(after.add_(entering), stay.add_(value), out=following)
            if time % _FRAMES_BETWEEN_SHIFTS == 0:
                value -= torch.amax(value, 2, keepdim=True, out=shifts[time])
        return torch.stack([after_arc[:, :, 0], stayed[:, :, 0]], 2), values[:-1, :, 1], shifts[:, :, 0, 0]


def _log(weights: Tensor) -> Tensor:
    return weights.log().clamp_(min=_IMPOSSIBLE)


def _relative_exp(logarithms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """In place: their exponentials as shares of the largest, and that one."""
    largest = logarithms.amax(dim, keepdim=True)
    return logarithms.sub_(largest).clamp_(min=_NEGLIGIBLE).exp_(), largest
