"""Carries a trained model's weights into a first model, whose units may be others."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.base.tensors import Array, TensorFile
from orchestrator.errors import KorchError
from orchestrator.experiment.model_file import weights_of
from orchestrator.networks import build_network
from orchestrator.networks.base import output_dim
from orchestrator.registry import OBJECTIVES


def transfer(
    source: TensorFile, description: Mapping[str, Any], fresh: Mapping[str, Array], place: Path
) -> tuple[dict[str, Array], int]:
    """The weights, and how many outputs have kept theirs."""
    theirs, trained = source.fields["network"], weights_of(source)
    if theirs["feature_dim"] != description["feature_dim"]:
        raise KorchError(
            f"init_model={place} takes features of {theirs['feature_dim']} dimensions, and the data has "
            f"{description['feature_dim']}. Give the features that it was trained on."
        )
    new, old = (OBJECTIVES[each["objective"]].output_names(each) for each in (description, theirs))
    row_of = {name: row for row, name in enumerate(old)}
    new_rows = [row for row, name in enumerate(new) if name in row_of]
    old_rows = [row_of[new[row]] for row in new_rows]
    # A tensor belongs to the outputs if its shape follows their number.
    others = build_network({**description, "spare_outputs": 2}).state_dict()
    weights = {}
    for name, tensor in fresh.items():
        axes = [axis for axis, size in enumerate(others[name].shape) if size != tensor.shape[axis]]
        if name not in trained or _without(axes, trained[name]) != _without(axes, tensor):
            raise KorchError(
                f"init_model={place} has no {name} of shape {list(tensor.shape)}. "
                f"Go back to the source of {description['model']} that it was trained with."
            )
        if not axes:
            weights[name] = trained[name]
            continue
        weights[name] = tensor.copy()
        if all(tensor.shape[axis] == output_dim(description) for axis in axes):
            target, origin = (
                np.ix_(*(rows if axis in axes else range(size) for axis, size in enumerate(tensor.shape)))
                for rows in (new_rows, old_rows)
            )
            weights[name][target] = trained[name][origin]
    return weights, len(new_rows)


def _without(axes: list[int], tensor: Array) -> list[int]:
    return [size for axis, size in enumerate(tensor.shape) if axis not in axes]
