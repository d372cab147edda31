"""Dense layers around one LSTM that reads forwards, as in Mozilla's DeepSpeech."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.networks.base import Dropout, PlainNetwork, output_dim

# DeepSpeech sees 9 frames to either side, and its frames are twice as far apart as Kaldi's.
_CONTEXT, _SPACING = 9, 2
_RELU_CLIP = 20.0


class DeepSpeech(PlainNetwork):
    def __init__(self, description: Mapping[str, Any]) -> None:
        super().__init__(description)
        width = description["hidden_dim"]
        # The LSTM and the layer after it are hidden layers too.
        further = [width] * (description["num_hidden_layers"] - 3)
        inputs = [(2 * _CONTEXT + 1) * description["feature_dim"], *further]
        self.before = nn.ModuleList(_Dense(size, width) for size in inputs)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.after = _Dense(width, width)
        self.output = nn.Linear(width, output_dim(description))

    def initialise(self, generator: torch.Generator) -> None:
        super().initialise(generator)
        bound = self.lstm.hidden_size**-0.5
        for parameter in self.lstm.parameters():
            nn.init.uniform_(parameter, -bound, bound, generator)

    def forward(self, features: Tensor, output_frames: Tensor, dropout: Dropout | None = None) -> Tensor:
        reach = _CONTEXT * _SPACING
        padded = functional.pad(features * self.input_scale, (0, 0, reach, reach))
        hidden = padded.unfold(1, 2 * reach + 1, self.subsampling)[..., ::_SPACING].flatten(2)
        drop = dropout or (lambda kept: kept)
        for layer in self.before:
            hidden = drop(layer(hidden))
        # Padding comes last, so it reaches no frame of the utterance.
        logits: Tensor = self.output(drop(self.after(self.lstm(hidden)[0])))
        return logits


class _Dense(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.affine = nn.Linear(inputs, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, hidden: Tensor) -> Tensor:
        active = self.affine(hidden).clamp(0.0, _RELU_CLIP)
        normalised: Tensor = self.norm(active).to(active.dtype)
        return normalised
