"""Fetching a corpus that is published as tar archives and single files."""

import hashlib
import http.client
import shutil
import tarfile
import tempfile
import urllib.request
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from orchestrator.base.console import say
from orchestrator.base.files import PARTIAL_SUFFIX, atomic_writer
from orchestrator.errors import KorchError, is_disk_full

_TIMEOUT_SECONDS = 30
_OTHER_WAY = "unpack a copy yourself and give corpus=DIR"


class _Remote(ABC):
    folder: str

    def location(self, root: Path) -> Path:
        return root / self.folder

    def fetch(self, root: Path) -> Path:
        """The corpus, downloaded if it is not there. Its folder appears only once it is whole and checked."""
        location = self.location(root)
        if location.is_dir():
            return location
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, f".{self.folder}.", root) as scratch:
            unpacked = Path(scratch, self.folder)
            unpacked.mkdir()
            self._fill(unpacked, location)
            try:
                unpacked.rename(location)
            except OSError:
                # Another experiment may have finished the same download first.
                if not location.is_dir():
                    raise
        return location

    @abstractmethod
    def _fill(self, directory: Path, location: Path) -> None:
        """`directory` will become `location`."""


@dataclass(frozen=True)
class Download(_Remote):
    """One archive, known by what it holds."""

    url: str
    checksum: str
    """The `content_checksum` of the files kept. Hosts recompress archives, so their bytes are not pinned."""
    folder: str
    """The name of the corpus under the download directory."""
    keep: tuple[str, ...] = ("*",)
    """Patterns of the files to keep, below the archive's top folder. `*` also matches `/`."""

    def _fill(self, directory: Path, location: Path) -> None:
        with _opening(self.url, location) as response:
            _unpack(response, directory, self.keep)
        _check(self.url, content_checksum(directory), self.checksum)


@dataclass(frozen=True)
class PublishedFiles(_Remote):
    """Files that are known by their MD5, as OpenSLR's are. Each `.tar.gz` is unpacked into the one folder."""

    md5s: Mapping[str, str]
    """By URL."""
    folder: str

    def _fill(self, directory: Path, location: Path) -> None:
        for url, md5 in self.md5s.items():
            path = directory / PurePosixPath(url).name
            with _opening(url, location) as response, path.open("w+b") as stream:
                shutil.copyfileobj(response, stream)
                stream.seek(0)
                digest = hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False))
                _check(url, digest.hexdigest(), md5)
                if path.name.endswith(".tar.gz"):
                    path.unlink()
                    stream.seek(0)
                    _unpack(stream, directory, ("*",))


@contextmanager
def _opening(url: str, location: Path) -> Iterator[BinaryIO]:
    say(f"downloading {url} into {location}")
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            yield response
    except (OSError, http.client.HTTPException, tarfile.TarError, zlib.error, EOFError) as error:
        if isinstance(error, OSError) and is_disk_full(error):
            raise
        cause = getattr(error, "reason", error)
        raise KorchError(f"cannot download {url}: {cause}. Try again when online, or {_OTHER_WAY}.") from None


def _check(url: str, found: str, expected: str) -> None:
    if found != expected:
        raise KorchError(
            f"{url} does not hold the expected files: their checksum is {found}, "
            f"not {expected}. Try again, or {_OTHER_WAY}."
        )


def _unpack(packed: BinaryIO, directory: Path, keep: tuple[str, ...]) -> None:
    with tarfile.open(fileobj=packed, mode="r|*") as archive:
        for member in archive:
            if (name := _kept_name(member, keep)) and (content := archive.extractfile(member)):
                with atomic_writer(directory / name, durable=False) as stream:
                    shutil.copyfileobj(content, stream)


def _kept_name(member: tarfile.TarInfo, keep: tuple[str, ...]) -> str | None:
    """Only plain files are written, and only below the target, so an archive can reach nothing else."""
    path = PurePosixPath(member.name)
    if not member.isfile() or path.is_absolute() or ".." in path.parts:
        return None
    name = "/".join(path.parts[1:])
    return name if any(fnmatchcase(name, pattern) for pattern in keep) else None


def content_checksum(directory: Path) -> str:
    """The SHA-256 of what `sha256sum` prints for the directory's files, in C order."""
    names = sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
    listing = hashlib.sha256()
    for name in names:
        with (directory / name).open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        listing.update(f"{digest}  {name}\n".encode(errors="surrogateescape"))
    return listing.hexdigest()
