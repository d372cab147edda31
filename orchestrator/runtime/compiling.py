"""`compile=true`: a layer's small operators become one kernel, compiled once for utterances of any length."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from orchestrator.errors import KorchError

# Each delay is compiled for training and for evaluation, and for one utterance and for several. That is more
# than torch's 8, past which it leaves layers uncompiled.
_MOST_VARIANTS = 64
_SIGNS_OF_NO_COMPILER = (
    "InvalidCxxCompiler",
    "Failed to find C compiler",
    "Cannot find a working triton",
    "too old to be supported by the triton",
)
TURN = threading.RLock()


@contextmanager
def compilers_turn() -> Iterator[None]:
    """For a capture, and for a pass that may compile. The kernels that jobs launch in turns still overlap.

    Jobs that share a card are threads of one process. Tracing patches `nn.Module` for all of them, and tuning
    a new kernel waits for the whole card, which ruins a capture in any thread.
    """
    with TURN:
        try:
            yield
        except RuntimeError as error:
            for line in str(error).splitlines():
                if any(sign in line for sign in _SIGNS_OF_NO_COMPILER):
                    raise KorchError(
                        f"compile=true has no compiler for this device ({line}). "
                        "Install one, or set compile=false."
                    ) from None
            raise


def compile_layers(network: nn.Module) -> None:
    """One at a time: like layers share their code, and the dropout between them keeps its generator."""
    for stack in network.children():
        if isinstance(stack, nn.ModuleList):
            for layer in stack:
                layer.compile(dynamic=True)
    # In torch 2.11, `compile` itself takes no limit.
    limited = torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS)(network.forward)
    network.forward = compilers_turn()(limited)
