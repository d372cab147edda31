"""The names of an experiment's checkpoints, and which of them are kept."""

import re
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

from orchestrator.base.files import sync_directory

_OF_A_JOB = re.compile(r"(?:[0-9]+|combine)\.(?:part)?[0-9]+\.safetensors")


@dataclass(frozen=True)
class Checkpoints:
    directory: Path

    def model(self, iteration: int) -> Path:
        """The model that `iteration` starts from, as Kaldi's `X.mdl`."""
        return self.directory / f"{iteration}.safetensors"

    def job_model(self, iteration: int, job: int) -> Path:
        return self.directory / "jobs" / f"{iteration}.{job}.safetensors"

    def job_models(self, iteration: int) -> list[Path]:
        return list(self.directory.glob(f"jobs/{iteration}.*.safetensors"))

    def part(self, iteration: int, part: int) -> Path:
        """Of the mean of the iteration's jobs."""
        return self.directory / "jobs" / f"{iteration}.part{part}.safetensors"

    def candidate(self, models: int) -> Path:
        return self.directory / "jobs" / f"combine.{models}.safetensors"

    def kept(self) -> list[int]:
        names = (path.stem for path in self.directory.glob("*.safetensors"))
        return sorted(int(name) for name in names if name.isdecimal())

    def clear_jobs(self, sparing_from: int | None = None) -> None:
        """Remove the jobs' own models, except those of iteration `sparing_from` and later."""
        for path in self.directory.glob("jobs/*.safetensors"):
            if not _OF_A_JOB.fullmatch(path.name):
                continue
            iteration = path.name.partition(".")[0]
            if sparing_from is None or not iteration.isdecimal() or int(iteration) < sparing_from:
                path.unlink(missing_ok=True)

    def clean_up(self, newest: int, interval: int, needed: Container[int]) -> None:
        """The model before the newest stays too, to fall back on."""
        self.clear_jobs(sparing_from=newest)
        for iteration in self.kept():
            if iteration < newest - 1 and iteration % interval and iteration not in needed:
                self.model(iteration).unlink(missing_ok=True)

    def rewind(self, iteration: int) -> None:
        """Forget `iteration` and all after it. Newest first, so a crash leaves a run that can go on."""
        self.clear_jobs()
        for kept in reversed(self.kept()):
            if kept > iteration or iteration == 0:
                self.model(kept).unlink()
        if self.directory.exists():
            sync_directory(self.directory)


def late_models(iterations: int, most: int) -> range:
    """The models that the final combination draws on."""
    return range(max(iterations - most, iterations // 2) + 1, iterations + 1)
