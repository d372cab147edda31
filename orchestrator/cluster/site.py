"""A site's settings, as its profile gives them. None of them changes a result."""

import shlex
from dataclasses import dataclass

from orchestrator.cluster.gridengine import GridEngine
from orchestrator.cluster.scheduler import Scheduler
from orchestrator.cluster.slurm import Slurm
from orchestrator.errors import KorchError

SCHEDULERS: dict[str, type[Scheduler]] = {"slurm": Slurm, "gridengine": GridEngine}


@dataclass(frozen=True)
class Site:
    scheduler: str
    all_jobs: str = ""
    cpu_jobs: str = ""
    gpu_jobs: str = ""
    poll_seconds: float = 10

    def __post_init__(self) -> None:
        if self.scheduler not in SCHEDULERS:
            raise KorchError(
                f"the profile has korch-scheduler: {self.scheduler}. Give {' or '.join(SCHEDULERS)}."
            )
        for kind, words in {"all": self.all_jobs, "cpu": self.cpu_jobs, "gpu": self.gpu_jobs}.items():
            try:
                shlex.split(words)
            except ValueError as error:
                raise KorchError(f"the profile has korch-{kind}-jobs: {words}. {error}.") from None

    def request(self, *, gpu: bool) -> list[str]:
        return [*shlex.split(self.all_jobs), *shlex.split(self.gpu_jobs if gpu else self.cpu_jobs)]
