"""The merge across hosts: each worker averages one part of the jobs' models, and the loop joins the parts.

The bits are those of `merge.Merger`, as every number is still summed in the order of the jobs.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.base.tensors import Array, checksum_of, part_of, read_part
from orchestrator.errors import DamagedFileError
from orchestrator.experiment.model_file import FORMAT_VERSION, read_model, write_model
from orchestrator.experiment.timings import MERGE
from orchestrator.slots.worker import JobContext
from orchestrator.train.merge import Mean
from orchestrator.train.tasks import MergePartTask

# Writing the parts and reading them back takes as long as adding so many models.
_COST_IN_MODELS = 2


def count_parts(jobs: int, slots: int) -> int:
    """0 if the loop is quicker alone: it adds all but the last wave while jobs still run."""
    slots = min(slots, jobs)
    return slots if jobs / slots + _COST_IN_MODELS < slots else 0


def checksums_of_parts(tensors: Mapping[str, Array], parts: int) -> list[str]:
    """A file's own checksum is of no use to one who reads only a part."""
    return [checksum_of(part_of(tensors, part, parts), {}) for part in range(parts)]


def merge_part(_worker: object, task: MergePartTask, context: JobContext) -> dict[str, Any]:
    context.begin(MERGE)
    mean = Mean()
    for path, checksum in zip(task.models, task.checksums, strict=True):
        tensors, shapes, fields = read_part(path, FORMAT_VERSION, task.part, task.parts)
        if checksum_of(tensors, {}) != checksum:
            raise DamagedFileError(path, "its content does not match its checksum")
        mean.add(tensors)
        context.heartbeat()
    write_model(task.output, mean.value(), {"shapes": shapes, "model": fields}, durable=False)
    return {"work": 0}


def join_parts(paths: Sequence[Path]) -> tuple[dict[str, Array], dict[str, Any]]:
    """The mean, and the fields of the last job."""
    parts = [read_model(path) for path in paths]
    tensors = {
        name: np.concatenate([part.tensors[name] for part in parts]).reshape(shape)
        for name, shape in parts[0].fields["shapes"].items()
    }
    return tensors, parts[0].fields["model"]
