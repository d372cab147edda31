"""The files of a feature directory.

`feats.scp` and `cmvn.scp` are there for Kaldi's programs. Kaldi needs absolute paths in them, so they are the
only files that go wrong when an experiment moves.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from orchestrator.errors import DamagedFileError
from orchestrator.features.index import SetIndex
from orchestrator.kaldi.location import MatrixLocation
from orchestrator.kaldi.table import write_table

INDEX = "index.npz"
CMVN_ARCHIVE = "cmvn.ark"
SHARD_FILE = re.compile(r"(?:feats|index)\.(?P<shard>[0-9]+)\.(?:ark|npz)")


def shard_archive(shard: int) -> str:
    return f"feats.{shard}.ark"


def shard_index(shard: int) -> str:
    return f"index.{shard}.npz"


def write_scp_files(directory: Path, index: SetIndex) -> None:
    directory = directory.resolve()
    # `relocate` judges both files by cmvn.scp, so that one goes first and comes back last.
    (directory / "cmvn.scp").unlink(missing_ok=True)
    paths = {archive: str(directory / archive) for archive in set(index.archives)}
    features = map(
        MatrixLocation, map(paths.__getitem__, index.archives), index.entries["offset"], index.parts
    )
    write_table(directory / "feats.scp", zip(index.ids, features, strict=True))
    stats = (MatrixLocation(str(directory / CMVN_ARCHIVE), offset) for offset in index.cmvn_offsets)
    write_table(directory / "cmvn.scp", zip(index.speakers, stats, strict=True))


def relocate(directory: Path) -> None:
    """Write the `.scp` files again if the directory has moved. It costs one line's reading if it has not."""
    if not (directory / INDEX).exists() or _points_at_itself(directory):
        return
    # Whatever needs a damaged index reports it, and making it again also writes these files.
    with suppress(DamagedFileError):
        write_scp_files(directory, SetIndex.read(directory / INDEX))


def _points_at_itself(directory: Path) -> bool:
    try:
        with (directory / "cmvn.scp").open("rb") as stream:
            archive = stream.readline().partition(b" ")[2].rpartition(b":")[0]
    except FileNotFoundError:
        return False
    expected = os.fsencode(directory.resolve() / CMVN_ARCHIVE)
    return archive == expected and (directory / "feats.scp").exists()
