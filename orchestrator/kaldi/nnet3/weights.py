"""An nnet3 model as korch's checkpoints hold it, a description and tensors, and back. No torch.

Statistics are kept as sums with their count, so that the mean of some models weighs them as Kaldi does.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from orchestrator.base.tensors import Array
from orchestrator.kaldi.nnet3.components import Shape, shape_of
from orchestrator.kaldi.nnet3.model import Nnet3
from orchestrator.kaldi.nnet3.nodes import (
    INPUT,
    IVECTOR,
    OUTPUT,
    XENT,
    Frames,
    Node,
    frames_needed,
    parse_nodes,
)

_TENSORS = {"LinearParams": "weight", "Params": "weight", "BiasParams": "bias"}


class Layout(NamedTuple):
    """What a description says of the computation."""

    nodes: dict[str, Node]
    shapes: dict[str, Shape]
    frames: dict[str, Frames]
    """Of the nodes that are computed, in their order."""
    margins: tuple[int, int]
    """The input frames before the first output's, and after the last output's `subsampling` frames."""

    @classmethod
    def of(cls, description: Mapping[str, Any]) -> "Layout":
        shapes = {
            name: shape_of(name, {tag: _array_like(value) for tag, value in component.items()})
            for name, component in description["components"].items()
        }
        nodes = parse_nodes(description["nodes"], shapes)
        subsampling = description["frame_subsampling_factor"]
        frames = frames_needed(nodes, shapes, description["outputs"], subsampling)
        inputs = [frames[name] for name in (INPUT, IVECTOR) if name in frames]
        left = max(0, *(-each.first for each in inputs))
        return cls(nodes, shapes, frames, (left, max(0, *(each.last + 1 - subsampling for each in inputs))))

    @property
    def components(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (self.nodes[name].component for name in self.frames))))


def _array_like(value: Any) -> Any:
    return SimpleNamespace(shape=tuple(value["shape"])) if isinstance(value, dict) else value


def describe(model: Nnet3, subsampling: int, outputs: Sequence[str] = (OUTPUT, XENT)) -> dict[str, Any]:
    components = {
        name: {
            tag: {"shape": list(it.shape)} if isinstance(it, np.ndarray) else it for tag, it in own.items()
        }
        for name, own in model.components.items()
    }
    return {
        "objective": "nnet3",
        "model": "nnet3",
        "nodes": model.lines,
        "components": components,
        "outputs": [name for name in outputs if name in model.nodes],
        "frame_subsampling_factor": subsampling,
        "feature_dim": model.nodes[INPUT].dim + model.ivector_dim,
        "num_pdfs": model.nodes[OUTPUT].dim,
    }


def module_name(component: str) -> str:
    """torch allows no dot in a name, and none that a module has as an attribute."""
    return "/" + component.replace(".", "/")


def tensor_name(component: str, tensor: str) -> str:
    return f"components.{module_name(component)}.{tensor}"


def tensors_of(model: Nnet3, description: Mapping[str, Any]) -> dict[str, Array]:
    tensors: dict[str, Array] = {}
    for name in Layout.of(description).components:
        component = model.components[name]
        own = {
            key: component[tag] for tag, key in _TENSORS.items() if tag in component and component[tag].size
        }
        if component["kind"] == "BatchNorm":
            own["sums"] = _sums(component, component["StatsMean"], component["StatsVar"])
            own["sums"][2] += component["StatsMean"] * own["sums"][1]
        elif component["kind"] == "RectifiedLinear":
            averages = (np.resize(component[tag], component["Dim"]) for tag in ("ValueAvg", "DerivAvg"))
            own["sums"] = _sums(component, *averages)
        tensors |= {tensor_name(name, key): tensor for key, tensor in own.items()}
    return tensors


def _sums(component: Mapping[str, Any], first: Array, second: Array) -> Array:
    return np.asarray(np.stack([np.ones_like(first), first, second]) * np.float32(component["Count"]))


def with_tensors(model: Nnet3, tensors: Mapping[str, Array], learning_rate: float | None = None) -> Nnet3:
    """A component that no output reads stays as it is."""
    components = {}
    for name, component in model.components.items():
        components[name] = own = dict(component)
        for tag, key in _TENSORS.items():
            if tag in own:
                own[tag] = tensors.get(tensor_name(name, key), own[tag])
        if "LearningRate" in own and learning_rate is not None:
            own["LearningRate"] = learning_rate * own.get("LearningRateFactor", 1.0)
        if (sums := tensors.get(tensor_name(name, "sums"))) is not None:
            own["Count"] = float(sums[0, 0])
            first, second = sums[1:] / np.float32(own["Count"] or 1)
            if own["kind"] == "BatchNorm":
                own["StatsMean"], own["StatsVar"] = first, np.maximum(second - first**2, 0)
            else:
                own["ValueAvg"], own["DerivAvg"] = first, second
    return replace(model, components=components)
