"""Where each utterance's features are, and their statistics.

An index is an `.npz` file: a zip of plain arrays, whose CRCs reveal damage, with no pickle in it.
"""

import io
import json
import struct
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from orchestrator.base.columns import Column, OpenFile
from orchestrator.base.files import atomic_writer, check_version
from orchestrator.errors import DamagedFileError

FORMAT_VERSION = 1

# `size` and `checksum` are those of the encoded matrix, and `frames` those of the part that is used.
ENTRY = np.dtype([("offset", "<i8"), ("size", "<i8"), ("checksum", "<u8"), ("frames", "<i8")])

# It ends with the lengths of the name and the extra field, which lie between it and a member's bytes.
_ZIP_HEADER = struct.Struct("<26xHH")
_SCAN_BYTES = 1 << 16
# What zipfile raises depends on the byte that was hit.
_SIGNS_OF_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError, ValueError)


@dataclass(frozen=True)
class _Index:
    """Each field has one item per utterance."""

    ids: list[str]
    source_ids: list[str]
    archives: list[str]
    """A bare name for an archive in the same directory, and an absolute path for one of the user's."""
    parts: list[str]
    """Ranges within the matrices, as in `MatrixLocation`."""
    entries: NDArray[np.void]

    def write(self, path: Path) -> None:
        arrays: dict[str, Any] = {"format_version": np.array(FORMAT_VERSION), **self._derived()}
        for field in fields(self):
            value = getattr(self, field.name)
            arrays[field.name] = _pack_strings(value) if isinstance(value, list) else value
        with atomic_writer(path) as stream:
            np.savez(stream, **arrays)

    def _derived(self) -> dict[str, NDArray[Any]]:
        return {}

    @classmethod
    def read(cls, path: Path, without: Collection[str] = ()) -> Self:
        """The lists named in `without` are left empty."""
        values: dict[str, Any] = {name: [] for name in without}
        with _opened(path) as archive:
            for name in (field.name for field in fields(cls) if field.name not in without):
                array = _read_array(archive, name)
                values[name] = _unpack_strings(array) if array.dtype == np.uint8 else array
        return cls(**values)


@dataclass(frozen=True)
class ShardIndex(_Index):
    speakers: list[str]
    means: NDArray[np.float32]
    """[utterances, dim]. Kept per utterance so that totals are added in one order, however the set is cut."""
    variances: NDArray[np.float32]


@dataclass(frozen=True)
class SetIndex(_Index):
    """All the shards, sorted by id."""

    speaker_numbers: NDArray[np.intp]
    """For each utterance, its row in the three fields below."""
    speakers: list[str]
    speaker_means: NDArray[np.float32]
    cmvn_offsets: NDArray[np.int64]
    variances: NDArray[np.float64]
    """[3, dim], over the whole set, in the order of `cmvn.VARIANCE_ROWS`."""

    def _derived(self) -> dict[str, NDArray[Any]]:
        return _place_arrays(self.archives, self.parts)


class StoredSetIndex:
    """What it takes to read an utterance. It stays in the file, and has no names."""

    def __init__(self, path: Path) -> None:
        with _opened(path) as archive:
            column = partial(_open_column, OpenFile(path), archive)
            self.entries, self.variances = column("entries"), _read_array(archive, "variances")
            self._speaker_numbers, self._speaker_means = column("speaker_numbers"), column("speaker_means")
            self._place_spans, self._places = column("place_spans"), column("places")

    def place(self, row: int) -> tuple[str, str]:
        """The archive and the part."""
        text = self._places.between(*self._place_spans[row].tolist()).tobytes()
        archive, _, part = text.decode(errors="surrogateescape").partition("\0")
        return archive, part

    def speaker_mean(self, row: int) -> NDArray[np.float32]:
        mean: NDArray[np.float32] = self._speaker_means[self._speaker_numbers[row]]
        return mean


def _place_arrays(archives: list[str], parts: list[str]) -> dict[str, NDArray[Any]]:
    """Each utterance's archive and part as a span of one text, so that one can be read alone."""
    numbers: dict[tuple[str, str], int] = {}
    chosen = [numbers.setdefault(place, len(numbers)) for place in zip(archives, parts, strict=True)]
    texts = ["\0".join(place).encode(errors="surrogateescape") for place in numbers]
    bounds = np.cumsum([0, *map(len, texts)])
    spans = np.column_stack([bounds[:-1], bounds[1:]])[chosen]
    return {"place_spans": spans, "places": np.frombuffer(b"".join(texts), np.uint8)}


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        stream = path.open("rb")
    except FileNotFoundError:
        raise DamagedFileError(path, "it is missing") from None
    try:
        with stream, zipfile.ZipFile(stream) as archive:
            check_version(path, int(_read_array(archive, "format_version")), FORMAT_VERSION)
            yield archive
    except _SIGNS_OF_DAMAGE:
        raise DamagedFileError(path, "it is cut short or overwritten") from None


def _open_column(file: OpenFile, archive: zipfile.ZipFile, name: str) -> Column:
    member = archive.getinfo(f"{name}.npy")
    with archive.open(member) as stream:
        # Read through, so that the CRC is checked before numpy believes the array's header.
        while stream.read(_SCAN_BYTES):
            pass
    with archive.open(member) as stream:
        np.lib.format.read_magic(stream)
        shape, by_columns, dtype = np.lib.format.read_array_header_1_0(stream)
        assert not by_columns
        lengths = _ZIP_HEADER.unpack(file.read(member.header_offset, _ZIP_HEADER.size))
        start = member.header_offset + _ZIP_HEADER.size + sum(lengths) + stream.tell()
        return Column(file.read, start, dtype, shape)


def _read_array(archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    # Read whole, so that the CRC is checked before numpy believes the array's header.
    return np.lib.format.read_array(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)


def _pack_strings(strings: list[str]) -> NDArray[np.uint8]:
    """As JSON, where a repeated string is replaced by the position of its first use."""
    first_use: dict[str, int] = {}
    items = [
        string if first_use.setdefault(string, position) == position else first_use[string]
        for position, string in enumerate(strings)
    ]
    return np.frombuffer(json.dumps(items, separators=(",", ":")).encode(), np.uint8)


def _unpack_strings(packed: NDArray[np.uint8]) -> list[str]:
    items = json.loads(packed.tobytes())
    return [items[item] if isinstance(item, int) else item for item in items]
