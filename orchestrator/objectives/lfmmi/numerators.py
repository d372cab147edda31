"""The numerator graphs of a set's egs, in a file from which a minibatch reads its own."""

import struct
from pathlib import Path

import numpy as np
import xxhash

from orchestrator.base.columns import OpenFile
from orchestrator.base.files import atomic_writer
from orchestrator.base.tensors import open_tensors, write_tensors
from orchestrator.egs.index import read_egs
from orchestrator.errors import DamagedFileError
from orchestrator.objectives.lfmmi.graphs import GraphMaker
from orchestrator.runtime.packing import LEAK, Graph

FORMAT_VERSION = 1

# A graph's states, its arcs, and the bytes of each of its integers.
_HEADER = struct.Struct("<III")


def write_numerators(directory: Path, name: str, maker: GraphMaker) -> list[Path]:
    """Examples with one transcript, such as an utterance's speeds, share a graph."""
    egs, (path, index) = read_egs(directory, name), _paths(directory, name)
    # For each row of the features: its graph's offset, size and checksum.
    records = np.zeros((egs.rows.max(initial=-1) + 1, 3), np.uint64)
    first_rows: dict[bytes, int] = {}
    with atomic_writer(path) as stream:
        for example, row in enumerate(egs.rows):
            labels = egs.labels_of(example)
            if (first := first_rows.setdefault(labels.tobytes(), row)) != row:
                records[row] = records[first]
                continue
            data = _encode(Graph.of_units(maker.numerator(labels.tolist())))
            records[row] = stream.tell(), len(data), xxhash.xxh3_64_intdigest(data)
            stream.write(data)
    write_tensors(index, FORMAT_VERSION, {"records": records}, {})
    return [path, index]


def has_numerators(directory: Path, name: str) -> bool:
    return all(path.exists() for path in _paths(directory, name))


class StoredNumerators:
    def __init__(self, directory: Path, name: str) -> None:
        self._path, index = _paths(directory, name)
        self._file, self._records = OpenFile(self._path), open_tensors(index, FORMAT_VERSION)[0]["records"]

    def __getitem__(self, row: int) -> Graph:
        """That of this row of the features."""
        offset, size, checksum = self._records[row].tolist()
        data = self._file.read(offset, size)
        # The kernel trusts a graph's indexes.
        if xxhash.xxh3_64_intdigest(data) != checksum:
            raise DamagedFileError(self._path, "its content does not match its checksum")
        return _decode(data)


def _paths(directory: Path, name: str) -> tuple[Path, Path]:
    return directory / f"{name}.numerators", directory / f"{name}.numerators.safetensors"


def _encode(graph: Graph) -> bytes:
    states, arcs = graph.pdfs.shape[1], len(graph.arc_weights)
    width = np.min_scalar_type(max(states, graph.pdfs.max())).itemsize
    weights = np.concatenate([graph.state_weights.ravel(), graph.arc_weights]).astype("<f4")
    integers = np.concatenate([graph.pdfs, graph.arcs], 1).astype(f"<u{width}")
    return _HEADER.pack(states, arcs, width) + weights.tobytes() + integers.tobytes()


def _decode(data: bytes) -> Graph:
    states, arcs, width = _HEADER.unpack_from(data)
    weights = np.frombuffer(data, "<f4", LEAK * states + arcs, _HEADER.size)
    integers = np.ndarray((2, states + arcs), f"<u{width}", data, _HEADER.size + weights.nbytes)
    state_weights = weights[: LEAK * states].reshape(LEAK, states)
    return Graph(integers[:, :states], state_weights, integers[:, states:], weights[LEAK * states :])
