"""Sets a worker's process up for arithmetic on a CPU core. Every network gains, with no change of its own."""

import os
import warnings
from functools import cache
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from orchestrator.base.heap import keep_freed_memory
from orchestrator.base.tensors import Array

# In a product with fewer, MKL is as fast as OpenBLAS.
_FEWEST_MULTIPLICATIONS = 2**28


def tune_for_cpu() -> None:
    """MKL, which torch multiplies with, is slow on AMD's CPUs.

    What replaces it goes by the CPU's kind, as a timing could differ when a run is resumed.
    """
    keep_freed_memory()
    cpu = torch.cpu.get_capabilities()
    if "AMD" not in cpu.get("cpu_name", ""):
        return
    if cpu.get("avx512_bf16") and not cpu.get("amx_bf16"):
        _multiply_with_onednn()
    elif ThreadpoolController().select(architecture=["Haswell", "Zen"]):
        multiply_with_openblas()


def keep_few_kernels() -> None:
    """For minibatches of whole utterances, whose shapes seldom recur. Call it before the first product.

    oneDNN and torch each keep the kernels of 1,024 shapes. Those, and the holes between them in the heap,
    double a worker's memory.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "64")


def _multiply_with_onednn() -> None:
    """MKL leaves AVX-512 unused, and oneDNN's fp32 products are twice as fast.

    torch gives them to oneDNN only along with leave to round to bf16, which oneDNN takes only on AMX.
    """
    # With oneDNN's `fp32_precision` set alone, a module that reads this setting would raise.
    torch.set_float32_matmul_precision("medium")


@cache
def multiply_with_openblas() -> torch.library.Library:
    """With AVX2 alone, numpy's OpenBLAS is the fastest for large fp32 products.

    torch's operators are replaced for as long as the result lives, which the cache sees to.
    """
    ThreadpoolController().limit(limits=1, user_api="blas")
    own_mm, own_addmm = (torch.library.get_kernel(f"aten::{name}", "CPU") for name in ("mm", "addmm"))

    def mm(keys: Any, left: Tensor, right: Tensor) -> Any:
        return _product(left, right) if _is_large(left, right) else own_mm.call_boxed(keys, left, right)

    def addmm(keys: Any, addend: Tensor, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
        if not (beta == 1 and addend.dtype == torch.float32 and _is_large(left, right)):
            return own_addmm.call_boxed(keys, addend, left, right, beta=beta, alpha=alpha)
        result = _product(left, right)
        return torch.add(addend.expand_as(result), result, alpha=alpha, out=result)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl("mm", mm, "CPU", with_keyset=True)
        library.impl("addmm", addmm, "CPU", with_keyset=True)
    return library


def _is_large(left: Tensor, right: Tensor) -> bool:
    """Operands that do not fit each other are left to torch, which words the error."""
    return (
        left.ndim == right.ndim == 2
        and left.numel() * right.shape[1] >= _FEWEST_MULTIPLICATIONS
        and left.shape[1] == right.shape[0]
        and left.dtype == right.dtype == torch.float32
    )


def _product(left: Tensor, right: Tensor) -> Tensor:
    result = left.new_empty(left.shape[0], right.shape[1])
    with np.errstate(all="ignore"):
        np.matmul(_for_blas(left), _for_blas(right), out=result.numpy())
    return result


def _for_blas(matrix: Tensor) -> Array:
    """numpy may take a slow loop unless the rows, or the columns, are dense and do not overlap."""
    (rows, columns), (down, across) = matrix.shape, matrix.stride()
    fits = (across == 1 and down >= columns) or (down == 1 and across >= rows)
    return (matrix if fits else matrix.contiguous()).numpy(force=True)
