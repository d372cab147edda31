"""Files that appear whole or not at all, and carry the version of their format."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from orchestrator.errors import DamagedFileError, KorchError

PARTIAL_SUFFIX = ".partial"

_PARTIAL_NAME = re.compile(rf"\..+\.[0-9a-f]{{8}}{re.escape(PARTIAL_SUFFIX)}")


@contextmanager
def atomic_writer(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Write under a temporary name and rename. A `durable` file also survives a power loss."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as stream:
            yield stream
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        partial.replace(path)
        if durable:
            sync_directory(path.parent)
    except OSError as error:
        if error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def link_file(source: Path, target: Path) -> None:
    """For a file that korch only ever replaces whole. It is copied where the file system has no links."""
    if not os.path.lexists(source):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        copy_file(source, target)


def copy_file(source: Path, target: Path, *, durable: bool = True) -> None:
    if source.exists():
        with source.open("rb") as old, atomic_writer(target, durable=durable) as new:
            shutil.copyfileobj(old, new)


def require_unused(directory: Path) -> None:
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise KorchError(f"{directory} already exists. Give a new directory, or remove that one.")


def is_partial(path: Path) -> bool:
    """Whether `atomic_writer` has made the file."""
    return bool(_PARTIAL_NAME.fullmatch(path.name)) and path.is_file()


def sync_file(path: Path) -> None:
    """Make a file durable after it was written."""
    _sync(path)
    sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    _sync(directory)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def digest_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


def write_text(path: Path, text: str) -> None:
    with atomic_writer(path) as stream:
        stream.write(text.encode(errors="surrogateescape"))


def write_record(path: Path, version: int, fields: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": version, **fields}, indent=1) + "\n")


def read_record(path: Path, version: int) -> dict[str, Any]:
    """The fields that `write_record` stored, in a format no newer than `version`."""
    try:
        fields: dict[str, Any] = json.loads(path.read_bytes())
        found = int(fields.pop("format_version"))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedFileError(path, "it is cut short or overwritten") from None
    check_version(path, found, version)
    return fields


def read_record_or_empty(path: Path, version: int) -> dict[str, Any]:
    """For a file that can be done without, if it is missing or damaged."""
    try:
        return read_record(path, version)
    except (FileNotFoundError, NotADirectoryError, DamagedFileError):
        return {}


def check_version(path: Path, found: int, known: int) -> None:
    if found > known:
        raise KorchError(
            f"{path} has format version {found}, and this korch reads up to {known}. Upgrade korch."
        )
