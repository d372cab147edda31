"""The driver's side of a run under a cluster profile: which steps go to the queue, and asking for what."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from orchestrator.base.console import say
from orchestrator.cluster.ledger import Ledger
from orchestrator.cluster.queue import Queue, Site
from orchestrator.cluster.submission import Submission
from orchestrator.errors import KorchError
from orchestrator.experiment.paths import Experiment
from orchestrator.options import Options
from orchestrator.slots.source import SlotRequest
from orchestrator.stages.step import Step


class Queueing:
    def __init__(self, site: Site, experiment: Experiment, options: Options, gpus: int | None) -> None:
        self._experiment = experiment
        self.failures: list[str] = []
        self.ledger = Ledger.new(site)
        self._queue = Queue(site, self.ledger.family)
        self._wants_gpus = SlotRequest(gpus, 1, options.use_gpu).wants_gpus

    def check(self, steps: Iterable[Step]) -> None:
        """A GPU request that is refused should not wait to be found until the features are done."""
        for gpu in sorted({self.needs_gpu(step) for step in steps if not step.light}):
            try:
                self._queue.scheduler.check(self._queue.site.request(gpu=gpu))
            except KorchError as error:
                setting = f"korch-{'gpu' if gpu else 'cpu'}-jobs"
                raise KorchError(
                    f"{error}\nThe request is the profile's korch-all-jobs and {setting}."
                ) from None

    def try_submissions(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if not step.light:
                print(shlex.join(self._queue.submit_line(step.name, gpu=self.needs_gpu(step))), flush=True)
        say("a step that runs the network submits its further workers with the same request as its own")

    def submit(self, name: str, command: str, outputs: list[Path], *, gpu: bool) -> Submission:
        return Submission(self._experiment, self._queue, name, command, outputs, gpu=gpu)

    def needs_gpu(self, step: Step) -> bool:
        return self._wants_gpus and step.on_slots
