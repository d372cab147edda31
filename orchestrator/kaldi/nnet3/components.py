"""The kinds of nnet3 component that korch runs, and what each holds in a file.

A component is a plain dict: its `kind`, and a value for each tag, in the order of the file.
"""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from orchestrator.kaldi.stream import FormatError, Reader, parse_integer

Component = dict[str, Any]


class UnsupportedError(ValueError):
    """The model is sound, but korch cannot run it. The text names the part."""


# The tags that a kind must have. Most kinds may have more.
_AFFINE = "LinearParams BiasParams"
_REQUIRED = {
    "Tdnn": f"{_AFFINE} TimeOffsets NumSamplesHistory RankInOut",
    "NaturalGradientAffine": f"{_AFFINE} RankIn RankOut NumSamplesHistory Alpha",
    "Affine": _AFFINE,
    "FixedAffine": _AFFINE,
    "Linear": "Params RankInOut NumSamplesHistory Alpha",
    "TimeHeightConvolution": f"{_AFFINE} NumFiltersIn NumFiltersOut HeightIn HeightOut HeightSubsampleOut "
    "Offsets RequiredTimeOffsets NumMinibatchesHistory AlphaInOut RankInOut",
    "RestrictedAttention": "NumHeads KeyDim ValueDim NumLeftInputs NumRightInputs TimeStride "
    "NumLeftInputsRequired NumRightInputsRequired OutputContext KeyScale",
    "RectifiedLinear": "Dim ValueAvg DerivAvg Count",
    "BatchNorm": "Dim BlockDim Epsilon TargetRms Count StatsMean StatsVar",
    "GeneralDropout": "Dim BlockDim TimePeriod DropoutProportion",
    "SpecAugmentTimeMask": "Dim ZeroedProportion TimeMaskMaxFrames",
    "Permute": "ColumnMap",
    "LogSoftmax": "Dim",
    "NoOp": "Dim",
}
_TAGS = {
    "integer": "Dim BlockDim RankIn RankOut UpdatePeriod TimePeriod SpecAugmentMaxRegions TimeMaskMaxFrames "
    "NumFiltersIn NumFiltersOut HeightIn HeightOut HeightSubsampleOut NumHeads KeyDim ValueDim NumLeftInputs "
    "NumRightInputs TimeStride NumLeftInputsRequired NumRightInputsRequired",
    "real": "LearningRateFactor MaxChange L2Regularize LearningRate OrthonormalConstraint NumSamplesHistory "
    "Alpha Count OderivCount NumDimsSelfRepaired NumDimsProcessed SelfRepairLowerThreshold "
    "SelfRepairUpperThreshold SelfRepairScale Epsilon TargetRms BackpropScale DropoutProportion "
    "SpecAugmentMaxProportion ZeroedProportion MaxMemoryMb NumMinibatchesHistory KeyScale StatsCount",
    "boolean": "IsGradient UseNaturalGradient OutputContext TestMode",
    "integer integer": "RankInOut",
    "real real": "AlphaInOut",
    "integers": "TimeOffsets RequiredTimeOffsets ColumnMap",
    "pairs": "Offsets",
    "vector": "BiasParams ValueAvg DerivAvg OderivRms StatsMean StatsVar EntropyStats",
    "matrix": "LinearParams Params PosteriorStats",
    "": "Continuous Model ConvolutionModel /ConvolutionModel",
}
_VALUES = {tag: values.split() for values, tags in _TAGS.items() for tag in tags.split()}


def _values_of(kind: str, tag: str) -> list[str]:
    if tag not in _VALUES:
        raise FormatError(f"a {kind}Component has {tag[:40]!a}")
    # Only batch-norm writes this one as true or false.
    return [] if tag == "TestMode" and kind != "BatchNorm" else _VALUES[tag]


def read_component(reader: Reader, name: str) -> Component:
    opening = reader.token()
    kind = opening[1:].removesuffix("Component>")
    if not (opening.endswith("Component>") and kind.isalnum()):
        raise FormatError(f"it has {opening[:40]!a} in place of a component")
    if kind not in _REQUIRED:
        raise UnsupportedError(f"{name} is a {kind}Component")
    component: Component = {"kind": kind}
    for token in iter(reader.token, f"</{kind}Component>"):
        tag = token[1:-1]
        values = [_pairs(reader) if it == "pairs" else getattr(reader, it)() for it in _values_of(kind, tag)]
        if not all(np.isfinite(value).all() for value in values):
            raise FormatError(f"{token} of {name} is not finite")
        component[tag] = values[0] if len(values) == 1 else values or True
    for tag in _REQUIRED[kind].split():
        if tag not in component:
            raise FormatError(f"{name} has no <{tag}>")
    return component


def _pairs(reader: Reader) -> list[list[int]]:
    if reader.binary:
        numbers = np.frombuffer(reader.take(8 * reader.count()), "<i4").tolist()
    else:
        reader.expect("[")
        numbers = [parse_integer(part) for word in iter(reader.token, "]") for part in word.split(",")]
    return [numbers[start : start + 2] for start in range(0, len(numbers) - 1, 2)]


def items_of(component: Component) -> Iterator[Any]:
    """For `stream.encode`."""
    kind = component["kind"]
    yield f"<{kind}Component>"
    for tag, value in component.items():
        if tag != "kind":
            yield f"<{tag}>"
            count = len(_values_of(kind, tag))
            yield from [value] if count == 1 else value if count else ()
    yield f"</{kind}Component>"


class Shape(NamedTuple):
    inputs: int
    outputs: int
    offsets: list[int]
    """The input frames that an output frame reads, relative to itself."""


def shape_of(name: str, component: Mapping[str, Any]) -> Shape:
    """Of an array, it reads only the `shape`."""
    kind, c = component["kind"], component
    shape, sound = Shape(c.get("Dim", 0), c.get("Dim", 0), [0]), True
    if kind == "TimeHeightConvolution":
        times, heights = (sorted({pair[axis] for pair in c["Offsets"]}) for axis in (0, 1))
        regular = all(len(set(np.diff(each))) <= 1 for each in (times, heights))
        if not regular or c["Offsets"] != list(map(list, product(times, heights))):
            raise UnsupportedError(f"{name} has offsets that are unevenly spaced")
        if c["RequiredTimeOffsets"] != times:
            raise UnsupportedError(f"{name} has required-time-offsets, which pad in time")
        shape = Shape(c["HeightIn"] * c["NumFiltersIn"], c["HeightOut"] * c["NumFiltersOut"], times)
        filters = c["NumFiltersOut"], len(c["Offsets"]) * c["NumFiltersIn"]
        sound = (c["LinearParams"].shape, c["BiasParams"].shape) == (filters, filters[:1])
    elif kind == "RestrictedAttention":
        left, right = c["NumLeftInputs"], c["NumRightInputs"]
        if (left, right) != (c["NumLeftInputsRequired"], c["NumRightInputsRequired"]):
            raise UnsupportedError(f"{name} has num-left-inputs-required or its like, which pad in time")
        context, heads = left + 1 + right, c["NumHeads"]
        sound = min(left, right) >= 0 and c["TimeStride"] > 0 and context < 1000
        shape = Shape(
            heads * (2 * c["KeyDim"] + c["ValueDim"] + context),
            heads * (c["ValueDim"] + context * c["OutputContext"]),
            [c["TimeStride"] * step for step in range(-left, right + 1)] if sound else [],
        )
    elif kind == "Permute":
        shape = Shape(len(c["ColumnMap"]), len(c["ColumnMap"]), [0])
        sound = sorted(c["ColumnMap"]) == list(range(shape.inputs))
    elif (matrix := c.get("LinearParams", c.get("Params"))) is not None:
        (outputs, inputs), offsets = matrix.shape, c.get("TimeOffsets", [0])
        shape = Shape(inputs // max(1, len(offsets)), outputs, offsets)
        sound = shape.inputs * len(offsets) == inputs
        sound &= "BiasParams" not in c or c["BiasParams"].shape in ((0,), (outputs,))
    elif c.get("TimePeriod"):
        raise UnsupportedError(f"{name} has a time-period")
    block = c.get("BlockDim", shape.inputs)
    if kind == "BatchNorm":
        sound = c["StatsMean"].shape == c["StatsVar"].shape == (block,)
    if not (sound and shape.offsets and min(block, shape.outputs) > 0 and shape.inputs % block == 0):
        raise FormatError(f"the sizes in {name} do not fit each other")
    return shape
