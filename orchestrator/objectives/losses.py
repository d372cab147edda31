"""What training maximises: each gives a minibatch's summed log-probability."""

from collections.abc import Callable

from torch import Tensor

from orchestrator.objectives.ctc.loss import ctc, kernel_ctc
from orchestrator.objectives.lfmmi.loss import kernel_lfmmi, lfmmi
from orchestrator.objectives.nnet2.loss import ce
from orchestrator.runtime.minibatch import Minibatch

Objective = Callable[[Tensor, Minibatch], Tensor]

OBJECTIVES: dict[str, Objective] = {"ctc": ctc, "ce": ce, "lfmmi": lfmmi}
KERNEL_OBJECTIVES: dict[str, Objective] = {"ctc": kernel_ctc, "lfmmi": kernel_lfmmi}
"""The same in Triton. They read only a minibatch's tensors, which may be padded with zeros."""
