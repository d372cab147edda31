"""What a worker is asked to do. The driver makes tasks, so their modules import no torch."""

import pkgutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict


class Task(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    work: ClassVar[str]
    """The function, as `module:name`. It takes the worker, the task and the job's context."""

    def awaited(self) -> Sequence[Path]:
        """The models that another host may only just have written."""
        return ()

    def payload(self) -> dict[str, Any]:
        return {"task": f"{type(self).__module__}:{type(self).__qualname__}", **self.model_dump(mode="json")}


class ModelTask(Task):
    model: Path

    def awaited(self) -> Sequence[Path]:
        return [self.model]


def read_task(payload: Mapping[str, Any]) -> Task:
    fields = dict(payload)
    task: Task = pkgutil.resolve_name(fields.pop("task"))(**fields)
    return task
