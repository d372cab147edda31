"""Cross-entropy against a label for each frame."""

from torch import Tensor
from torch.nn import functional

from orchestrator.objectives.nnet2.chunks import NO_LABEL
from orchestrator.runtime.minibatch import Minibatch


def ce(logits: Tensor, minibatch: Minibatch) -> Tensor:
    rows, labels = logits.float().flatten(0, 1), minibatch.labels.flatten()
    return -functional.cross_entropy(rows, labels, ignore_index=NO_LABEL, reduction="sum")
