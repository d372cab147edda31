"""Lattice-free MMI (Povey et al., 2016), from a flat start (Hadian et al., 2018).

The network has two outputs for each pdf: the first half is the chain's, and the second is trained by
cross-entropy against the numerator's posteriors.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from orchestrator.runtime.forward_backward import Denominator, Numerators
from orchestrator.runtime.minibatch import Minibatch
from orchestrator.runtime.path_sums import chain_gradient, sum_paths

# As in Kaldi: the exponential of such a score, and products of a few, fit a float.
_LARGEST_SCORE = 30.0
# An utterance is annealed for one step for every so many outputs, as a longer one has more wrong alignments.
_FRAMES_PER_STEP = 6


@dataclass(frozen=True)
class ChainMinibatch(Minibatch):
    """Its own tensors are those of `Numerators`. Their states vary, and the arcs of a state."""

    pdfs: Tensor
    state_weights: Tensor
    neighbours: Tensor
    arc_weights: Tensor
    denominator: Denominator
    l2_regularize: float
    xent_regularize: float
    annealed_step: int | None = None
    """The first steps align by flattened scores. Else silence can take the speech, and never give it back."""

    @property
    def is_replayable(self) -> bool:
        return self.annealed_step is None

    def after_random_start(self, steps: int) -> Self:
        is_early = steps * _FRAMES_PER_STEP < max(self.output_counts)
        return replace(self, annealed_step=steps) if is_early else self

    def flattened(self, scores: Tensor) -> Tensor:
        """They rise from 0, which gives every alignment its weight in the graph, to the whole scores."""
        assert self.annealed_step is not None
        lengths = self.output_frames[: len(scores), None, None].clamp(min=1)
        return scores * (self.annealed_step * _FRAMES_PER_STEP / lengths).clamp(max=1)

    def numerators(self, utterances: int) -> Numerators:
        padded = Numerators(self.pdfs, self.state_weights, self.neighbours, self.arc_weights)
        return padded.trimmed(utterances)


def chain_scores(logits: Tensor, xent_weight: float = 0.0) -> Tensor:
    """Log-likelihoods of the pdfs. For the decoder, some of their log-posteriors may be added."""
    chain, xent = logits.chunk(2, 2)
    scores = chain.clamp(-_LARGEST_SCORE, _LARGEST_SCORE)
    return scores + xent_weight * xent.log_softmax(2) if xent_weight else scores


def lfmmi(logits: Tensor, minibatch: Minibatch) -> Tensor:
    """The regularisers are in its gradient, but not in its value, as in Kaldi's logs."""
    objective, regularisers = chain_terms(logits.float(), minibatch)
    return objective + (regularisers - regularisers.detach())


def chain_terms(logits: Tensor, minibatch: Minibatch) -> tuple[Tensor, Tensor]:
    """The log-probability of the transcripts, and the sum of the regularisers."""
    assert isinstance(minibatch, ChainMinibatch)
    counts = [count for count in minibatch.output_counts if count]
    logits, lengths = logits[: len(counts), : max(counts)], minibatch.output_frames[: len(counts)]
    objective, posteriors = _LogProbability.apply(chain_scores(logits), lengths, minibatch)
    chain, xent = logits.chunk(2, 2)
    spoken = torch.arange(logits.shape[1], device=logits.device) < lengths[:, None]
    regularisers = -0.5 * minibatch.l2_regularize * (chain.square().sum(2) * spoken).sum()
    if minibatch.xent_regularize:
        regularisers = regularisers + minibatch.xent_regularize * (posteriors * xent.log_softmax(2)).sum()
    return objective, regularisers


class _LogProbability(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, scores: Tensor, lengths: Tensor, minibatch: ChainMinibatch
    ) -> tuple[Tensor, Tensor]:
        numerators = minibatch.numerators(len(scores))
        said, posteriors = numerators.sum_paths(scores, lengths)
        if minibatch.annealed_step is not None:
            posteriors = numerators.sum_paths(minibatch.flattened(scores), lengths)[1]
        anything, rivals = minibatch.denominator.sum_paths(scores, lengths, minibatch.output_counts)
        context.save_for_backward(posteriors - rivals)
        context.mark_non_differentiable(posteriors)
        return (said - anything).sum(), posteriors

    @staticmethod
    def backward(context: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        return gradient * context.saved_tensors[0], None, None


def kernel_lfmmi(logits: Tensor, minibatch: Minibatch) -> Tensor:
    """`lfmmi` in five launches, its gradient included."""
    objective: Tensor = _KernelObjective.apply(logits, minibatch)
    return objective


class _KernelObjective(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, minibatch: ChainMinibatch) -> Tensor:
        lengths, sizes = minibatch.output_frames, (logits.shape[2] // 2, _LARGEST_SCORE)
        graphs = list(minibatch.numerators(len(logits))), list(minibatch.denominator.packed)
        log_sums: Tensor
        log_sums, posteriors = sum_paths(logits, lengths, *graphs, *sizes)
        if minibatch.annealed_step is not None:
            flat = minibatch.flattened(chain_scores(logits.float()))
            posteriors[:, :, :1] = sum_paths(flat, lengths, graphs[0], [], *sizes)[1]
        context.save_for_backward(logits, posteriors, lengths)
        context.regularisers = minibatch.l2_regularize, minibatch.xent_regularize
        return log_sums.sum()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return chain_gradient(gradient, *context.saved_tensors, _LARGEST_SCORE, *context.regularisers), None
