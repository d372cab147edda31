"""The OpenFst acceptors of chain training: den.fst, and those in the examples. A label is a pdf plus 1."""

import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.errors import InputError
from orchestrator.kaldi.hclg import FST_HEADER, read_graph
from orchestrator.kaldi.stream import FormatError, Reader

_COMPACT = struct.pack("<ii16si8s", 2125659606, 16, b"compact_acceptor", 8, b"standard")
# A state's final cost is an element too, with the label -1.
_ELEMENT = np.dtype([("label", "<i4"), ("cost", "<f4"), ("target", "<i4")])


class Acceptor(NamedTuple):
    start: int
    sources: NDArray[np.int64]
    targets: NDArray[np.int64]
    pdfs: NDArray[np.int64]
    costs: NDArray[np.float32]
    final_costs: NDArray[np.float32]
    """Infinite for a state that is not final."""

    def fits(self, num_pdfs: int) -> bool:
        states = len(self.final_costs)
        return bool(
            0 <= self.start < states
            and len(self.pdfs)
            and 0 <= self.pdfs.min() <= self.pdfs.max() < num_pdfs
            and 0 <= self.targets.min() <= self.targets.max() < states
            and np.isfinite(self.costs.min())
        )


def parse_compact_acceptor(reader: Reader) -> Acceptor:
    if reader.take(len(_COMPACT)) != _COMPACT:
        raise FormatError("its graph is not a compact acceptor")
    _, flags, _, start, states, _ = FST_HEADER.unpack(reader.take(FST_HEADER.size))
    if flags or states <= 0:
        raise FormatError("its graph is garbled")
    bounds = np.frombuffer(reader.take(4 * (states + 1)), "<u4").astype(np.int64)
    elements = np.frombuffer(reader.take(int(bounds[-1]) * _ELEMENT.itemsize), _ELEMENT)
    counts = bounds[1:] - bounds[:-1]
    if bounds[0] or counts.min() < 0:
        raise FormatError("its graph is garbled")
    sources, ends = np.arange(states).repeat(counts), elements["label"] == -1
    final_costs = np.full(states, np.inf, np.float32)
    final_costs[sources[ends]] = elements["cost"][ends]
    arcs = elements[~ends]
    return Acceptor(start, sources[~ends], arcs["target"], arcs["label"] - 1, arcs["cost"], final_costs)


def read_den_fst(path: Path, num_pdfs: int) -> Acceptor:
    advice = "Make it again with --stage -6."
    try:
        graph = read_graph(path)
    except InputError:
        raise InputError(path, None, f"this is not a whole FST. {advice}") from None
    sources = np.arange(len(graph.states)).repeat(graph.states["arcs"])
    arcs = graph.arcs
    den = Acceptor(
        graph.start, sources, arcs["target"], arcs["input"] - 1, arcs["cost"], graph.states["final"]
    )
    if not den.fits(num_pdfs):
        raise InputError(path, None, f"its labels are not those of the model's {num_pdfs} pdfs. {advice}")
    return den
