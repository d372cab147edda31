"""`stamps/pins/`: the files that each step will read from outside the experiment, as the run found them."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.base.files import digest_file, read_record, write_record
from orchestrator.experiment.digests import ChangedError, identity
from orchestrator.experiment.paths import Experiment

FORMAT_VERSION = 1

Pins = Mapping[str, tuple[str, str]]
"""By path: the file's `identity`, if that can be trusted, and its digest. Both are empty for no file."""


def write_pins(experiment: Experiment, readers: Iterable[tuple[str, Pins]]) -> None:
    """A file for each reader, so that a shard's job sees only its share of a million utterances."""
    shutil.rmtree(_folder(experiment), ignore_errors=True)
    for reader, pins in readers:
        if pins:
            write_record(_folder(experiment) / f"{reader}.json", FORMAT_VERSION, {"pins": pins})


class Pinned:
    def __init__(self, experiment: Experiment, reader: str) -> None:
        self._pins: dict[str, tuple[str, str]] = {}
        with suppress(FileNotFoundError):
            self._pins = read_record(_folder(experiment) / f"{reader}.json", FORMAT_VERSION)["pins"]

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Stops unless the files were the run's throughout. A change also explains any other failure."""
        before = list(map(self._verify, self._pins))
        try:
            yield
        except Exception:
            self._verify_since(before)
            raise
        self._verify_since(before)

    def _verify_since(self, before: list[object]) -> None:
        for path, written in zip(self._pins, before, strict=True):
            # The content alone would not show an edit that has been undone since.
            if self._verify(path) != written:
                raise ChangedError(path)

    def _verify(self, path: str) -> object:
        """Returns what tells one writing of the file from the next."""
        known, digest = self._pins[path]
        try:
            status = os.stat(path)
            if identity(status) != known and digest_file(Path(path)) != digest:
                raise ChangedError(path)
        except FileNotFoundError:
            if digest:
                raise ChangedError(path) from None
            return None
        if known:
            self._pins[path] = identity(status), digest
        return status.st_ino, status.st_mtime_ns


def _folder(experiment: Experiment) -> Path:
    return experiment.stamps / "pins"
