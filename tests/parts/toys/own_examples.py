"""`objective=signs`: it reads no corpus, and has its own examples, as one on Kaldi's archives does."""

from dataclasses import replace

import numpy as np
import torch

from orchestrator.networks import build_network, network_options
from orchestrator.objectives import Objective
from orchestrator.objectives.nnet2.loss import ce, chunk_minibatch
from orchestrator.options.core import StepOptions
from orchestrator.runtime.worker_state import to_host
from orchestrator.train.criterion import Criterion
from orchestrator.train.examples import Examples
from orchestrator.train.plan import Amounts


class Signs(Objective):
    module, sections = f"{__name__}:SignsCriterion", (StepOptions,)
    has_corpus = has_words = False
    defaults = {"frame_subsampling_factor": 1, "frequency_mask": 0.0, "time_mask": 0.0}

    def decodes(self, options):
        return False

    def steps(self, usual, options, outline):
        kept = {step.name: step for step in usual if step.stage in ("train", "combine", "report")}
        return [replace(step, after=[name for name in step.after if name in kept]) for step in kept.values()]

    def amounts(self, experiment, options):
        return Amounts(utterances=100, frames=1000)


class Numbers(Examples):
    def __init__(self, worker, task, network, name):
        self._device = worker.device

    def piece(self, piece, per_epoch, minibatch_size):
        numbers = np.random.default_rng(piece).standard_normal((10, minibatch_size, 5, 1), np.float32)
        made = [chunk_minibatch(each, (each[..., 0] > 0).astype(np.int64), self._device) for each in numbers]
        return (each.to(self._device) for each in made), numbers.size

    def whole(self, most=None):
        return self.piece(10**6, 1, 4)[0]


class SignsCriterion(Criterion):
    loss, examples = staticmethod(ce), Numbers

    def dev_size(self, task):
        return 40

    def first_model(self, worker, task, context):
        description = network_options(task.options) | {"feature_dim": 1, "units": ["positive"]}
        network = build_network(description)
        network.initialise(torch.Generator().manual_seed(task.options.seed))
        return description, to_host(network.state_dict())
