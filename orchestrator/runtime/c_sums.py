"""Sums over paths in C, for a CPU, where torch would spend its time on a dozen calls for each frame.

A process compiles the source itself, in a fraction of a second. So the code fits its CPU, and there is no
cache to go stale.
"""

import ctypes
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from orchestrator.base.console import warn

_SOURCE = Path(__file__).with_name("path_sums.c")
# Idle lanes cost memory, and a long utterance comes with few others.
_FEW_LANES, _MANY_LANES = 2, 8


def serves(scores: Tensor) -> bool:
    return scores.is_cpu and scores.dtype == torch.float32 and _can_compile()


@cache
def _can_compile() -> bool:
    try:
        _library(_MANY_LANES)
    except (OSError, subprocess.CalledProcessError) as error:
        warn(f"LF-MMI runs more slowly, as its C code could not be built: {error}. Install gcc, or set CC.")
        return False
    return True


@cache
def _library(lanes: int) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="korch-") as folder:
        built = os.path.join(folder, "sums.so")
        flags = "-O2", "-march=native", "-shared", "-fPIC", f"-DLANES={lanes}"
        compiler = shlex.split(os.environ.get("CC") or "cc")
        subprocess.run([*compiler, *flags, str(_SOURCE), "-o", built, "-lm"], check=True, capture_output=True)
        library = ctypes.CDLL(built)
    library.numerator.restype = ctypes.c_double
    return library


def _call(function: Any, *arguments: int | Tensor) -> Any:
    dense = [each.contiguous() if isinstance(each, Tensor) else each for each in arguments]
    return function(
        *(
            ctypes.c_void_p(each.data_ptr()) if isinstance(each, Tensor) else ctypes.c_int64(each)
            for each in dense
        )
    )


def _scratch(frames: int, states: int) -> int:
    return (2 * frames + 2) * states + frames


def sum_denominator(scores: Tensor, counts: Sequence[int], graph: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """`graph` is the pdfs, the states' weights, and the sparse matrices of the arcs into and out of them."""
    utterances, _, num_pdfs = scores.shape
    states = graph[1].shape[1]
    log_sums, posteriors = scores.new_empty(utterances), scores.new_zeros(scores.shape)
    for first in range(0, utterances, _MANY_LANES):
        rows = slice(first, first + _MANY_LANES)
        used, frames = len(counts[rows]), max(counts[rows])
        lanes = _FEW_LANES if used <= _FEW_LANES else _MANY_LANES
        lengths = torch.tensor([*counts[rows], *[0] * (lanes - used)])
        likelihoods = scores.new_ones(frames, num_pdfs, lanes)
        likelihoods[:, :, :used] = scores[rows, :frames].exp().permute(1, 2, 0)
        scratch = scores.new_empty(_scratch(frames, states), lanes)
        sums, shares = torch.zeros(lanes, dtype=torch.float64), torch.zeros_like(likelihoods)
        sizes = frames, num_pdfs, states
        _call(_library(lanes).denominator, *sizes, lengths, likelihoods, *graph, scratch, sums, shares)
        log_sums[rows], posteriors[rows, :frames] = sums[:used], shares[:, :, :used].permute(2, 0, 1)
    return log_sums, posteriors


def sum_numerators(scores: Tensor, lengths: Tensor, graphs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """`graphs` are the fields of `Numerators`. An utterance that needs more range has a log-sum of NaN."""
    pdfs, state_weights, neighbours, arc_weights = graphs
    (utterances, _, num_pdfs), states = scores.shape, pdfs.shape[2]
    log_sums, posteriors = scores.new_empty(utterances), scores.new_zeros(scores.shape)
    for row, frames in enumerate(lengths.tolist()):
        ranks, targets = arc_weights[row, 0].nonzero(as_tuple=True)
        sources, weights = neighbours[row, 0, ranks, targets].long(), arc_weights[row, 0, ranks, targets]
        graph = pdfs[row].long(), state_weights[row].float(), targets, sources, weights.float()
        scratch = torch.empty(_scratch(frames, states), dtype=torch.float64)
        given = frames, num_pdfs, states, len(targets), scores[row, :frames].exp(), *graph
        log_sums[row] = _call(_library(_MANY_LANES).numerator, *given, scratch, posteriors[row])
    return log_sums, posteriors
