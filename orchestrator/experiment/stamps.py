"""`stamps/`: which steps are done, what they wrote, and the facts that all of it was made from."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.base.files import digest_file, read_record_or_empty, sync_directory, write_record
from orchestrator.experiment.digests import Digests, identity
from orchestrator.experiment.migrate import migrate_facts
from orchestrator.experiment.paths import Experiment

FORMAT_VERSION = 1

# The steps whose stamps tell how far training has come.
GRAPH, SCHEDULE, LAST_BLOCK = "graph", "train.schedule", "train.last"

_SUFFIX, _RETIRED_SUFFIX = ".done", ".retired"
# Without the facts, nothing that was trained could be trusted again, so they are stored twice.
_FACT_FILES = ("facts.json", "facts.copy.json")

Facts = Mapping[str, Any]


def step_name(kind: str, name: str, *part: object) -> str:
    """In ASCII, as it also names a job in a queue."""
    spelt = name.encode("punycode").decode() if not name.isascii() else name
    return ".".join([kind, re.sub(r"[^A-Za-z0-9_-]", "_", spelt), *map(str, part)])


@dataclass(frozen=True)
class Stamp:
    products: dict[str, dict[str, str]]
    """By path within the experiment: the file's `identity` and `digest`."""
    notes: dict[str, Any]


class Stamps:
    def __init__(self, experiment: Experiment, *, retired: bool = False) -> None:
        """A `retired` stamp no longer counts its step as done. It only tells which files korch wrote."""
        self._root = experiment.root
        self.directory = experiment.stamps
        self._suffix = _RETIRED_SUFFIX if retired else _SUFFIX

    def path(self, step: str) -> Path:
        return self.directory / f"{step}{self._suffix}"

    def names(self) -> list[str]:
        return [path.name.removesuffix(self._suffix) for path in self.directory.glob(f"*{self._suffix}")]

    def read(self, step: str) -> Stamp | None:
        fields = read_record_or_empty(self.path(step), FORMAT_VERSION)
        return Stamp(**fields) if fields else None

    def write(self, step: str, products: Iterable[Path], notes: Mapping[str, Any]) -> None:
        listed = {
            os.path.relpath(path, self._root): {
                "identity": identity(path.stat()),
                "digest": digest_file(path),
            }
            for path in products
        }
        write_record(self.path(step), FORMAT_VERSION, {"products": listed, "notes": notes})

    def products(self, step: str) -> list[Path]:
        stamp = self.read(step)
        return [self._root / name for name in stamp.products] if stamp else []

    def changed_products(self, step: str) -> list[Path]:
        """Those that are there, but no longer as the step wrote them."""
        stamp = self.read(step)
        return [
            path
            for name, written in (stamp.products if stamp else {}).items()
            if (path := self._root / name).exists()
            and identity(path.stat()) != written["identity"]
            and digest_file(path) != written["digest"]
        ]

    def retire(self, steps: Iterable[str]) -> None:
        for step in steps:
            with suppress(FileNotFoundError):
                self.path(step).replace(self.directory / f"{step}{_RETIRED_SUFFIX}")
        sync_directory(self.directory)

    def remove(self, steps: Iterable[str]) -> None:
        for step in steps:
            self.path(step).unlink(missing_ok=True)
        sync_directory(self.directory)

    def find_damage(self, stamp: Stamp, digests: Digests) -> str | None:
        for name, written in stamp.products.items():
            path = self._root / name
            if not path.exists():
                return f"{path} is missing"
            if identity(path.stat()) != written["identity"] and digests.of([path])[path] != written["digest"]:
                return f"{path} is damaged"
        return None


def read_facts(experiment: Experiment) -> dict[str, Any] | None:
    for name in _FACT_FILES:
        if fields := read_record_or_empty(experiment.stamps / name, FORMAT_VERSION):
            return migrate_facts(fields["facts"])
    return None


def write_facts(experiment: Experiment, facts: Facts) -> None:
    for name in _FACT_FILES:
        write_record(experiment.stamps / name, FORMAT_VERSION, {"facts": facts})
