"""Fetching a corpus that is published as a tar archive."""

import hashlib
import http.client
import shutil
import tarfile
import tempfile
import urllib.request
import zlib
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from orchestrator.console import say
from orchestrator.errors import KorchError, is_disk_full
from orchestrator.files import PARTIAL_SUFFIX, atomic_writer

_TIMEOUT_SECONDS = 30
_OTHER_WAY = "unpack a copy yourself and give corpus=DIR"


@dataclass(frozen=True)
class Download:
    url: str
    checksum: str
    """The `content_checksum` of the files kept. Hosts recompress archives, so their bytes are not pinned."""
    folder: str
    """The name of the corpus under the download directory."""
    keep: tuple[str, ...] = ("*",)
    """Patterns of the files to keep, below the archive's top folder. `*` also matches `/`."""

    def location(self, root: Path) -> Path:
        return root / self.folder

    def fetch(self, root: Path) -> Path:
        """The corpus, downloaded if it is not there. Its folder appears only once it is whole and checked."""
        location = self.location(root)
        if location.is_dir():
            return location
        say(f"downloading {self.url} into {location}")
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, f".{self.folder}.", root) as scratch:
            unpacked = Path(scratch, self.folder)
            unpacked.mkdir()
            self._unpack_into(unpacked)
            if (found := content_checksum(unpacked)) != self.checksum:
                raise KorchError(
                    f"{self.url} does not hold the expected files: their checksum is {found}, "
                    f"not {self.checksum}. Try again, or {_OTHER_WAY}."
                )
            try:
                unpacked.rename(location)
            except OSError:
                # Another experiment may have finished the same download first.
                if not location.is_dir():
                    raise
        return location

    def _unpack_into(self, directory: Path) -> None:
        try:
            with (
                urllib.request.urlopen(self.url, timeout=_TIMEOUT_SECONDS) as response,
                tarfile.open(fileobj=response, mode="r|*") as archive,
            ):
                for member in archive:
                    if (name := self._kept_name(member)) and (content := archive.extractfile(member)):
                        with atomic_writer(directory / name, durable=False) as stream:
                            shutil.copyfileobj(content, stream)
        except (OSError, http.client.HTTPException, tarfile.TarError, zlib.error, EOFError) as error:
            if isinstance(error, OSError) and is_disk_full(error):
                raise
            cause = getattr(error, "reason", error)
            raise KorchError(
                f"cannot download {self.url}: {cause}. Try again when online, or {_OTHER_WAY}."
            ) from None

    def _kept_name(self, member: tarfile.TarInfo) -> str | None:
        """Only plain files are written, and only below the target, so an archive can reach nothing else."""
        path = PurePosixPath(member.name)
        if not member.isfile() or path.is_absolute() or ".." in path.parts:
            return None
        name = "/".join(path.parts[1:])
        return name if any(fnmatchcase(name, pattern) for pattern in self.keep) else None


def content_checksum(directory: Path) -> str:
    """The SHA-256 of what `sha256sum` prints for the directory's files, in C order."""
    names = sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
    listing = hashlib.sha256()
    for name in names:
        with (directory / name).open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        listing.update(f"{digest}  {name}\n".encode(errors="surrogateescape"))
    return listing.hexdigest()
