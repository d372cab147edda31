"""The networks that an objective can train, and their options. The modules beside this one need torch."""

import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from orchestrator.errors import KorchError
from orchestrator.options import Options, Part, Section, names_in, option
from orchestrator.registry import NETWORKS

if TYPE_CHECKING:
    from orchestrator.base.tensors import Array
    from orchestrator.networks.base import Network


class NetworkSpec(Part):
    module: str
    """The `Network`, as `module:Class`. Its description has the options of the group `network`."""

    def network_class(self) -> "type[Network]":
        found: type[Network] = pkgutil.resolve_name(self.module)
        return found

    def after_merge(self, tensors: Mapping[str, "Array"]) -> None:
        """Mends a mean of models in place, if the weights have a constraint. The loop has no torch."""


def network_options(options: Options) -> dict[str, Any]:
    """They begin a model's description."""
    return options.model_dump(
        include={*names_in("network")} - options.unused() | {"frame_subsampling_factor"}
    )


def build_network(description: Mapping[str, Any]) -> "Network":
    return NETWORKS[description["model"]].network_class()(description)


class WidthOptions(Section):
    hidden_dim: int = option(256, "network", "The width of a hidden layer.", ge=1, le=16384)


class TdnnOptions(WidthOptions):
    conv_channels: int = option(
        0,
        "network",
        "Filters that a TDNN slides along the frequencies. Fitted: 32 for `fbank`.",
        ge=0,
        le=1024,
    )


class TdnnfOptions(TdnnOptions):
    bottleneck_dim: int = option(64, "network", "The width between a `tdnnf` layer's factors.", ge=1)


class TdnnSpec(NetworkSpec):
    module, sections = "orchestrator.networks.tdnn:Tdnn", (TdnnOptions,)


class TdnnfSpec(NetworkSpec):
    module, sections = "orchestrator.networks.tdnnf:Tdnnf", (TdnnfOptions,)

    def check(self, options: Options) -> None:
        own = TdnnfOptions.of(options)
        if own.bottleneck_dim > 2 * own.hidden_dim:
            raise KorchError(
                f"bottleneck_dim={own.bottleneck_dim} is wider than the two frames of "
                f"hidden_dim={own.hidden_dim} that go into it. Set it to about {-(-own.hidden_dim // 4)}."
            )

    def after_merge(self, tensors: Mapping[str, "Array"]) -> None:
        from orchestrator.networks.constraint import constrain

        constrain(tensors)


class DeepSpeechSpec(NetworkSpec):
    module, sections = "orchestrator.networks.deepspeech:DeepSpeech", (WidthOptions,)
