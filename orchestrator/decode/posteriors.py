"""The network's output for a set, a file for each bundle. It is kept, so a new LM needs no forward pass."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from orchestrator.base.files import read_record, write_record
from orchestrator.base.tensors import Array, read_tensors, write_tensors
from orchestrator.egs.pieces import cut_evenly

FORMAT_VERSION = 1

# Of one set. An hour of speech takes 15 MB with characters, and 6 GB with 4,000 pdfs at the full frame rate.
MOST_BYTES = 2_000_000_000

_INDEX = "index.json"
_OWN_FILE = re.compile(r"index\.json|posteriors\.[0-9]+\.safetensors|hypotheses\.[0-9]+_of_[0-9]+\.json")

Bundle = Iterable[tuple[str, Array]]


def bundle_path(directory: Path, bundle: int) -> Path:
    return directory / f"posteriors.{bundle}.safetensors"


def clear(directory: Path) -> None:
    for path in directory.glob("*"):
        if _OWN_FILE.fullmatch(path.name):
            path.unlink()


def write_posteriors(path: Path, log_posteriors: Mapping[str, Array]) -> None:
    matrices = list(log_posteriors.values())
    tensors = {"log_posteriors": np.concatenate(matrices), "ends": np.cumsum([len(m) for m in matrices])}
    write_tensors(path, FORMAT_VERSION, tensors, {"utterances": list(log_posteriors)})


def write_index(directory: Path, frames: Sequence[Array], unstored: int = 0) -> Path:
    """`frames` has the lengths of each bundle's utterances, in order. The last `unstored` have no file."""
    fields = {"frames": [each.tolist() for each in frames], "unstored": unstored}
    write_record(directory / _INDEX, FORMAT_VERSION, fields)
    return directory / _INDEX


def read_shard(
    directory: Path, shard: int, shards: int, compute: Callable[[int], Bundle] | None = None
) -> Iterator[tuple[str, Array]]:
    """One of `shards` runs of utterances that are about equally long. It holds one bundle at a time."""
    index = read_record(directory / _INDEX, FORMAT_VERSION)
    frames: list[list[int]] = index["frames"]
    stored = len(frames) - index.get("unstored", 0)
    start, end = cut_evenly(np.concatenate(frames), shards)[shard : shard + 2].tolist()
    for bundle, lengths in enumerate(frames):
        if start < len(lengths) and end > 0:
            path = bundle_path(directory, bundle)
            whole = compute(bundle) if compute and bundle >= stored else _read_bundle(path)
            yield from islice(whole, max(start, 0), end)
        start, end = start - len(lengths), end - len(lengths)


def _read_bundle(path: Path) -> Bundle:
    stored = read_tensors(path, FORMAT_VERSION)
    matrices = np.split(stored.tensors["log_posteriors"], stored.tensors["ends"][:-1])
    return zip(stored.fields["utterances"], matrices, strict=True)
