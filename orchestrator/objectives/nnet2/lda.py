"""nnet2's input transform, as nnet-get-feature-transform makes it.

It decorrelates the input, and shrinks the directions that say little about the labels.
"""

import numpy as np

from orchestrator.base.tensors import Array
from orchestrator.errors import KorchError

_LARGEST_SINGULAR_VALUE = 5.0
_SMOOTHING = 1e-3
_WORST_CONDITION = 1e10


class Lda:
    def __init__(self, classes: int, dim: int) -> None:
        self._counts = np.zeros(classes)
        self._sums = np.zeros((classes, dim))
        self._scatter = np.zeros((dim, dim))

    def add(self, rows: Array, labels: Array) -> None:
        rows = rows.astype(np.float64)
        np.add.at(self._counts, labels, 1)
        np.add.at(self._sums, labels, rows)
        self._scatter += rows.T @ rows

    def transform(self, dim: int, within_class_factor: float) -> Array:
        """[dim, input dim + 1], of which the last column removes the mean."""
        count, seen = self._counts.sum(), self._counts > 0
        if seen.sum() < 2:
            raise KorchError("the alignments have next to no speech outside the silence phones. Align again.")
        mean = self._sums.sum(0) / count
        of_class_means = self._sums[seen].T @ (self._sums[seen] / self._counts[seen, None]) / count
        within, between = self._scatter / count - of_class_means, of_class_means - np.outer(mean, mean)
        spectrum = np.linalg.eigvalsh(within)
        if spectrum[0] <= spectrum[-1] / _WORST_CONDITION:
            within += (_SMOOTHING * spectrum.mean() or 1.0) * np.eye(len(within))
        whitening = np.linalg.inv(np.linalg.cholesky(within))
        ratios, directions = np.linalg.eigh(whitening @ between @ whitening.T)
        ratios, directions = ratios[::-1][:dim].clip(min=0), directions[:, ::-1][:, :dim]
        matrix = np.sqrt((within_class_factor + ratios) / (1 + ratios))[:, None] * (directions.T @ whitening)
        left, singular_values, right = np.linalg.svd(matrix, full_matrices=False)
        matrix = left * singular_values.clip(max=_LARGEST_SINGULAR_VALUE) @ right
        return np.column_stack([matrix, -matrix @ mean])
