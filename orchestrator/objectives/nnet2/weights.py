"""The tensors of a p-norm network: the first ones, their growth, and Kaldi's order of them. No torch."""

import heapq
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from orchestrator.base.tensors import Array
from orchestrator.objectives.nnet2.splicing import parse_splice_indexes, sharing_stride

Description = Mapping[str, Any]
Model = tuple[dict[str, Any], dict[str, Array]]

# Those of nnet-train-transitions, nnet-insert and the script's call of nnet-am-mixup.
_SMALLEST_PRIOR = 5e-6
_FRESH_OUTPUT_DEVIATION = 0.1
_MIXTURE_POWER = 0.25
_FEWEST_LABELS_PER_UNIT = 10
_SPLIT_DEVIATION = 0.01

_PER_UNIT = ("output.weight", "output.bias", "scales")


def describe(options: Description, feature_dim: int, ivector_dim: int, labels: int) -> dict[str, Any]:
    splices = parse_splice_indexes(options["splice_indexes"])
    return {
        **options,
        "feature_dim": feature_dim,
        "ivector_dim": ivector_dim,
        "splice": splices[0],
        "labels": labels,
        "label_stride": sharing_stride([splices[layer] for layer in sorted(splices)]),
    }


def with_shape(description: Description, shape: Description) -> dict[str, Any]:
    """For a model of Kaldi's, whose own splices count."""
    splices = [shape["splice"], *(layer["splice"] for layer in shape["layers"])]
    return {**description, **shape, "label_stride": sharing_stride(splices)}


def spliced_dim(description: Description) -> int:
    ivector_dim = description["ivector_dim"]
    return int((description["feature_dim"] - ivector_dim) * len(description["splice"]) + ivector_dim)


def first_model(description: Description, lda: Array, counts: Array, seed: int) -> Model:
    """One hidden layer under an output of zeros. `lda` ends in its bias, and `counts` are the pdfs'."""
    pdfs = len(counts)
    smoothed = counts + 0.01 * max(1, counts.sum() // pdfs)
    scales = (smoothed / smoothed.sum()) ** description["presoftmax_prior_scale_power"]
    priors = np.maximum(counts / counts.sum(), _SMALLEST_PRIOR)
    tensors = {
        "lda.weight": lda[:, :-1],
        "lda.bias": lda[:, -1],
        "scales": scales / scales.mean(),
        "priors": priors / priors.sum(),
    }
    shape = {**description, "lda_dim": len(lda), "layers": [], "mixtures": [1] * pdfs}
    _add_layer(shape, tensors, np.random.default_rng([seed, 0, 2]), 0.0)
    return shape, _in_single_precision(tensors)


def grown(description: Description, weights: Mapping[str, Array], size: Description, seed: int) -> Model:
    """With at least `size["layers"]` hidden layers, and mixed up to `size["mix_up"]` softmax units."""
    shape, tensors = dict(description), dict(weights)
    # Seeds have a third number, which keeps these streams apart from those of the data.
    while len(shape["layers"]) < size["layers"]:
        random = np.random.default_rng([seed, len(shape["layers"]), 2])
        _add_layer(shape, tensors, random, _FRESH_OUTPUT_DEVIATION)
    if size["mix_up"] > shape.get("mixed_up_to", 0):
        _mix_up(shape, tensors, size["mix_up"], np.random.default_rng([seed, 0, 3]))
    return shape, _in_single_precision(tensors)


def _in_single_precision(tensors: Mapping[str, Array]) -> dict[str, Array]:
    return {name: np.ascontiguousarray(tensor, np.float32) for name, tensor in tensors.items()}


def _add_layer(
    shape: dict[str, Any], tensors: dict[str, Array], random: np.random.Generator, output_deviation: float
) -> None:
    number, dim, output_dim = len(shape["layers"]), shape["pnorm_input_dim"], shape["pnorm_output_dim"]
    # The first layer's splice comes before the LDA.
    splice = parse_splice_indexes(shape["splice_indexes"]).get(number, [0]) if number else [0]
    inputs = len(splice) * (shape["layers"][-1]["output_dim"] if number else shape["lda_dim"])
    kind = "relu" if dim == output_dim else "pnorm"
    layer = {
        "splice": splice,
        "dim": dim,
        "output_dim": output_dim,
        "kind": kind,
        "p": 2.0,
        "normalise": True,
    }
    shape["layers"] = [*shape["layers"], layer]
    tensors[f"layers.{number}.weight"] = random.normal(0, dim**-0.5, (dim, inputs))
    tensors[f"layers.{number}.bias"] = random.normal(0, shape["bias_stddev"], dim)
    units, deviation = sum(shape["mixtures"]), output_deviation * output_dim**-0.5
    tensors["output.weight"] = random.normal(0, deviation, (units, output_dim))
    tensors["output.bias"] = random.normal(0, deviation, units)


def _mix_up(
    shape: dict[str, Any], tensors: dict[str, Array], units: int, random: np.random.Generator
) -> None:
    """Splits units into two that differ a little, and share what the one had."""
    old_sizes = shape["mixtures"]
    sizes = _mixture_sizes(old_sizes, tensors["priors"] * shape["labels"], units)
    rows = []
    for end, old_size, size in zip(np.cumsum(old_sizes), old_sizes, sizes, strict=True):
        own = list(zip(*(tensors[name][end - old_size : end] for name in _PER_UNIT), strict=True))
        while len(own) < size:
            weight, bias, scale = own.pop(0)
            noise = random.normal(0, _SPLIT_DEVIATION, len(weight))
            own += [(weight + sign * noise, bias - math.log(2) / scale, scale) for sign in (1, -1)]
        rows += own
    tensors |= dict(zip(_PER_UNIT, map(np.array, zip(*rows, strict=True)), strict=True))
    shape |= {"mixtures": sizes, "mixed_up_to": units}


def _mixture_sizes(old_sizes: list[int], counts: Array, units: int) -> list[int]:
    """In proportion to a power of the counts, as far as each unit is left with enough labels."""
    sizes, shares = list(old_sizes), counts**_MIXTURE_POWER
    queue = [(-shares[pdf] / size, pdf) for pdf, size in enumerate(sizes)]
    heapq.heapify(queue)
    lacking = units - sum(sizes)
    while lacking > 0 and queue:
        _, pdf = heapq.heappop(queue)
        if (sizes[pdf] + 1) * _FEWEST_LABELS_PER_UNIT < counts[pdf]:
            sizes[pdf] += 1
            lacking -= 1
            heapq.heappush(queue, (-shares[pdf] / sizes[pdf], pdf))
    return sizes


def reordered(description: Description, weights: Mapping[str, Array], *, for_kaldi: bool) -> dict[str, Array]:
    """Kaldi keeps a p-norm group's units together. Here they are a stride apart, so that sums vectorise."""
    tensors = dict(weights)
    for number, layer in enumerate(description["layers"]):
        groups = layer["output_dim"]
        order = np.arange(layer["dim"]).reshape((-1, groups) if for_kaldi else (groups, -1)).T.ravel()
        for name in (f"layers.{number}.weight", f"layers.{number}.bias"):
            tensors[name] = tensors[name][order]
    return tensors
