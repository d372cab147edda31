"""The Triton kernels as torch operators. None reads a value back, and each imports Triton when it runs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from orchestrator.runtime.packing import LEAK

# The threads of a program. A sweep has a multiprocessor to itself, and a denominator can use all of it.
_DENOMINATOR_THREADS, _NUMERATOR_THREADS, _FRAME_THREADS = 1024, 512, 256
_WARP = 32
# All that 1,024 threads can have. With half, the compiler's choice, a bundle's loads wait for each other.
_REGISTERS = 64
_TRELLIS_ROWS = 3


def _launch(name: str, grid: tuple[int, ...], threads: int, *arguments: Any) -> None:
    from orchestrator.runtime import path_kernels

    # With one value to a thread, the compiler never moves values between threads.
    getattr(path_kernels, name)[grid](
        *arguments, BLOCK=threads, num_warps=threads // _WARP, maxnreg=_REGISTERS
    )


@torch.library.custom_op("korch::sum_paths", mutates_args=())
def sum_paths(
    scores: Tensor,
    lengths: Tensor,
    numerators: Sequence[Tensor],
    denominator: Sequence[Tensor],
    num_pdfs: int,
    limit: float,
) -> tuple[Tensor, Tensor]:
    """Three launches. Takes the first `num_pdfs` of `scores` [utterance, frame, pdf], held to ±`limit`.

    The graphs are a `Numerators`, and a `PackedDenominator` or nothing. The first result [utterance, frame]
    adds up to the log-sum of each numerator, less that of the denominator. The second has the posteriors
    [utterance, frame, numerator or denominator, pdf]. Both are 0 past an utterance's length.
    """
    utterances, frames, stride = scores.shape
    log_sums, posteriors = _empty_sums(scores, lengths, numerators, denominator, num_pdfs, limit)

    def scratch(states: int, rows: int) -> list[Tensor]:
        """What the arcs read in a frame, the trellis, and each frame's scale."""
        shapes = (2, rows), (frames, _TRELLIS_ROWS, states), (frames + 1,)
        return [log_sums.new_empty(utterances, *shape) for shape in shapes]

    numerators, lengths = [each.contiguous() for each in numerators], lengths.contiguous()
    depth, states = numerators[2].shape[2:]
    own = scratch(states, states)
    swept, added = [*numerators, states, depth, *own], [numerators[0], states, *own[1:]]
    if denominator:
        pdfs, _, neighbours, _, levels = denominator
        states, rows = pdfs.shape[1], neighbours.shape[2]
        own = scratch(states, rows)
        swept += [*denominator, states, rows, levels.shape[1], *own, True]
        added += [pdfs, states, *own[1:], True]
    else:
        swept += [*[None] * 11, False]
        added += [*[None] * 4, False]
    grid = utterances, 2, posteriors.shape[2]
    threads = _DENOMINATOR_THREADS if denominator else _NUMERATOR_THREADS
    _launch("forward_backward", grid, threads, scores.contiguous(), lengths, frames, stride, limit, *swept)
    results = posteriors.zero_(), log_sums
    _launch(
        "add_posteriors", (log_sums.numel(),), _FRAME_THREADS, *results, lengths, frames, num_pdfs, *added
    )
    return log_sums, posteriors


def _empty_sums(
    scores: Tensor,
    lengths: Tensor,
    numerators: Sequence[Tensor],
    denominator: Sequence[Tensor],
    num_pdfs: int,
    limit: float,
) -> tuple[Tensor, Tensor]:
    log_sums = scores.new_empty(scores.shape[:2], dtype=torch.float32)
    return log_sums, log_sums.new_empty(*log_sums.shape, 2 if denominator else 1, num_pdfs)


@torch.library.custom_op("korch::chain_gradient", mutates_args=())
def chain_gradient(
    upstream: Tensor,
    logits: Tensor,
    posteriors: Tensor,
    lengths: Tensor,
    limit: float,
    l2_regularize: float,
    xent_regularize: float,
) -> Tensor:
    """One launch: the gradient of LF-MMI and its regularisers times `upstream`, in the type of the logits."""
    utterances, frames, _, num_pdfs = posteriors.shape
    gradient = logits.new_empty(logits.shape)
    tensors = gradient, upstream, logits.contiguous(), posteriors, lengths.contiguous()
    numbers = frames, num_pdfs, limit, l2_regularize, xent_regularize
    _launch("chain_gradient", (utterances * frames,), _FRAME_THREADS, *tensors, *numbers)
    return gradient


@torch.library.custom_op("korch::ctc_graphs", mutates_args=())
def ctc_graphs(labels: Tensor) -> list[Tensor]:
    """One launch: the `Numerators` of CTC, for `labels` [utterance, label] that are padded with 0."""
    graphs = _empty_ctc_graphs(labels)
    utterances, _, states = graphs[0].shape
    grid = utterances, -(-states // _FRAME_THREADS)
    _launch("ctc_graphs", grid, _FRAME_THREADS, labels.contiguous(), labels.shape[1], *graphs)
    return graphs


def _empty_ctc_graphs(labels: Tensor) -> list[Tensor]:
    utterances, width = labels.shape
    kinds = ((2,), torch.int32), ((LEAK,), torch.float32), ((2, 2), torch.int32), ((2, 2), torch.float32)
    return [labels.new_empty(utterances, *shape, 2 * width + 1, dtype=dtype) for shape, dtype in kinds]


sum_paths.register_fake(_empty_sums)
chain_gradient.register_fake(lambda upstream, logits, *_: logits.new_empty(logits.shape))
ctc_graphs.register_fake(_empty_ctc_graphs)
