"""The driver's side of a set's forward pass: how it is cut up, and a job for each bundle.

An utterance's output can differ in its last bits with the company that it has in a minibatch. So the cut goes
by the lengths alone, slots and shards take whole minibatches, and their number changes no hypothesis.
"""

from functools import partial
from pathlib import Path

import numpy as np

from orchestrator.base.tensors import Array
from orchestrator.decode import posteriors
from orchestrator.egs.pieces import in_length_order
from orchestrator.experiment.paths import Experiment
from orchestrator.features.store import FeatureSet
from orchestrator.runtime.task import ModelTask
from orchestrator.slots.pool import Job, Pool

_MINIBATCH_FRAMES = 1500
# About a minute of speech: an hour fills 60 slots, and a file of posteriors is small in memory.
_MINIBATCHES_PER_BUNDLE = 4


def minibatches(frames: Array) -> list[Array]:
    """Places in `frames`, of utterances of like length."""
    return in_length_order(frames, max(1, _MINIBATCH_FRAMES * len(frames) // max(int(frames.sum()), 1)))


def bundles(frames: Array) -> list[list[Array]]:
    """The minibatches of each forward job. They are dealt in turn, so each gets short and long utterances."""
    whole = minibatches(frames)
    count = -(-len(whole) // _MINIBATCHES_PER_BUNDLE)
    return [whole[first::count] for first in range(count)]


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
