"""Files with a line of JSON for each thing that has run, such as `jobs.jsonl`."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from orchestrator.base.files import check_version, write_text

FORMAT_VERSION = 1

_TAIL_BYTES = 4096


def append_record(path: Path, record: Mapping[str, Any]) -> None:
    try:
        with path.open("ab") as stream:
            stream.write(_line(record).encode())
    except OSError as error:
        error.filename = str(path)
        raise


def write_records(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    write_text(path, "".join(map(_line, records)))


def _line(record: Mapping[str, Any]) -> str:
    return json.dumps({**record, "format_version": FORMAT_VERSION}) + "\n"


def read_records(path: Path, first_byte: int = 0) -> Iterator[dict[str, Any]]:
    """Lines that a crash has garbled are passed over: their jobs count as not run."""
    if not path.exists():
        return
    with path.open("rb") as stream:
        stream.seek(first_byte)
        for line in stream:
            try:
                record = _parse(line)
                check_version(path, record["format_version"], FORMAT_VERSION)
            except (ValueError, KeyError, TypeError):
                continue
            yield record


def _parse(line: bytes) -> Any:
    try:
        return from_json(line)  # in half the time, which `korch status` needs on a long run
    except ValueError:
        return json.loads(line)  # which also takes a file name that is no UTF-8


def drop_torn_line(path: Path) -> None:
    """A crash or a full disk can leave half a line, which would spoil the next one."""
    if not path.exists():
        return
    with path.open("rb+") as stream:
        whole = size = stream.seek(0, os.SEEK_END)
        while whole:
            start = stream.seek(max(0, whole - _TAIL_BYTES))
            whole = start + stream.read(whole - start).rfind(b"\n") + 1
            if whole > start:
                break
        if whole < size:
            stream.truncate(whole)
