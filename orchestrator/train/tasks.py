"""The tasks of training. A job is a pure function of its task and the files that it names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import PlainSerializer

from orchestrator.base.shared_tensors import Address
from orchestrator.options import Options
from orchestrator.runtime.task import ModelTask, Task


def _without_defaults(options: Options) -> dict[str, Any]:
    """So that a job's log can show its whole task."""
    defaults = options.default_values()
    chosen = {*options.choices(), *(name for name, value in options if value != defaults[name])}
    return options.model_dump(mode="json", include=chosen)


_Options = Annotated[Options, PlainSerializer(_without_defaults)]


class ExamplesTask(Task):
    options: _Options
    egs: Path
    features: Path


class Steps(Task):
    """What the steps of a job read."""

    options: _Options
    learning_rate: float
    precision: str
    piece: int = 0


class InitTask(ExamplesTask):
    work = "orchestrator.train.job:initialise"

    output: Path


class SharedModel(NamedTuple):
    address: Address
    fields: dict[str, Any]


class Lending(NamedTuple):
    """A job that takes less than `seconds` leaves its model in memory, under this mark."""

    mark: int
    seconds: float


class TrainTask(Steps, ExamplesTask, ModelTask):
    work = "orchestrator.train.job:train"

    output: Path
    pieces_per_epoch: int
    minibatch: int
    parent: str
    """It tells this start model from the worker's last."""
    jobs: int = 1
    """Of its iteration."""
    progress: float = 0.0
    """The share of all pieces that came before its iteration."""
    size: dict[str, int] = {}
    start: SharedModel | None = None
    """If `model` is to be read from the loop's memory."""
    shared: Lending | None = None
    parts: int = 0
    """If the workers merge, into how many parts they cut a model."""


class MergePartTask(Task):
    work = "orchestrator.train.merge_parts:merge_part"

    models: list[Path]
    checksums: list[str]
    part: int
    parts: int
    output: Path

    def awaited(self) -> Sequence[Path]:
        return self.models


class ValidateTask(ExamplesTask, ModelTask):
    work = "orchestrator.train.job:validate"


class MeasureTask(Task):
    """For `korch plan`. All but `egs` is estimated, and that folder has only what made-up examples need."""

    work = "orchestrator.train.measure:measure"

    options: _Options
    egs: Path
    size: dict[str, int]
    utterances: int
    frames: int
    frames_per_job: int
    feature_dim: int
    ivector_dim: int
    units: int
