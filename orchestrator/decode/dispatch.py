"""The driver's side of a set's forward pass: a job for each bundle, on whatever slots there are."""

from functools import partial
from pathlib import Path

import numpy as np

from orchestrator.decode import posteriors
from orchestrator.decode.batching import bundles
from orchestrator.experiment.paths import Experiment
from orchestrator.features.store import FeatureSet
from orchestrator.runtime.task import ModelTask
from orchestrator.slots.pool import Job, Pool


class ForwardTask(ModelTask):
    work = "orchestrator.decode.forward:forward"

    features: Path
    bundle: int
    output: Path


class ForwardPass:
    def __init__(self, experiment: Experiment, name: str) -> None:
        frames = FeatureSet(experiment.features(name), "none").frames
        self._directory = experiment.posteriors(name)
        self._frames = [frames[np.concatenate(bundle)] for bundle in bundles(frames)]
        self._outputs = [posteriors.bundle_path(self._directory, each) for each in range(len(self._frames))]
        task = partial(ForwardTask, model=experiment.final, features=experiment.features(name))
        self.jobs = [
            Job(
                task(bundle=bundle, output=output).payload(), experiment.logs / f"forward.{name}.{bundle}.log"
            )
            for bundle, output in enumerate(self._outputs)
        ]

    def run(self, pool: Pool) -> list[Path]:
        """Stores as many bundles as the bound allows, going by the first. The search computes the rest."""
        posteriors.clear(self._directory)
        list(pool.run(self.jobs[:1]))
        ends = np.cumsum([each.sum() for each in self._frames])
        sizes = ends / max(ends[0], 1) * self._outputs[0].stat().st_size
        stored = max(1, int(np.count_nonzero(sizes <= posteriors.MOST_BYTES)))
        list(pool.run(self.jobs[1:stored]))
        index = posteriors.write_index(self._directory, self._frames, len(self.jobs) - stored)
        return [*self._outputs[:stored], index]
