"""CTC's loss, by torch and by the kernel."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from orchestrator.runtime.minibatch import Minibatch
from orchestrator.runtime.path_sums import ctc_graphs, sum_paths
from orchestrator.train.criterion import Criterion

# A network may rule a unit out with -inf, which the kernel's sums cannot take.
_LARGEST_SCORE = 1e20


def ctc(logits: Tensor, minibatch: Minibatch) -> Tensor:
    log_posteriors = logits.float().log_softmax(2).transpose(0, 1)
    # torch reads the lengths on the host, so they go in as lists. On a GPU it still waits to send them.
    return -functional.ctc_loss(
        log_posteriors,
        minibatch.labels,
        minibatch.output_counts,  # type: ignore[arg-type]
        minibatch.label_counts,  # type: ignore[arg-type]
        reduction="sum",
    )


def kernel_ctc(logits: Tensor, minibatch: Minibatch) -> Tensor:
    """`ctc` in at most ten launches, its gradient included, and with no wait."""
    objective: Tensor = _LogProbability.apply(logits.float().log_softmax(2), minibatch)
    return objective


class _LogProbability(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, scores: Tensor, minibatch: Minibatch) -> Tensor:
        graphs, lengths = ctc_graphs(minibatch.labels), minibatch.output_frames
        log_sums: Tensor
        log_sums, posteriors = sum_paths(scores, lengths, graphs, [], scores.shape[2], _LARGEST_SCORE)
        context.save_for_backward(posteriors[:, :, 0])
        return log_sums.sum()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.saved_tensors[0], None


class CtcCriterion(Criterion):
    loss, kernel = staticmethod(ctc), staticmethod(kernel_ctc)
