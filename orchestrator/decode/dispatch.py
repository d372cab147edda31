"""The driver's side of a set's forward pass: a job for each bundle, on whatever slots there are."""

import shutil
from pathlib import Path

import numpy as np

from orchestrator.decode.batching import bundles
from orchestrator.decode.posteriors import bundle_path, write_index
from orchestrator.experiment.paths import Experiment
from orchestrator.features.store import FeatureSet
from orchestrator.slots.pool import Job, Pool


class ForwardPass:
    def __init__(self, experiment: Experiment, name: str) -> None:
        frames = FeatureSet(experiment.features(name), "none").frames
        self._directory = experiment.posteriors(name)
        self._frames = [frames[np.concatenate(bundle)] for bundle in bundles(frames)]
        self._outputs = [bundle_path(self._directory, bundle) for bundle in range(len(self._frames))]
        payload = {
            "task": "forward",
            "model": str(experiment.final),
            "features": str(experiment.features(name)),
        }
        logs = experiment.logs
        self.jobs = [
            Job({**payload, "bundle": bundle, "output": str(output)}, logs / f"forward.{name}.{bundle}.log")
            for bundle, output in enumerate(self._outputs)
        ]

    def run(self, pool: Pool) -> list[Path]:
        shutil.rmtree(self._directory, ignore_errors=True)
        list(pool.run(self.jobs))
        return [*self._outputs, write_index(self._directory, self._frames)]
