"""Digests of file contents, remembered so that a file is read again only when it may have changed."""

import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import TypeVar

import xxhash

from orchestrator.base.console import say
from orchestrator.base.files import digest_file, read_record_or_empty, write_record
from orchestrator.errors import KorchError

FORMAT_VERSION = 1

_READERS = 8
_BYTES_WORTH_A_WORD = 5e9
# A file that changes again within its file system's clock tick keeps its times.
_SETTLED_NANOSECONDS = 2e9

_Name = TypeVar("_Name", str, Path)


class ChangedError(KorchError):
    def __init__(self, what: object) -> None:
        super().__init__(
            f"{what} changed after this run began, and nothing that was made from the new version is kept. "
            "Run the same command again, with the change or without it."
        )


def identity(status: os.stat_result) -> str:
    """It outlasts a move, and changes with any write, even one that sets the modification time back."""
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def digest_lines(lines: Iterable[object]) -> str:
    digest = xxhash.xxh3_128()
    for line in lines:
        digest.update(f"{line}\n".encode(errors="surrogateescape"))
    return digest.hexdigest()


class Digests:
    def __init__(self, path: Path | None = None) -> None:
        """`path` remembers them from one run to the next."""
        self._path = path
        stored = read_record_or_empty(path, FORMAT_VERSION) if path else {}
        self._known: dict[str, str] = stored.get("digests", {})
        self._used: dict[str, str] = {}
        self._unsettled: dict[str, str] = {}

    def of(self, paths: Iterable[_Name]) -> dict[_Name, str]:
        """A corpus may have a million files, so little is held for each."""
        keys: dict[_Name, str] = {}
        # Links to one file are read once.
        new: dict[str, _Name] = {}
        unsettled, size, now = set(), 0, time.time_ns()
        for path in paths:
            if path not in keys:
                keys[path] = key = identity(status := os.stat(path))
                if not (self._seen(key) or key in self._known or key in new):
                    new[key], size = path, size + status.st_size
                if now - status.st_ctime_ns <= _SETTLED_NANOSECONDS:
                    unsettled.add(key)
        if size > _BYTES_WORTH_A_WORD:
            say(f"reading {size / 1e9:,.0f} GB of new or touched files, to know them by their content")
        unknown = list(new)
        with ThreadPoolExecutor(_READERS) as readers:
            parts = [unknown[reader::_READERS] for reader in range(_READERS)]
            read = readers.map(lambda part: [digest_file(Path(new[key])) for key in part], parts)
            found = dict(zip(chain(*parts), chain(*read), strict=True))
        for path, key in keys.items():
            keys[path] = digest = found.get(key) or self._seen(key) or self._known[key]
            (self._unsettled if key in unsettled or key in self._unsettled else self._used)[key] = digest
        return keys

    def pin(self, path: str) -> tuple[str, str]:
        """Of a file that `of` has seen: its identity, if that would show a change, and its digest."""
        try:
            key = identity(os.stat(path))
        except FileNotFoundError:
            return "", ""
        if not (digest := self._seen(key)):
            raise ChangedError(path)
        return key if key in self._used else "", digest

    def _seen(self, key: str) -> str | None:
        return self._used.get(key) or self._unsettled.get(key)

    def save(self) -> None:
        if self._path and not self._used.keys() <= self._known.keys():
            write_record(self._path, FORMAT_VERSION, {"digests": self._used})
