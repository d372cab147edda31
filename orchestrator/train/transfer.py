"""Carries a trained model's weights into a first model, whose units may be others."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from orchestrator.base.tensors import Array, TensorFile
from orchestrator.errors import KorchError
from orchestrator.experiment.model_file import weights_of
from orchestrator.networks.base import output_dim
from orchestrator.networks.build import build_network


def transfer(
    source: TensorFile, description: Mapping[str, Any], fresh: Mapping[str, Array], place: str
) -> tuple[dict[str, Array], int]:
    """The weights, and how many outputs have kept theirs."""
    theirs, trained = source.fields["network"], weights_of(source)
    if theirs["feature_dim"] != description["feature_dim"]:
        raise KorchError(
            f"init_model={place} takes features of {theirs['feature_dim']} dimensions, and the data has "
            f"{description['feature_dim']}. Give the features that it was trained on."
        )
    new_rows, old_rows = _shared_outputs(theirs, description)
    # A tensor belongs to the outputs if its shape follows their number.
    wider = {**description, "units": [*description["units"], ""]}
    wider |= {"num_pdfs": description["num_pdfs"] + 1} if "num_pdfs" in description else {}
    others = build_network(wider).state_dict()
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
            new, old = (
                np.ix_(*(rows if axis in axes else range(size) for axis, size in enumerate(tensor.shape)))
                for rows in (new_rows, old_rows)
            )
            weights[name][new] = trained[name][old]
    return weights, len(new_rows)


def _shared_outputs(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> tuple[list[int], list[int]]:
    """The blank and the units of the same name. LF-MMI's outputs belong to one run's tree."""
    if not theirs["objective"] == ours["objective"] == "ctc":
        return [], []
    old = {unit: row for row, unit in enumerate(theirs["units"], 1)}
    shared = {0: 0} | {row: old[unit] for row, unit in enumerate(ours["units"], 1) if unit in old}
    return list(shared), list(shared.values())


def _without(axes: list[int], tensor: Array) -> list[int]:
    return [size for axis, size in enumerate(tensor.shape) if axis not in axes]
