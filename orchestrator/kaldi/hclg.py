"""A decoding graph as arrays, so that one of any size is checked, relabelled and searched quickly."""

import mmap
import os
import struct
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import kaldifst
import numpy as np
from numpy.typing import ArrayLike, NDArray

from orchestrator.errors import InputError
from orchestrator.kaldi.transitions import TransitionModel

_MAGIC = struct.pack("<i", 2125659606)
_CONST = _MAGIC + b"\x05\0\0\0const\x08\0\0\0standard"
_VECTOR = _MAGIC + b"\x06\0\0\0vector\x08\0\0\0standard"
# Version, flags, properties, start state, states and arcs.
FST_HEADER = struct.Struct("<iiQqqq")
_FIRST_STATE = len(_CONST) + FST_HEADER.size
_UNALIGNED_VERSION = 2
_IS_EXPANDED, _IS_SORTED_BY_INPUT = 1, 1 << 28
_STATE = np.dtype([("final", "<f4"), ("first_arc", "<u4"), ("arcs", "<u4"), ("epsilons", "<u4", 2)])
_ARC = np.dtype([("input", "<i4"), ("output", "<i4"), ("cost", "<f4"), ("target", "<i4")])


@dataclass(frozen=True)
class Graph:
    start: int
    states: NDArray[np.void]
    arcs: NDArray[np.void]
    is_sorted: bool
    """Whether each state's arcs are in the order of their input labels, so that the epsilons come first."""

    @staticmethod
    def of(start: int, finals: ArrayLike, arc_counts: NDArray[np.integer], arcs: ArrayLike) -> "Graph":
        """`arcs` are in the order of their states. Each has an input, an output, a cost and a target."""
        states, table = np.zeros(len(arc_counts), _STATE), np.asarray(arcs, _ARC)
        ends = np.cumsum(arc_counts, dtype=np.int64)
        states["final"], states["first_arc"], states["arcs"] = finals, ends - arc_counts, arc_counts
        for side, field in enumerate(("input", "output")):
            before = np.flatnonzero(table[field] == 0).searchsorted(ends)
            states["epsilons"][:, side] = np.diff(before, prepend=0)
        return Graph(start, states, table, is_sorted=False)

    def encode(self, more_arcs: Sequence[NDArray[np.void]] = ()) -> list[bytes | memoryview]:
        """As an OpenFst ConstFst."""
        arcs = [self.arcs, *more_arcs]
        properties = _IS_EXPANDED | _IS_SORTED_BY_INPUT * self.is_sorted
        header = FST_HEADER.pack(
            _UNALIGNED_VERSION, 0, properties, self.start, len(self.states), sum(map(len, arcs))
        )
        return [_CONST + header, *(each.view(np.uint8).data for each in (self.states, *arcs))]

    def sorted(self) -> tuple["Graph", NDArray[np.intp] | None]:
        """Itself, or else a sorted copy and the place that each of its arcs had."""
        if self.is_sorted:
            return self, None
        keys = (np.arange(len(self.states)) << 32).repeat(self.states["arcs"])
        keys += self.arcs["input"]
        places = keys.argsort(kind="stable")
        return replace(self, arcs=self.arcs.take(places), is_sorted=True), places

    def fits(self, model: TransitionModel) -> bool:
        """Whether its input labels follow one another as the model's HMMs allow. Another tree's do not."""
        labels, targets = self.arcs["input"], self.arcs["target"]
        if labels.min() < 0 or labels.max() > model.num_ids:
            return False
        sources = np.repeat(np.arange(len(self.states), dtype=np.int32), self.states["arcs"])
        leaves, reaches = model.junctions
        loops = (labels > 0) & (model.ids.source == model.ids.target)[labels]
        onward = (labels > 0) & ~loops
        reached = np.full(len(self.states), -1)
        reached[targets[onward]] = reaches[labels[onward]]
        expected = reached[sources[onward]]
        return bool(((expected < 0) | (expected == leaves[labels[onward]])).all())


def map_graph(path: Path) -> Graph:
    """Of a plain ConstFst. It stays in its file, so the processes of a host share one copy."""
    with path.open("rb") as stream:
        if not _is_plain(head := stream.read(_FIRST_STATE)):
            raise _not_whole(path)
        _, _, properties, start, states, arcs = FST_HEADER.unpack_from(head, len(_CONST))
        first_arc = _FIRST_STATE + states * _STATE.itemsize
        size = first_arc + arcs * _ARC.itemsize
        if not 0 <= start < states or arcs <= 0 or size != os.fstat(stream.fileno()).st_size:
            raise _not_whole(path)
        mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    return Graph(
        start,
        np.frombuffer(mapped, _STATE, states, _FIRST_STATE),
        np.frombuffer(mapped, _ARC, arcs, first_arc),
        bool(properties & _IS_SORTED_BY_INPUT),
    )


def _is_plain(head: bytes) -> bool:
    return head.startswith(_CONST + struct.pack("<ii", _UNALIGNED_VERSION, 0)) and len(head) == _FIRST_STATE


def read_graph(path: Path) -> Graph:
    """In any of OpenFst's layouts. It is checked, and its arcs may be changed."""
    with path.open("rb") as stream:
        head = stream.read(_FIRST_STATE)
    if _is_plain(head):
        graph = map_graph(path)
        return _checked(replace(graph, states=graph.states.copy(), arcs=graph.arcs.copy()), path)
    if not head.startswith((_CONST, _VECTOR)):
        raise _not_whole(path)
    fst = (kaldifst.StdVectorFst if head.startswith(_VECTOR) else kaldifst.StdConstFst).read(str(path))
    if fst is None:
        raise _not_whole(path)
    # Any other layout goes through OpenFst, into the plain one.
    fst = kaldifst.StdVectorFst(fst)
    fst.input_symbols = fst.output_symbols = None
    with tempfile.NamedTemporaryFile(prefix="korch-") as scratch:
        kaldifst.StdConstFst(fst).write(scratch.name)
        return read_graph(Path(scratch.name))


def _checked(graph: Graph, path: Path) -> Graph:
    ends, targets = np.cumsum(graph.states["arcs"]), graph.arcs["target"]
    in_order = np.array_equal(ends - graph.states["arcs"], graph.states["first_arc"]) and ends[-1] == len(
        targets
    )
    if not in_order or targets.min() < 0 or targets.max() >= len(graph.states):
        raise _not_whole(path)
    return graph


def _not_whole(path: Path) -> InputError:
    return InputError(
        path, None, "this is not a whole decoding graph. Copy it again, or run utils/mkgraph.sh."
    )
