"""Runs a network in 16 bits, with all its weights cast in one launch each way.

Autocast casts each weight by itself, and on a GPU takes every layer norm's input to fp32 and back.
"""

from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn


def call_in(dtype: torch.dtype, network: nn.Module, features: Tensor, *arguments: Any) -> Tensor:
    state = dict(network.named_parameters()) | dict(network.named_buffers())
    cast = dict(zip(state, _CastAll.apply(dtype, *state.values()), strict=True))
    logits: Tensor = torch.func.functional_call(network, cast, (features.to(dtype), *arguments))
    return logits


class _CastAll(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        copies, fixed = _copies(list(tensors), dtype), (not each for each in context.needs_input_grad[1:])
        context.mark_non_differentiable(*compress(copies, fixed))
        return tuple(copies)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        # One tensor with other strides would make torch copy them all one by one.
        return None, *_copies([each.contiguous() for each in gradients], torch.float32)


def _copies(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    copies = [torch.empty_like(each, dtype=dtype) for each in tensors]
    torch._foreach_copy_(copies, tensors)
    return copies
