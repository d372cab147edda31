"""An nnet3 network's nodes and descriptors, and which frames of each node its outputs need."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from orchestrator.kaldi.nnet3.components import Shape, UnsupportedError
from orchestrator.kaldi.stream import FormatError, parse_integer

INPUT, IVECTOR, OUTPUT, XENT = "input", "ivector", "output", "output-xent"

_FIELD = re.compile(r"([\w-]+)=(.*?)\s*(?=\s[\w-]+=|$)")
_PIECE = re.compile(r"[(),]|[^\s(),]+")


class Term(NamedTuple):
    node: str
    offset: int = 0
    scale: float = 1.0


class Node(NamedTuple):
    dim: int
    parts: list[list[Term]]
    """Its input: the parts side by side, each a sum of terms. An input node has none."""
    component: str | None = None
    first_column: int | None = None
    """Of a dim-range node."""


class Frames(NamedTuple):
    """Each `step`th, from `first` frames after the first output's, to `last` after the last output's.

    So it holds for chunks of any length.
    """

    first: int
    last: int
    step: int

    def shifted(self, offset: int) -> "Frames":
        return Frames(self.first + offset, self.last + offset, self.step)

    def joined(self, other: "Frames") -> "Frames":
        step = math.gcd(self.step, other.step, self.first - other.first)
        return Frames(min(self.first, other.first), max(self.last, other.last), step)

    def spliced(self, offsets: Sequence[int]) -> "Frames":
        step = math.gcd(self.step, *(offset - offsets[0] for offset in offsets))
        return Frames(self.first + min(offsets), self.last + max(offsets), step)

    def within(self, whole: "Frames") -> slice:
        before, after = (self.first - whole.first) // whole.step, (whole.last - self.last) // whole.step
        return slice(before, -after or None, self.step // whole.step)


def parse_nodes(lines: Sequence[str], shapes: Mapping[str, Shape]) -> dict[str, Node]:
    """Each after those that it reads."""
    try:
        entries = [(line.split()[0], dict(_FIELD.findall(line))) for line in lines]
        fields = {own["name"]: (kind, own) for kind, own in entries}
        parts = {name: _descriptor(name, own) for name, (_, own) in fields.items()}
        sources = {name: {term.node for part in own for term in part} for name, own in parts.items()}
        nodes: dict[str, Node] = {}
        for name in TopologicalSorter({name: sorted(own) for name, own in sources.items()}).static_order():
            nodes[name] = _node(*fields[name], parts[name], nodes, shapes)
    except CycleError as error:
        raise UnsupportedError(f"{error.args[1][0]} is recurrent") from None
    except KeyError as error:
        raise FormatError(f"its list of nodes lacks {error.args[0][:40]!a}") from None
    for name in (INPUT, OUTPUT):
        if name not in nodes:
            raise UnsupportedError(f"it has no node named {name}")
    return nodes


def _node(
    kind: str,
    own: Mapping[str, str],
    parts: list[list[Term]],
    nodes: Mapping[str, Node],
    shapes: Mapping[str, Shape],
) -> Node:
    dims = [{nodes[term.node].dim for term in part} for part in parts]
    dim = sum(map(max, dims))
    if kind == "input-node":
        if own["name"] not in (INPUT, IVECTOR):
            raise UnsupportedError(f"it has an input named {own['name']}")
        node, fits = Node(parse_integer(own["dim"]), []), True
    elif kind == "dim-range-node":
        start, count = parse_integer(own["dim-offset"]), parse_integer(own["dim"])
        node, fits = Node(count, parts, first_column=start), 0 <= start <= dim - count
    elif kind == "component-node":
        shape = shapes[own["component"]]
        node, fits = Node(shape.outputs, parts, own["component"]), shape.inputs == dim
    else:
        node, fits = Node(dim, parts), kind == "output-node"
    if not fits or node.dim <= 0 or any(len(each) > 1 for each in dims):
        raise FormatError(f"the node {own['name'][:40]!a} does not fit its input")
    return node


def _descriptor(name: str, own: Mapping[str, str]) -> list[list[Term]]:
    if (text := own.get("input", own.get("input-node"))) is None:
        return []
    pieces = iter([*_PIECE.findall(text), ""])
    try:
        parts, following = _parse(name, pieces)
        if not following:
            return parts
    except UnsupportedError:
        raise
    except (ValueError, IndexError, StopIteration, RecursionError):
        pass
    raise FormatError(f"the input of {name[:40]!a} is garbled")


def _parse(name: str, pieces: Iterator[str]) -> tuple[list[list[Term]], str]:
    """An expression, and the piece after it. A number comes back as the name of a node."""
    word, following = next(pieces), next(pieces)
    if following != "(":
        return [[Term(word)]], following
    arguments = []
    while following != ")":
        argument, following = _parse(name, pieces)
        arguments.append(argument)
    words, after = [argument[0][0].node for argument in arguments], next(pieces)
    match word, *words[1:]:
        case "Append", *_:
            return [part for argument in arguments for part in argument], after
        case "Sum", *_ if all(len(argument) == 1 for argument in arguments):
            return [[term for argument in arguments for term in argument[0]]], after
        case "Scale", _:
            by = float(words[0])
            return [[term._replace(scale=term.scale * by) for term in part] for part in arguments[1]], after
        case ("Offset", by_text) | ("Offset", by_text, "0"):
            by = parse_integer(by_text)
            return [[term._replace(offset=term.offset + by) for term in part] for part in arguments[0]], after
        # korch puts the i-vector beside each frame of a chunk, so any frame's is that of time 0.
        case "ReplaceIndex", "t", "0" if all(term.node == IVECTOR for part in arguments[0] for term in part):
            return arguments[0], after
    raise UnsupportedError(f"the input of {name} has this use of the descriptor {word[:40]}")


def frames_needed(
    nodes: Mapping[str, Node], shapes: Mapping[str, Shape], outputs: Sequence[str], subsampling: int
) -> dict[str, Frames]:
    """Of the nodes that lead to `outputs`, in the order of `nodes`."""
    needed = dict.fromkeys(outputs, Frames(0, 0, subsampling))
    for name, node in reversed(list(nodes.items())):
        if name in needed:
            read = needed[name].spliced(shapes[node.component].offsets if node.component else [0])
            for term in (term for part in node.parts for term in part):
                own = read.shifted(term.offset)
                needed[term.node] = needed.get(term.node, own).joined(own)
    return {name: needed[name] for name in nodes if name in needed}
