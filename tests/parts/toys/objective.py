"""`objective=blankless`: CTC with a cost for each blank."""

import torch

from orchestrator.objectives import Objective
from orchestrator.objectives.ctc.loss import ctc
from orchestrator.options import Section, option
from orchestrator.train.criterion import Criterion


class BlanklessOptions(Section):
    blank_cost: float = option(0.1, "train", "What a frame pays for being blank.", ge=0)


class Blankless(Objective):
    module, sections = f"{__name__}:BlanklessCriterion", (*Objective.sections, BlanklessOptions)


class BlanklessCriterion(Criterion):
    def __init__(self, cost=0.0):
        self._cost = cost

    def configured(self, options):
        return BlanklessCriterion(BlanklessOptions.of(options).blank_cost)

    def loss(self, logits, minibatch):
        spoken = torch.arange(logits.shape[1], device=logits.device) < minibatch.output_frames[:, None]
        return ctc(logits, minibatch) - self._cost * (logits.float().softmax(2)[..., 0] * spoken).sum()
