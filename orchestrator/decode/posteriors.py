"""The network's output for one shard of a set. It is kept, so a new LM needs no forward pass."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from orchestrator.tensors import Array, read_tensors, write_tensors

FORMAT_VERSION = 1


def write_posteriors(path: Path, log_posteriors: Mapping[str, Array]) -> None:
    matrices = list(log_posteriors.values())
    tensors = {"log_posteriors": np.concatenate(matrices), "ends": np.cumsum([len(m) for m in matrices])}
    write_tensors(path, FORMAT_VERSION, tensors, {"utterances": list(log_posteriors)})


def read_posteriors(path: Path) -> Iterator[tuple[str, Array]]:
    stored = read_tensors(path, FORMAT_VERSION)
    matrices = np.split(stored.tensors["log_posteriors"], stored.tensors["ends"][:-1])
    return zip(stored.fields["utterances"], matrices, strict=True)
