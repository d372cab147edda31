"""The network's output for a set, a file for each bundle. It is kept, so a new LM needs no forward pass."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from orchestrator.base.files import read_record, write_record
from orchestrator.base.tensors import Array, read_tensors, write_tensors
from orchestrator.egs.pieces import cut_evenly

FORMAT_VERSION = 1

_INDEX = "index.json"


def bundle_path(directory: Path, bundle: int) -> Path:
    return directory / f"posteriors.{bundle}.safetensors"


def write_posteriors(path: Path, log_posteriors: Mapping[str, Array]) -> None:
    matrices = list(log_posteriors.values())
    tensors = {"log_posteriors": np.concatenate(matrices), "ends": np.cumsum([len(m) for m in matrices])}
    write_tensors(path, FORMAT_VERSION, tensors, {"utterances": list(log_posteriors)})


def write_index(directory: Path, frames: Sequence[Array]) -> Path:
    """`frames` has the lengths of each bundle's utterances, in the order of its file."""
    write_record(directory / _INDEX, FORMAT_VERSION, {"frames": [each.tolist() for each in frames]})
    return directory / _INDEX


def read_shard(directory: Path, shard: int, shards: int) -> Iterator[tuple[str, Array]]:
    """One of `shards` runs of utterances that are about equally long. It holds one bundle at a time."""
    frames: list[list[int]] = read_record(directory / _INDEX, FORMAT_VERSION)["frames"]
    start, end = cut_evenly(np.concatenate(frames), shards)[shard : shard + 2].tolist()
    for bundle, lengths in enumerate(frames):
        if start < len(lengths) and end > 0:
            yield from islice(_read_bundle(bundle_path(directory, bundle)), max(start, 0), end)
        start, end = start - len(lengths), end - len(lengths)


def _read_bundle(path: Path) -> Iterator[tuple[str, Array]]:
    stored = read_tensors(path, FORMAT_VERSION)
    matrices = np.split(stored.tensors["log_posteriors"], stored.tensors["ends"][:-1])
    return zip(stored.fields["utterances"], matrices, strict=True)
