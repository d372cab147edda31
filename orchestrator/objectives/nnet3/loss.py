"""The chain objective as nnet3-chain-train has it, on chunks whose numerators Kaldi has made."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from orchestrator.kaldi.nnet3.acceptors import Acceptor
from orchestrator.runtime.forward_backward import Denominator, Numerators
from orchestrator.runtime.minibatch import Minibatch
from orchestrator.runtime.packing import Graph
from orchestrator.runtime.path_sums import sum_paths

# Scores count as no further from 0 than this, and are pulled back to it.
_LARGEST_SCORE = 30.0
_OUT_OF_RANGE_REGULARIZE = 0.01
_MIXING_FRAMES = 100


class Weighting(NamedTuple):
    denominator: Denominator
    l2_regularize: float
    xent_regularize: float
    apply_deriv_weights: bool


@dataclass(frozen=True)
class ChunkMinibatch(Minibatch):
    """Its chunks have one length, and no labels."""

    weights: Tensor
    frame_weights: Tensor
    log_offsets: Tensor
    """To add to the log-sums of the `Numerators`, which are the next four."""
    pdfs: Tensor
    state_weights: Tensor
    neighbours: Tensor
    arc_weights: Tensor
    weighting: Weighting


def denominator_graph(den: Acceptor, leaky_hmm_coefficient: float) -> Graph:
    """A chunk may end in any state. It starts in, and leaks to, each as often as sentences are there."""
    weights, states = np.exp(-den.costs.astype(np.float64)), len(den.final_costs)
    totals = np.exp(-den.final_costs) + np.bincount(den.sources, weights, states)
    now, shares = np.eye(1, states, den.start)[0], np.zeros(states)
    for _ in range(_MIXING_FRAMES):
        shares += now / _MIXING_FRAMES
        now = np.bincount(den.targets, (now / totals)[den.sources] * weights, states)
        now = now / now.sum()
    leak = leaky_hmm_coefficient * shares
    return Graph.of_arcs(den.sources, den.targets, den.pdfs, weights, shares + leak, np.ones(states), leak)


def _sum_paths(
    outputs: Tensor, minibatch: ChunkMinibatch, pdfs: int, kernel: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probability of the transcripts, and the posteriors of the numerators and of the denominator."""
    graphs = minibatch.pdfs, minibatch.state_weights, minibatch.neighbours, minibatch.arc_weights
    numerators, lengths = Numerators(*graphs).trimmed(len(outputs)), minibatch.output_frames
    denominator = minibatch.weighting.denominator
    if kernel:
        by_frame, both = sum_paths(
            outputs, lengths, [*numerators], [*denominator.packed], pdfs, _LARGEST_SCORE
        )
        log_sums, (posteriors, rivals) = by_frame.sum(1), both.unbind(2)
    else:
        scores = outputs[:, :, :pdfs].clamp(-_LARGEST_SCORE, _LARGEST_SCORE)
        said, posteriors = numerators.sum_paths(scores, lengths)
        anything, rivals = denominator.sum_paths(scores, lengths, minibatch.output_counts)
        log_sums = said - anything
    return ((log_sums + minibatch.log_offsets) * minibatch.weights).sum(), posteriors, rivals


def diagnose(outputs: Tensor, minibatch: ChunkMinibatch, kernel: bool = False) -> Tensor:
    """The sums that Kaldi logs: of the weights, the log-probability, the l2 term and the cross-entropy."""
    pdfs, weights = minibatch.weighting.denominator.num_pdfs, minibatch.weights[:, None, None]
    objective, posteriors, _ = _sum_paths(outputs, minibatch, pdfs, kernel)
    l2 = -0.5 * minibatch.weighting.l2_regularize * (outputs[:, :, :pdfs].square() * weights).sum()
    xent = (outputs[:, :, pdfs:] * posteriors * weights).sum() if outputs.shape[2] > pdfs else l2 * 0
    return torch.stack([weights.sum() * outputs.shape[1], objective, l2, xent])


def chain(outputs: Tensor, minibatch: Minibatch, kernel: bool = False) -> Tensor:
    """The regularisers are in its gradient, but not in its value."""
    objective: Tensor = _Objective.apply(outputs, minibatch, kernel)
    return objective


class _Objective(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, outputs: Tensor, minibatch: ChunkMinibatch, kernel: bool) -> Tensor:
        pdfs = minibatch.weighting.denominator.num_pdfs
        objective, *posteriors = _sum_paths(outputs, minibatch, pdfs, kernel)
        context.save_for_backward(outputs, *posteriors)
        context.minibatch = minibatch
        return objective

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (outputs, posteriors, rivals), minibatch = context.saved_tensors, context.minibatch
        weighting, pdfs = minibatch.weighting, posteriors.shape[2]
        frames = upstream.view(1, 1, 1)
        if weighting.apply_deriv_weights:
            frames = frames * minibatch.frame_weights[:, : outputs.shape[1], None]
        weights, gradient = frames * minibatch.weights[:, None, None], torch.empty_like(outputs)
        scores, own = outputs[:, :, :pdfs], torch.sub(posteriors, rivals, out=gradient[:, :, :pdfs])
        if weighting.l2_regularize:
            own.sub_(scores, alpha=weighting.l2_regularize)
        excess = torch.nn.functional.softshrink(scores, _LARGEST_SCORE)
        own.mul_(weights).addcmul_(excess, frames, value=-_OUT_OF_RANGE_REGULARIZE)
        if outputs.shape[2] > pdfs:
            torch.mul(posteriors, weights * weighting.xent_regularize, out=gradient[:, :, pdfs:])
        return gradient, None, None
