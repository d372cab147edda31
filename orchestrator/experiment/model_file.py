"""A model on disk: the weights, a description of the network and, while it trains, the optimiser's state."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.base.tensors import Array, TensorFile, read_tensors, write_tensors

FORMAT_VERSION = 1
OPTIMIZER_PREFIX = "optimizer."


def read_model(path: Path) -> TensorFile:
    """Its fields are `network`, `precision` and `steps`, the optimiser steps behind it."""
    return read_tensors(path, FORMAT_VERSION)


def write_model(path: Path, tensors: Mapping[str, Array], fields: Mapping[str, Any], *, durable: bool) -> str:
    return write_tensors(path, FORMAT_VERSION, tensors, fields, durable=durable)


def weights_of(model: TensorFile) -> dict[str, Array]:
    return {name: tensor for name, tensor in model.tensors.items() if not name.startswith(OPTIMIZER_PREFIX)}
