"""What the trainer and the decoder need of a network."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.base.tensors import Array
from orchestrator.networks.layers import FrameFilters
from orchestrator.registry import OBJECTIVES
from orchestrator.runtime.noise import Noise

_LAYERS_IN_A_DRAW = 8
_MASKS = 256


class Dropout:
    """One serves one pass, through layers [utterance, frame, unit]."""

    def __init__(self, proportion: float, noise: Noise) -> None:
        self._proportion, self.noise = proportion, noise
        # By the layer's width.
        self._factors: dict[int, list[Tensor]] = {}
        self._masks: dict[int, Tensor] = {}
        self._picks: list[Tensor] = []

    def __call__(self, hidden: Tensor) -> Tensor:
        """Kaldi's continuous dropout: each unit is scaled by one random factor for a whole utterance."""
        if not self._factors.get(width := hidden.shape[2]):
            draws = self.noise.uniform(_LAYERS_IN_A_DRAW * width)[:, None]
            factors = draws.mul_(4 * self._proportion).add_(1 - 2 * self._proportion)
            self._factors[width] = list(factors.to(hidden.dtype).chunk(_LAYERS_IN_A_DRAW, 2))
        return hidden * self._factors[width].pop()

    def mask(self, hidden: Tensor) -> Tensor:
        """Plain dropout's factors, at one frame rate. A frame picks from a few, as drawing all is slow."""
        _, frames, width = hidden.shape
        if width not in self._masks:
            kept = self.noise.common(_MASKS * width).view(_MASKS, width) >= self._proportion
            self._masks[width] = (kept / (1 - self._proportion)).to(hidden.dtype)
        if not self._picks:
            picks = (self.noise.uniform(frames * _LAYERS_IN_A_DRAW) * _MASKS).long()
            self._picks = list(picks.unflatten(1, (frames, _LAYERS_IN_A_DRAW)).unbind(2))
        return functional.embedding(self._picks.pop(), self._masks[width])


def output_dim(description: Mapping[str, Any]) -> int:
    """`spare_outputs` is for finding the tensors whose shape follows this number."""
    spare = int(description.get("spare_outputs", 0))
    return OBJECTIVES[description["objective"]].output_dim(description) + spare


class Network(nn.Module):
    """Maps features [utterance, frame, dim] to logits [utterance, output frame, unit].

    `forward(features, output_frames, dropout=None)` must not let padding change an utterance's output.
    """

    margins = 0, 0
    """Frames before and after those of the outputs that `features` must bring."""
    capturable = True
    """Whether a training pass can be replayed, which runs none of its Python."""
    takes_padding = True
    """Whether padding leaves a training pass as it is. With batch-norm it does not."""
    draws_noise = False
    """Whether it needs `dropout.noise`, whatever the option `dropout` says."""
    runs_in_16_bits = False
    """Whether it trains as well with every weight cast as under autocast."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        super().__init__()
        self.subsampling: int = description["frame_subsampling_factor"]
        self.description = description

    @property
    def label_stride(self) -> int:
        """How many frames apart the labels of a chunk are, and so the outputs for it."""
        return 1

    @staticmethod
    def grown(
        description: Mapping[str, Any], weights: Mapping[str, Array], size: Mapping[str, Any], seed: int
    ) -> tuple[dict[str, Any], dict[str, Array]]:
        """The model at the `size` that the training plan gives for an iteration."""
        return dict(description), dict(weights)

    def scores(self, logits: Tensor) -> Tensor:
        """What the decoder reads."""
        return OBJECTIVES[self.description["objective"]].criterion.scores(logits, self.description)

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        """Surrounds a step, for a network that draws random numbers of its own."""
        return nullcontext()

    def after_step(self, steps: int) -> None:
        """Follows each step of the optimiser, for weights that have a constraint."""

    def finish(self, posteriors: Iterable[Tensor]) -> None:
        """Last touches to a combined model, given its posteriors [frame, unit] on some training data."""


class PlainNetwork(Network):
    """One that scales its input to a deviation of 1, and starts from random weights."""

    input_scale: Tensor
    output: nn.Linear

    def __init__(self, description: Mapping[str, Any]) -> None:
        super().__init__(description)
        self.register_buffer("input_scale", torch.ones(description["feature_dim"]))

    def provenance(self) -> dict[str, Any]:
        """What a first model adds to its description."""
        return {}

    def initialise(self, generator: torch.Generator) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                bound = layer.in_features**-0.5
                nn.init.uniform_(layer.weight, -bound, bound, generator)
                nn.init.uniform_(layer.bias, -bound, bound, generator)
            elif isinstance(layer, FrameFilters):
                bound = layer.filters.shape[3] ** -0.5
                nn.init.uniform_(layer.filters, -bound, bound, generator)

    def hidden_matrices(self) -> set[str]:
        matrices = (item for item in self.named_parameters() if item[1].ndim == 2)
        return {name for name, matrix in matrices if matrix is not self.output.weight}
