"""Wraps the module, so that a job with it is as pure a function as with korch's own networks."""

import copy
import inspect
import random
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.base.console import warn
from orchestrator.errors import KorchError
from orchestrator.networks.base import Dropout, PlainNetwork, output_dim
from orchestrator.networks.user.loading import blaming, load_class
from orchestrator.networks.user.protocol import check_behaviour, check_logits, check_state

# A user's code draws on the global generators, which jobs that share a card have in common.
_TURN = threading.RLock()


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """One thread at a time has the generators of torch, numpy and Python, and leaves them as they were."""
    cards = [device] if device and device.type == "cuda" else []
    with _TURN, torch.random.fork_rng(devices=cards):
        states = random.getstate(), np.random.get_state()
        # On the CPU torch reads only 32 bits of a seed.
        seed %= 2**32
        torch.default_generator.manual_seed(seed)
        if cards:
            torch.cuda.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


class UserNetwork(PlainNetwork):
    def __init__(self, description: Mapping[str, Any]) -> None:
        super().__init__(description)
        self._name = description["model"]
        self._class, self._source = load_class(self._name)
        self._edited = self._source != description.get("source", self._source)
        if self._edited:
            warn(f"the source of {self._name} has changed since this model was trained")
        self._outputs = output_dim(description)
        # What the module draws and does not store is then the same in every worker.
        self.module = self._build(0, self._outputs)
        check_state(self._name, self.module)
        # A replay would repeat whatever its Python chose once, such as the layers to skip.
        self.capturable = getattr(self.module, "capturable", False) is True

    def provenance(self) -> dict[str, Any]:
        return {"source": self._source}

    def initialise(self, generator: torch.Generator) -> None:
        self.module.load_state_dict(self._build(generator.initial_seed(), self._outputs).state_dict())
        with torch.no_grad():
            check_behaviour(self._name, self, self.description["feature_dim"])

    def hidden_matrices(self) -> set[str]:
        """Convolutions count, unless each has a channel to itself. The output layer grows with the units."""
        wider = dict(self._build(0, self._outputs + 1).named_parameters())
        return {
            f"module.{name}"
            for name, value in self.module.named_parameters()
            if value.ndim > 1 and min(value.shape[:2]) > 1 and value.shape == wider.get(name, value).shape
        }

    def forward(self, features: Tensor, output_frames: Tensor, dropout: Dropout | None = None) -> Tensor:
        frames = (features.shape[1] + self.subsampling - 1) // self.subsampling
        padding = frames * self.subsampling - features.shape[1]
        inputs = functional.pad(features * self.input_scale, (0, 0, 0, padding))
        with blaming(self._name, "calling forward(features, lengths)"):
            logits = self.module(inputs, output_frames * self.subsampling)
        check_logits(self._name, logits, inputs, self.subsampling, self._outputs)
        kept: Tensor = logits[:, :frames]
        return kept

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        if self._edited:
            raise KorchError(
                f"the source of {self._name} has changed since training began. "
                "Put it back, or add stage=train to train again from the start."
            )
        return seeded(seed, self.input_scale.device)

    def _build(self, seed: int, outputs: int) -> nn.Module:
        offered = {name: self.description[name] for name in ("hidden_dim", "num_hidden_layers")}
        offered["subsampling"] = self.subsampling
        wanted = inspect.signature(self._class).parameters
        named = {name: value for name, value in offered.items() if name in wanted}
        # The module may change what it is given, and is built more than once.
        named |= copy.deepcopy(self.description.get("model_options", {}))
        with seeded(seed), blaming(self._name, "calling __init__(feature_dim, num_outputs)"):
            return self._class(self.description["feature_dim"], outputs, **named)
