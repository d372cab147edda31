"""`model=mlp`: a layer on stacked frames, with an option of its own."""

from typing import Literal

import torch
from torch import nn

from orchestrator.networks import NetworkSpec, WidthOptions
from orchestrator.networks.base import PlainNetwork, output_dim
from orchestrator.options import option


class MlpOptions(WidthOptions):
    activation: Literal["relu", "tanh"] = option("relu", "network", "The hidden layer's nonlinearity.")


class MlpSpec(NetworkSpec):
    module, sections = f"{__name__}:Mlp", (MlpOptions,)
    defaults = {"dropout": 0.0}


class Mlp(PlainNetwork):
    def __init__(self, description):
        super().__init__(description)
        self.hidden = nn.Linear(self.subsampling * description["feature_dim"], description["hidden_dim"])
        self.output = nn.Linear(description["hidden_dim"], output_dim(description))

    def forward(self, features, output_frames, dropout=None):
        padded = nn.functional.pad(
            features * self.input_scale, (0, 0, 0, -features.shape[1] % self.subsampling)
        )
        stacked = padded.reshape(len(padded), -1, self.hidden.in_features)
        return self.output(getattr(torch, self.description["activation"])(self.hidden(stacked)))
