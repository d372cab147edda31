"""`model=hf:NAME`: a pretrained encoder under a small TDNN. See docs/reference/models.md."""

import math
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator

from orchestrator.errors import KorchError
from orchestrator.networks import NetworkSpec, WidthOptions
from orchestrator.networks.pretrained.source import Encoder, require_transformers
from orchestrator.options import Options, option
from orchestrator.options.scaling import Speech, ramp_to
from orchestrator.options.section import as_text

if TYPE_CHECKING:
    from orchestrator.base.tensors import Array
    from orchestrator.networks.base import Network

# It suits whisper-tiny's width. A wider encoder, which is deeper too, gets less.
_RATE, _WIDTH = 4e-4, 384
_FROZEN_SHARE = 0.25
# A checkpoint is large, so there are few.
_ITERATIONS = 40
_FRAMES_IN_AN_HOUR = 360_000


class PretrainedOptions(WidthOptions):
    model_revision: Annotated[str | None, BeforeValidator(as_text)] = option(
        None, "network", "The encoder's commit on the hub. Unset: the newest, which the experiment keeps."
    )
    frozen_layers: int | None = option(
        None, "network", "The encoder's lowest layers, which never train. Unset: a quarter of them.", ge=0
    )
    frozen_start: float = option(
        0.05, "train", "The share of the training in which the whole encoder is frozen.", ge=0, lt=1
    )
    encoder_lrate: float | None = option(
        None, "train", "The encoder's highest learning rate. Unset: by its width.", gt=0
    )


class PretrainedSpec(NetworkSpec):
    module, sections = "orchestrator.networks.pretrained.network:Pretrained", (PretrainedOptions,)
    best_objective = "lfmmi"
    defaults = {
        "cmvn": "none",
        "frame_subsampling_factor": 2,
        "hidden_dim": 256,
        "num_hidden_layers": 2,
        "optimizer": "muon",
        "minibatch_size": 8,
        "initial_effective_lrate": 0.003,
        "final_effective_lrate": 0.0002,
        "max_models_combine": 4,
        "dropout": 0.1,
        "frequency_mask": 0.2,
        "time_mask": 0.1,
        "lm_weights": [0.4, 0.55, 0.7, 0.85, 1.0, 1.3],
        "word_insertion_penalties": [-1.0, 0.0, 1.0, 2.0],
    }

    def network_class(self) -> "type[Network]":
        require_transformers()
        return super().network_class()

    def check(self, options: Options) -> None:
        if options.frame_subsampling_factor % 2:
            raise KorchError(
                f"{options.model} gives an output for every second frame, so "
                f"frame_subsampling_factor={options.frame_subsampling_factor} is not possible. Set it to 2."
            )
        for name, allowed in (("cmvn", ["none"]), ("optimizer", ["muon", "adam"])):
            if (value := getattr(options, name)) not in allowed:
                raise KorchError(
                    f"{name}={value} does not go with {options.model}. Set it to {' or '.join(allowed)}."
                )

    def check_ready_made(self, data: str) -> None:
        raise KorchError(
            f"{data} has a feats.scp, and a pretrained encoder takes only its own features, from the audio. "
            "Give a copy of the directory without that file."
        )

    def settled(self, options: Options, inherited: Mapping[str, Any]) -> dict[str, Any]:
        require_transformers()
        revision = PretrainedOptions.of(options).model_revision
        encoder = Encoder.of({"model": options.model, "model_revision": revision, **inherited})
        encoder.weights()
        if options.feature_type not in (None, encoder.feature_type):
            raise KorchError(
                f"{options.model} has its own features, and cannot take feature_type={options.feature_type}. "
                f"Set feature_type={encoder.feature_type}."
            )
        return {
            "feature_type": encoder.feature_type,
            "model_revision": encoder.revision,
            "frozen_layers": int(_FROZEN_SHARE * encoder.layers),
            "encoder_lrate": float(f"{_RATE * min(1, _WIDTH / encoder.width) ** 1.5:.2g}"),
        }

    def fitted(self, options: Options, chosen: Collection[str], speech: Speech) -> dict[str, Any]:
        hours = speech.hours
        fitted = {"num_epochs": round(max(2, 3.5 * hours**-0.25, min(1 / hours, 30)))}
        # Jobs side by side take fewer steps in sequence, which only many hours can spare.
        fitted |= ramp_to(min(max(1, int(math.sqrt(hours))), 8), chosen)
        own = options.model_copy(update={name: value for name, value in fitted.items() if name not in chosen})
        frames = own.num_epochs * len(own.speeds) * hours * _FRAMES_IN_AN_HOUR / own.num_jobs_final
        return fitted | {"samples_per_iter": int(round(min(max(5000, frames / _ITERATIONS), 1e6), -3))}

    def standalone(
        self, description: Mapping[str, Any], weights: Mapping[str, "Array"]
    ) -> tuple[dict[str, Any], dict[str, "Array"]]:
        if description.get("holds_frozen"):
            return super().standalone(description, weights)
        encoder = self.network_class()(description).get_submodule("encoder")
        frozen = {name: each.numpy() for name, each in encoder.named_buffers("encoder")}
        whole = {"encoder": {**description["encoder"], "place": None}, "holds_frozen": True}
        return {**description, **whole}, {**weights, **frozen}
