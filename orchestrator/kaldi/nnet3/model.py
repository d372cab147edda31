"""Reads and writes nnet3 models, binary or text, with a transition model or raw."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from orchestrator.errors import InputError
from orchestrator.kaldi.nnet3.components import (
    Component,
    Shape,
    UnsupportedError,
    items_of,
    read_component,
    shape_of,
)
from orchestrator.kaldi.nnet3.nodes import INPUT, IVECTOR, OUTPUT, Node, frames_needed, parse_nodes
from orchestrator.kaldi.stream import BINARY_MARK, FormatError, Reader, encode, encode_text, reading
from orchestrator.kaldi.transitions import TransitionModel, parse_transition_model


@dataclass(frozen=True, eq=False)
class Nnet3:
    lines: list[str]
    """One for each node."""
    components: dict[str, Component]
    transitions: TransitionModel | None
    """A raw model has none, and no priors."""
    priors: NDArray[np.float32]

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {name: shape_of(name, component) for name, component in self.components.items()}

    @cached_property
    def nodes(self) -> dict[str, Node]:
        return parse_nodes(self.lines, self.shapes)

    @property
    def ivector_dim(self) -> int:
        return self.nodes[IVECTOR].dim if IVECTOR in self.nodes else 0

    @property
    def context(self) -> tuple[int, int]:
        """How many frames before and after its own an output reads."""
        frames = frames_needed(self.nodes, self.shapes, [OUTPUT], 1)[INPUT]
        return max(0, -frames.first), max(0, frames.last)

    def encode(self, *, binary: bool = True) -> bytes:
        write = encode if binary else encode_text
        parts = [BINARY_MARK] if binary else []
        if self.transitions:
            parts.append(self.transitions.encode(binary=binary))
        parts.append("\n".join(["<Nnet3> ", *self.lines, "", ""]).encode())
        parts.append(write("<NumComponents>", len(self.components)))
        parts += [write("<ComponentName>", name, *items_of(each)) for name, each in self.components.items()]
        parts.append(write("</Nnet3>"))
        if self.transitions:
            left, right = self.context
            parts.append(write("<LeftContext>", left, "<RightContext>", right, "<Priors>", self.priors))
        return b"".join(parts)


def read_nnet3(path: Path) -> Nnet3:
    try:
        with reading(path) as reader:
            return _parse(reader, path)
    except UnsupportedError as error:
        raise InputError(
            path,
            None,
            f"korch cannot run this model: {error}. It runs TDNN, TDNN-F and CNN-TDNN networks "
            "(docs/reference/nnet3.md). Use Kaldi's train.py for this one.",
        ) from None


def _parse(reader: Reader, path: Path) -> Nnet3:
    transitions = None if reader.peek() == "<Nnet3>" else parse_transition_model(reader, path)
    if reader.token() != "<Nnet3>":
        raise InputError(path, None, "this is not an nnet3 model. Give the .mdl of a chain model.")
    reader.line()
    lines = list(iter(reader.line, ""))
    reader.expect("<NumComponents>")
    components = {}
    for _ in range(reader.count()):
        reader.expect("<ComponentName>")
        name = reader.token()
        components[name] = read_component(reader, name)
    reader.expect("</Nnet3>")
    priors = np.empty(0, np.float32)
    if transitions:
        for tag in ("<LeftContext>", "<RightContext>"):
            reader.expect(tag)
            reader.integer()
        reader.expect("<Priors>")
        priors = reader.vector()
    model = Nnet3(lines, components, transitions, priors)
    if INPUT not in frames_needed(model.nodes, model.shapes, [OUTPUT], 1):
        raise FormatError("its output does not read its input")
    if transitions and transitions.num_pdfs != (outputs := model.nodes[OUTPUT].dim):
        problem = f"the network has {outputs} outputs, and the tree {transitions.num_pdfs} pdfs"
        raise InputError(path, None, f"{problem}. Set the output layer's dim in network.xconfig.")
    return model
