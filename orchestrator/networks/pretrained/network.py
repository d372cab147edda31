"""A pretrained encoder under a TDNN.

Frozen weights are buffers outside `state_dict`. So no checkpoint, job or merge has them, and each worker
reads them once from where the encoder came from. Only an export's network has them inside.
"""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.errors import InputError
from orchestrator.experiment.model_file import read_model
from orchestrator.networks.base import Dropout, PlainNetwork
from orchestrator.networks.layers import speech_mask
from orchestrator.networks.pretrained.encoders import build_encoder
from orchestrator.networks.pretrained.source import Encoder
from orchestrator.networks.tdnn import Tdnn
from orchestrator.runtime.worker_state import load

# Input frames for each of the encoder's outputs.
_STRIDE = 2
# This part at either end of a window is only context: 2 s of 30.
_CONTEXT_PART = 15


class Pretrained(PlainNetwork):
    """Its input goes in unscaled."""

    # The frozen start changes what a step launches, and kernels of this size gain little from a graph.
    capturable = False

    def __init__(self, description: Mapping[str, Any]) -> None:
        super().__init__(description)
        self._source = source = Encoder.of(description)
        holds_frozen = description.get("holds_frozen", False)
        weights = None if holds_frozen else source.weights()
        self.encoder = build_encoder(source, None if source.is_in_export else weights).eval()
        trained = set(self.encoder.layers[description["frozen_layers"] :].modules())
        for module in self.encoder.modules():
            _own_weights(module, frozen=module not in trained, stored=holds_frozen)
        if weights and source.is_in_export:
            self._take_frozen(weights)
        shape = {"feature_dim": source.width, "frame_subsampling_factor": self.subsampling // _STRIDE}
        self.head = Tdnn({**description, **shape})

    def _take_frozen(self, export: Path) -> None:
        model, frozen = read_model(export), dict(self.encoder.named_buffers("encoder"))
        revision = model.fields["network"].get("model_revision")
        if revision != self._source.revision or not frozen.keys() <= model.tensors.keys():
            raise InputError(export, None, "it is not the export that training started from. Put that back.")
        load(frozen, model.tensors)

    def provenance(self) -> dict[str, Any]:
        return {"encoder": asdict(self._source)}

    def initialise(self, generator: torch.Generator) -> None:
        self.head.initialise(generator)

    def train(self, mode: bool = True) -> Self:
        """The encoder's own dropout stays off, since it draws on the global generator."""
        self.training = mode
        self.head.train(mode)
        return self

    def forward(self, features: Tensor, output_frames: Tensor, dropout: Dropout | None = None) -> Tensor:
        outputs = (features.shape[1] + self.subsampling - 1) // self.subsampling
        features = functional.pad(features, (0, 0, 0, outputs * self.subsampling - features.shape[1]))
        lengths = output_frames * (self.subsampling // _STRIDE)
        hidden = self._in_windows(torch.unflatten(features, 1, (-1, _STRIDE)), lengths)
        logits: Tensor = self.head(hidden * speech_mask(hidden, lengths), output_frames, dropout)
        return logits

    def _in_windows(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Encodes [utterance, frame, stride, dim]. Windows overlap, and begin at fixed times."""
        frames, longest = features.shape[1], self.encoder.most_frames
        context = longest // _CONTEXT_PART
        hop, times = longest - 2 * context, torch.arange(frames, device=features.device)
        count, width = torch.sym_max(frames - context - 1, 0) // hop + 1, torch.sym_min(frames, longest)
        offsets = torch.arange(width, device=features.device)
        places = torch.arange(count, device=features.device)[:, None] * hop + offsets
        spoken = places < lengths[:, None, None]
        windows = features[:, places.clamp(max=frames - 1)] * spoken[..., None, None]
        # A window of nothing but padding still needs a frame to attend to.
        hidden = self.encoder(windows.flatten(2, 3).flatten(0, 1), (spoken | (offsets == 0)).flatten(0, 1))
        window = (times - context).clamp(min=0) // hop
        joined: Tensor = hidden.reshape(features.shape[0], -1, hidden.shape[2])
        return joined.index_select(1, times + window * (width - hop))


def _own_weights(module: nn.Module, *, frozen: bool, stored: bool) -> None:
    """They are copied, since the library leaves them in a mapping of the file."""
    for name, weight in list(module.named_parameters(recurse=False)):
        delattr(module, name)
        if frozen:
            module.register_buffer(name, weight.detach().clone(), persistent=stored)
        else:
            module.register_parameter(name, nn.Parameter(weight.detach().clone()))
