"""Safetensors files with a format version and a checksum, read and written without torch."""

import json
import math
import mmap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from orchestrator.base.columns import Column, OpenFile
from orchestrator.base.files import atomic_writer, check_version
from orchestrator.errors import DamagedFileError

Array = NDArray[Any]

# One key for everything, since safetensors writes several in a random order.
_METADATA_KEY = "korch"
_LENGTH_BYTES = 8
# By numpy's codes, in the order in which safetensors lays them out, which keeps each aligned.
_DTYPES = {
    "<u8": "U64", "<i8": "I64", "<f8": "F64", "<f4": "F32", "<u4": "U32", "<i4": "I32",
    "<f2": "F16", "<u2": "U16", "<i2": "I16", "|i1": "I8", "|u1": "U8", "|b1": "BOOL",
}  # fmt: skip


@dataclass(frozen=True)
class TensorFile:
    tensors: dict[str, Array]
    fields: dict[str, Any]
    checksum: str


def write_tensors(
    path: Path, version: int, tensors: Mapping[str, Array], fields: Mapping[str, Any], *, durable: bool = True
) -> str:
    """Returns the checksum."""
    arrays = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    checksum = checksum_of(arrays, fields)
    header = json.dumps({"format_version": version, "checksum": checksum, **fields})
    with atomic_writer(path, durable=durable) as stream:
        _write_safetensors(stream, arrays, {_METADATA_KEY: header})
    return checksum


def _write_safetensors(stream: BinaryIO, arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    """The library's bytes. Its `save` copies them while the slots wait, and `save_file` raises no OSError."""
    rank = list(_DTYPES).index
    ordered = sorted(arrays.items(), key=lambda item: (rank(item[1].dtype.str), item[0]))
    index: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, array in ordered:
        start, end = end, end + array.nbytes
        index[name] = {"dtype": _DTYPES[array.dtype.str], "shape": array.shape, "data_offsets": (start, end)}
    header = json.dumps(index, separators=(",", ":"), ensure_ascii=False).encode()
    header += b" " * (-len(header) % 8)
    stream.write(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
    for _, array in ordered:
        stream.write(array.reshape(-1).data)


def read_tensors(path: Path, version: int) -> TensorFile:
    with _opened(path, version) as (stored, fields, checksum):
        tensors = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
    _verify(path, checksum, tensors, fields)
    return TensorFile(tensors, fields, checksum)


def stated_checksum(path: Path, version: int) -> str:
    """From the header alone."""
    with _opened(path, version) as (_, _, checksum):
        return checksum


def open_tensors(path: Path, version: int) -> tuple[dict[str, Column], dict[str, Any]]:
    """The tensors, which stay in the file, and the fields."""
    with _opened(path, version) as (stored, fields, checksum):
        file = OpenFile(path)
        columns = {name: Column(file.read, *place) for name, place in _places(stored, file).items()}
    _verify(path, checksum, columns, fields)
    return columns, fields


def map_tensors(path: Path, version: int) -> tuple[dict[str, Array], dict[str, Any]]:
    """As `open_tensors`, for reading at random. The processes of a host share one copy."""
    with _opened(path, version) as (stored, fields, checksum), path.open("rb") as stream:
        mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        places = _places(stored, OpenFile(path))
    tensors = {name: np.ndarray(shape, dtype, mapped, at) for name, (at, dtype, shape) in places.items()}
    _verify(path, checksum, tensors, fields)
    return tensors, fields


def part_of(tensors: Mapping[str, Array], part: int, parts: int) -> dict[str, Array]:
    """A flat view of each tensor, which may be empty. The parts are of one size, and make up the whole."""
    spans = _spans({name: tensor.size for name, tensor in tensors.items()}, part, parts)
    return {name: tensors[name].reshape(-1)[start:end] for name, (start, end) in spans.items()}


def read_part(
    path: Path, version: int, part: int, parts: int
) -> tuple[dict[str, Array], dict[str, tuple[int, ...]], dict[str, Any]]:
    """`part_of` a file's tensors, their whole shapes, and the fields. The caller checks them for damage."""
    with _opened(path, version) as (stored, fields, _):
        file = OpenFile(path)
        places = _places(stored, file)
    shapes = {name: shape for name, (_, _, shape) in places.items()}
    tensors = {}
    for name, (start, end) in _spans(
        {n: math.prod(shape) for n, shape in shapes.items()}, part, parts
    ).items():
        offset, dtype, _ = places[name]
        data = file.read(offset + start * dtype.itemsize, (end - start) * dtype.itemsize)
        tensors[name] = np.frombuffer(data, dtype)
    return tensors, shapes, fields


def _spans(sizes: Mapping[str, int], part: int, parts: int) -> dict[str, tuple[int, int]]:
    """With the tensors end to end, so that a part is a few long runs of a file."""
    start, end = (sum(sizes.values()) * edge // parts for edge in (part, part + 1))
    spans = {}
    for name, size in sorted(sizes.items()):
        spans[name] = min(max(start, 0), size), min(max(end, 0), size)
        start, end = start - size, end - size
    return spans


def _places(stored: Any, file: OpenFile) -> dict[str, tuple[int, np.dtype[Any], tuple[int, ...]]]:
    """Each tensor's offset in the file, dtype and shape."""
    dtypes = {name: np.dtype(code) for code, name in _DTYPES.items()}
    offset = _LENGTH_BYTES + int.from_bytes(file.read(0, _LENGTH_BYTES), "little")
    places = {}
    for name in stored.offset_keys():
        tensor = stored.get_slice(name)
        dtype, shape = dtypes[tensor.get_dtype()], tuple(tensor.get_shape())
        places[name] = offset, dtype, shape
        offset += dtype.itemsize * math.prod(shape)
    return places


@contextmanager
def _opened(path: Path, version: int) -> Iterator[tuple[Any, dict[str, Any], str]]:
    """The library's reader, the fields and the checksum."""
    try:
        with safe_open(path, "numpy") as stored:
            fields = json.loads(stored.metadata()[_METADATA_KEY])
            check_version(path, fields.pop("format_version"), version)
            yield stored, fields, fields.pop("checksum")
    except FileNotFoundError:
        raise DamagedFileError(path, "it is missing") from None
    except (SafetensorError, ValueError, KeyError, TypeError):
        raise DamagedFileError(path, "it is cut short or overwritten") from None


def _verify(
    path: Path, checksum: str, tensors: Mapping[str, Array | Column], fields: Mapping[str, Any]
) -> None:
    if checksum != checksum_of(tensors, fields):
        raise DamagedFileError(path, "its content does not match its checksum")


def checksum_of(tensors: Mapping[str, Array | Column], fields: Mapping[str, Any]) -> str:
    digest = xxhash.xxh3_128(json.dumps(fields, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        for block in tensor.blocks() if isinstance(tensor, Column) else [tensor]:
            digest.update(block.reshape(-1).data)
    return digest.hexdigest()
