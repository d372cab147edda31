"""An nnet2 `final.mdl`, of the form that Kaldi's p-norm, ReLU and tanh scripts make:

splice, fixed affine, hidden layers, affine, fixed scale, softmax, sum of groups. A hidden layer is splice,
affine, non-linearity, normalise. Only the affine parts, the non-linearities and the softmax must be there.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.base.files import atomic_writer
from orchestrator.errors import InputError
from orchestrator.kaldi.stream import BINARY_MARK, FormatError, Reader, encode, reading
from orchestrator.kaldi.transitions import TransitionModel, parse_transition_model

_AFFINE = ("AffineComponentPreconditionedOnline", "AffineComponentPreconditioned", "AffineComponent")
_NONLINEARITIES = {"PnormComponent": "pnorm", "RectifiedLinearComponent": "relu", "TanhComponent": "tanh"}
_PLAIN = ("Splice", "FixedAffine", "Normalize", "FixedScale", "Softmax", "SumGroup")
_KNOWN = {*_AFFINE, *_NONLINEARITIES, *(f"{name}Component" for name in _PLAIN)}
_FIELDS: dict[str, Callable[[Reader], Any]] = {
    name: read
    for read, names in {
        Reader.count: "Dim InputDim OutputDim ConstComponentDim LeftContext RightContext",
        Reader.integer: "Rank RankIn RankOut UpdatePeriod",
        Reader.real: "LearningRate P Count Alpha MaxChange MaxChangePerSample NumSamplesHistory "
        "AvgInputCount",
        Reader.boolean: "IsGradient",
        Reader.integers: "Context Sizes",
        Reader.vector: "BiasParams Scales ValueSum DerivSum AvgInput",
        Reader.matrix: "LinearParams",
    }.items()
    for name in names.split()
}
_OTHER_KINDS = {"<Nnet3>": "an nnet3 model", "<DIMENSION>": "a GMM", "<SGMM>": "an SGMM"}
_WIDEST_OFFSET = 1000
# The LDA matrix of a network without one is the identity, which must fit in memory.
_WIDEST_INPUT = 20_000

_Component = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class Nnet2:
    transitions: TransitionModel
    shape: dict[str, Any]
    """`feature_dim` (with the i-vector), `ivector_dim`, `splice`, `lda_dim`, `layers`, and `mixtures`: how
    many softmax units each pdf has. A layer has `splice`, `dim`, `kind`, `p`, `output_dim`, `normalise`."""
    tensors: dict[str, NDArray[np.float32]]
    """`scales`, `priors`, and the `.weight` and `.bias` of `lda`, `layers.N` and `output`."""


def read_nnet2(path: Path) -> Nnet2:
    with reading(path) as reader:
        transitions = parse_transition_model(reader, path)
        if (token := reader.token()) in _OTHER_KINDS:
            problem = f"this is {_OTHER_KINDS[token]}, and korch reads only nnet2. Give an nnet2 final.mdl."
            raise InputError(path, None, problem)
        if token != "<Nnet>":
            raise FormatError("no network follows the transition model")
        reader.expect("<NumComponents>")
        count = reader.count()
        reader.expect("<Components>")
        components = [_read_component(reader, path) for _ in range(count)]
        reader.expect("</Components>")
        reader.expect("</Nnet>")
        priors = reader.vector()
        try:
            shape, tensors = _Assembler(components, path).assemble()
        except KeyError as error:
            raise FormatError(f"a component lacks <{error.args[0]}>") from None
    pdfs = transitions.num_pdfs
    if len(shape["mixtures"]) != pdfs or len(priors) != pdfs or not (priors > 0).all():
        problem = (
            f"it needs an output and a prior for each of its {pdfs} pdfs. Run nnet-train-transitions on it."
        )
        raise InputError(path, None, problem)
    if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
        raise InputError(path, None, "it has weights that are not finite. Give an earlier model.")
    return Nnet2(transitions, shape, {**tensors, "priors": priors})


def _read_component(reader: Reader, path: Path) -> _Component:
    kind = reader.token()[1:-1]
    if kind not in _KNOWN:
        if not kind.isalnum() or "Component" not in kind:
            raise FormatError("a component's name is garbled")
        raise InputError(path, None, f"korch has no {kind}. Give a p-norm, ReLU or tanh network.")
    fields = {}
    # Early versions of Kaldi left the slash out of one closing token.
    while (name := reader.token()[1:-1]).lstrip("/") != kind:
        if name not in _FIELDS:
            raise FormatError(f"a {kind} has the unknown field {name[:40]!a}")
        fields[name] = _FIELDS[name](reader)
    return kind, fields


class _Assembler:
    def __init__(self, components: list[_Component], path: Path) -> None:
        self._left, self._total, self._path = deque(components), len(components), path
        self._tensors: dict[str, NDArray[np.float32]] = {}

    def assemble(self) -> tuple[dict[str, Any], dict[str, NDArray[np.float32]]]:
        first = self._left[0][1] if self._left else {}
        feature_dim = first["InputDim"] if "InputDim" in first else first["LinearParams"].shape[1]
        ivector_dim = first.pop("ConstComponentDim", 0)
        splice = self._splice()
        dim = (feature_dim - ivector_dim) * len(splice) + ivector_dim
        self._require(ivector_dim < feature_dim and dim <= _WIDEST_INPUT)
        lda = self._take("FixedAffineComponent") or {
            "LinearParams": np.eye(dim, dtype=np.float32),
            "BiasParams": np.zeros(dim, np.float32),
        }
        lda_dim = dim = self._store("lda", lda, dim)
        layers: list[dict[str, Any]] = []
        while any(kind in _NONLINEARITIES for kind, _ in self._left):
            layers.append(self._layer(f"layers.{len(layers)}", dim))
            dim = layers[-1]["output_dim"]
        units = self._store("output", self._take(*_AFFINE), dim)
        scales = self._take("FixedScaleComponent").get("Scales", np.ones(units, np.float32))
        self._require(len(scales) == units and self._take("SoftmaxComponent").get("Dim") == units)
        mixtures = self._take("SumGroupComponent").get("Sizes", [1] * units)
        self._require(not self._left and sum(mixtures) == units and min(mixtures) > 0)
        dims = {"feature_dim": feature_dim, "ivector_dim": ivector_dim, "lda_dim": lda_dim}
        shape = {**dims, "splice": splice, "layers": layers, "mixtures": mixtures}
        return shape, {**self._tensors, "scales": scales}

    def _layer(self, name: str, input_dim: int) -> dict[str, Any]:
        splice = self._splice()
        dim = self._store(name, self._take(*_AFFINE), input_dim * len(splice))
        self._require(self._left[0][0] in _NONLINEARITIES)
        kind, fields = self._left.popleft()
        output_dim, power = fields.get("OutputDim", dim), fields.get("P", 2.0)
        self._require(output_dim > 0 and dim % output_dim == 0 and power >= 1)
        normalise = bool(self._take("NormalizeComponent"))
        nonlinearity = {"kind": _NONLINEARITIES[kind], "p": power, "normalise": normalise}
        return {"splice": splice, "dim": dim, "output_dim": output_dim, **nonlinearity}

    def _splice(self) -> list[int]:
        fields = self._take("SpliceComponent")
        left, right = fields.get("LeftContext", 0), fields.get("RightContext", 0)
        offsets = fields.get("Context", range(-left, right + 1))
        self._require(not fields.get("ConstComponentDim") and 0 < len(offsets) <= _WIDEST_OFFSET)
        self._require(max(map(abs, offsets)) <= _WIDEST_OFFSET and min(offsets) <= 0 <= max(offsets))
        return list(offsets)

    def _store(self, name: str, affine: Mapping[str, Any], input_dim: int) -> int:
        self._require(bool(affine))
        weight, bias = affine["LinearParams"], affine["BiasParams"]
        self._require(weight.shape == (len(bias), input_dim) and weight.size > 0)
        self._tensors |= {f"{name}.weight": weight, f"{name}.bias": bias}
        return len(bias)

    def _take(self, *kinds: str) -> dict[str, Any]:
        return self._left.popleft()[1] if self._left and self._left[0][0] in kinds else {}

    def _require(self, condition: bool) -> None:
        if not condition:
            problem = (
                f"near component {self._total - len(self._left)}, its order or its dimensions are not those "
                "of a p-norm, ReLU or tanh network. Give a model that one of steps/nnet2/train_*.sh made."
            )
            raise InputError(self._path, None, problem)


def write_nnet2(path: Path, model: Nnet2, learning_rate: float, preconditioning: Mapping[str, float]) -> None:
    """`preconditioning` has Kaldi's fields in Kaldi's order, for those who train the model on with Kaldi."""
    components = list(_components(model, learning_rate, preconditioning))
    with atomic_writer(path) as stream:
        stream.write(BINARY_MARK + model.transitions.encode())
        stream.write(encode("<Nnet>", "<NumComponents>", len(components), "<Components>"))
        for kind, fields in components:
            items = [item for name, value in fields.items() for item in (f"<{name}>", value)]
            stream.write(encode(f"<{kind}>", *items, f"</{kind}>"))
        stream.write(encode("</Components>", "</Nnet>", model.tensors["priors"]))


def _components(model: Nnet2, rate: float, preconditioning: Mapping[str, float]) -> Iterator[_Component]:
    shape, tensors = model.shape, model.tensors

    def parameters(name: str) -> dict[str, Any]:
        return {"LinearParams": tensors[f"{name}.weight"], "BiasParams": tensors[f"{name}.bias"]}

    def affine(name: str) -> _Component:
        return _AFFINE[0], {"LearningRate": rate, **parameters(name), **preconditioning}

    def splice(dim: int, offsets: list[int], constant: int = 0) -> _Component:
        return "SpliceComponent", {"InputDim": dim, "Context": offsets, "ConstComponentDim": constant}

    def without_statistics(kind: str, dim: int) -> _Component:
        return kind, {"Dim": dim, "ValueSum": np.zeros(0), "DerivSum": np.zeros(0), "Count": 0.0}

    yield splice(shape["feature_dim"], shape["splice"], shape["ivector_dim"])
    yield "FixedAffineComponent", parameters("lda")
    dim = shape["lda_dim"]
    for number, layer in enumerate(shape["layers"]):
        if layer["splice"] != [0]:
            yield splice(dim, layer["splice"])
        yield affine(f"layers.{number}")
        dim = layer["output_dim"]
        kind = next(kind for kind, short in _NONLINEARITIES.items() if short == layer["kind"])
        if layer["kind"] == "pnorm":
            yield kind, {"InputDim": layer["dim"], "OutputDim": dim, "P": float(layer["p"])}
        else:
            yield without_statistics(kind, dim)
        if layer["normalise"]:
            yield without_statistics("NormalizeComponent", dim)
    yield affine("output")
    if (tensors["scales"] != 1).any():
        yield "FixedScaleComponent", {"Scales": tensors["scales"]}
    yield without_statistics("SoftmaxComponent", sum(shape["mixtures"]))
    if max(shape["mixtures"]) > 1:
        yield "SumGroupComponent", {"Sizes": shape["mixtures"]}
