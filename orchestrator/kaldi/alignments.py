"""An alignment directory's `ali.*.gz`: a transition id for each frame."""

import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from orchestrator.errors import InputError
from orchestrator.kaldi.stream import BINARY_MARK

_KEY = re.compile(rb"\s*([^\s\0]+)[ \t]")
_TEXT_VALUES = re.compile(rb"((?:[ \t]*[0-9]{1,9}(?![0-9]))*+)[ \t\r]*\n")
_SIZED_INTEGER = np.dtype([("size", "i1"), ("value", "<i4")])


def alignment_files(directory: Path) -> list[Path]:
    """`num_jobs` says how many there are: a run with more jobs may have left others behind."""
    if (listing := directory / "num_jobs").exists():
        jobs = listing.read_bytes().strip()
        if not re.fullmatch(rb"[1-9][0-9]{0,5}", jobs):
            raise InputError(listing, None, "it should hold the number of ali.*.gz files. Correct it.")
        paths = [directory / f"ali.{job}.gz" for job in range(1, int(jobs) + 1)]
    else:
        paths = sorted(directory.glob("ali.*.gz")) or [directory / "ali.1.gz"]
    for path in paths:
        if not path.is_file():
            raise InputError(path, None, "no such file. Give a directory that steps/align_*.sh has finished.")
    return paths


def read_alignments(path: Path) -> Iterator[tuple[str, NDArray[np.int32]]]:
    try:
        content = gzip.decompress(path.read_bytes()).lstrip()
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(path, None, "it is cut short or corrupt. Copy it or align again.") from None
    position = 0
    while position < len(content):
        try:
            key, values, position = _entry(content, position)
        except ValueError:
            problem = f"at byte {position:,} of its content there is no whole alignment. Align again."
            raise InputError(path, None, problem) from None
        yield key, values


def _entry(content: bytes, position: int) -> tuple[str, NDArray[np.int32], int]:
    key = _KEY.match(content, position)
    if key is None:
        raise ValueError
    name, start = key[1].decode(errors="replace"), key.end()
    if not content.startswith(BINARY_MARK, start):
        if (line := _TEXT_VALUES.match(content, start)) is None:
            raise ValueError
        return name, np.array(line[1].split(), np.int32), line.end()
    start += len(BINARY_MARK)
    count = int(np.frombuffer(content, _SIZED_INTEGER, 1, start)["value"][0])
    entries = np.frombuffer(content, _SIZED_INTEGER, max(count, 0) + 1, start)
    if count < 0 or (entries["size"] != 4).any():
        raise ValueError
    return name, entries["value"][1:].astype(np.int32), start + entries.nbytes
