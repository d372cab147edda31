"""What training maximises: each gives a minibatch's summed log-probability."""

from collections.abc import Callable

from torch import Tensor

from orchestrator.train.minibatch import Minibatch
from orchestrator.train.objectives.ce import ce
from orchestrator.train.objectives.ctc import ctc, kernel_ctc
from orchestrator.train.objectives.lfmmi import kernel_lfmmi, lfmmi

Objective = Callable[[Tensor, Minibatch], Tensor]

OBJECTIVES: dict[str, Objective] = {"ctc": ctc, "ce": ce, "lfmmi": lfmmi}
KERNEL_OBJECTIVES: dict[str, Objective] = {"ctc": kernel_ctc, "lfmmi": kernel_lfmmi}
"""The same in Triton. They read only a minibatch's tensors, which may be padded with zeros."""
