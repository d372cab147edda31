"""A mean of semi-orthogonal matrices is not semi-orthogonal. This puts that right after a merge."""

import re
from collections.abc import Mapping

import numpy as np
from threadpoolctl import threadpool_limits

from orchestrator.base.tensors import Array

# Those of `tdnnf`, and not their moments.
_FACTOR = re.compile(r"layers\.\d+\.semi_orthogonal")


def constrain(tensors: Mapping[str, Array]) -> None:
    """In place."""
    if names := list(filter(_FACTOR.fullmatch, tensors)):
        # With one thread, the bits do not depend on the machine's size.
        with threadpool_limits(1, "blas"):
            for name in names:
                np.copyto(tensors[name], _nearest(tensors[name]))


def _nearest(matrix: Array) -> Array:
    """The nearest multiple of a matrix with orthonormal rows."""
    squares, directions = np.linalg.eigh((matrix @ matrix.T).astype(np.float64))
    sizes = np.sqrt(np.maximum(squares, np.finfo(np.float32).tiny))
    whitening = (directions * (sizes.mean() / sizes)) @ directions.T
    return np.asarray(whitening.astype(matrix.dtype) @ matrix)
