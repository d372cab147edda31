"""The networks that an objective can train, and their options. The modules beside this one need torch."""

import difflib
import pkgutil
from collections.abc import Collection, Container, Mapping
from typing import TYPE_CHECKING, Any

from orchestrator.errors import KorchError
from orchestrator.options import Options, Part, Section, names_in, option, option_fields
from orchestrator.options.scaling import Speech, size_for, training_for
from orchestrator.options.section import as_mapping
from orchestrator.registry import NETWORKS

if TYPE_CHECKING:
    from orchestrator.base.tensors import Array
    from orchestrator.networks.base import Network

MODEL_OPTIONS = "model_options"


class NetworkSpec(Part):
    module: str
    """The `Network`, as `module:Class`. Its description has the options of the group `network`."""
    best_objective: str | None = None
    """What it trains with if the user names none, and the corpus allows."""

    def network_class(self) -> "type[Network]":
        found: type[Network] = pkgutil.resolve_name(self.module)
        return found

    def check_ready_made(self, data: str) -> None:
        """Raises if the features of `data` may not come from its `feats.scp`."""

    def settled(self, options: Options, inherited: Mapping[str, Any]) -> dict[str, Any]:
        """Defaults that depend on the name after the colon. It raises here if that cannot be had.

        `inherited` is what the description takes from that of `init_model`.
        """
        return {}

    def fitted(self, options: Options, chosen: Collection[str], speech: Speech) -> dict[str, Any]:
        """Defaults for so much training speech, in place of the objective's."""
        return {}

    def standalone(
        self, description: Mapping[str, Any], weights: Mapping[str, "Array"]
    ) -> tuple[dict[str, Any], dict[str, "Array"]]:
        """The model for an export, with any weights that its checkpoints leave out."""
        return dict(description), dict(weights)

    def after_merge(self, tensors: Mapping[str, "Array"]) -> None:
        """Mends a mean of models in place, if the weights have a constraint. The loop has no torch."""


def network_options(options: Options) -> dict[str, Any]:
    """They begin a model's description."""
    return options.model_dump(
        include={*names_in("network")} - options.unused() | {"frame_subsampling_factor"}
    )


def unfolded(values: Mapping[str, Any], model: object, from_files: Container[str] = ()) -> dict[str, Any]:
    """What `model_options` says of a declared option counts as that option. A network may take the rest."""
    try:
        nested = as_mapping(values[MODEL_OPTIONS])
    except (KeyError, ValueError):
        return dict(values)
    takes_rest = model in NETWORKS and MODEL_OPTIONS in NETWORKS[str(model)].fields()
    specs = [NETWORKS[str(model)]] if takes_rest else NETWORKS.values()
    declared = {"num_hidden_layers", *(name for spec in specs for name in spec.fields())} - {MODEL_OPTIONS}
    rest = {name: value for name, value in nested.items() if name not in declared}
    if rest and not takes_rest:
        (nearest,) = difflib.get_close_matches(name := min(rest), declared, 1, 0)
        fix = f"Set {name} outside the mapping." if name in option_fields() else f"Did you mean {nearest}?"
        raise KorchError(f"{MODEL_OPTIONS} has {name!r}, which is no network's option. {fix}")
    flat = {name: value for name, value in values.items() if name != MODEL_OPTIONS}
    # What is typed counts before what a file says.
    typed = {name for name in flat if MODEL_OPTIONS in from_files and name not in from_files}
    for name in sorted(declared & nested.keys() & flat.keys()):
        is_tie = (name in from_files) == (MODEL_OPTIONS in from_files)
        if is_tie and flat[name] is not None and str(flat[name]) != str(nested[name]):
            raise KorchError(f"{name} is {flat[name]}, and {nested[name]} in {MODEL_OPTIONS}. Keep only one.")
    flat |= {name: value for name, value in nested.items() if name in declared - typed}
    return flat | ({MODEL_OPTIONS: rest} if takes_rest else {})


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


class BlockOptions(TdnnOptions):
    kernel_size: int = option(
        15, "network", "Output frames in a block's convolution. It is odd. Fitted for `gcnn`.", ge=1, le=255
    )


class ConformerOptions(BlockOptions):
    num_heads: int = option(4, "network", "Attention heads in a `conformer` block.", ge=1, le=256)
    attention_context: int = option(
        32, "network", "Output frames to either side that a block's attention sees.", ge=1, le=1024
    )
    feedforward_factor: int = option(
        4, "network", "The width inside a feed-forward layer, as a multiple of `hidden_dim`.", ge=1, le=16
    )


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


class _ScaledSpec(NetworkSpec):
    best_objective = "lfmmi"

    def check(self, options: Options) -> None:
        if (size := BlockOptions.of(options).kernel_size) % 2 == 0:
            raise KorchError(f"kernel_size={size} has no middle. Set it to {size + 1}.")

    def fitted(self, options: Options, chosen: Collection[str], speech: Speech) -> dict[str, Any]:
        return training_for(speech, options, chosen)


class GcnnSpec(_ScaledSpec):
    module, sections = "orchestrator.networks.gcnn:Gcnn", (BlockOptions,)

    def fitted(self, options: Options, chosen: Collection[str], speech: Speech) -> dict[str, Any]:
        size = {name: value for name, value in size_for(speech).items() if name not in chosen}
        return size | super().fitted(options.model_copy(update=size), chosen, speech)


class ConformerSpec(_ScaledSpec):
    module, sections = "orchestrator.networks.conformer:Conformer", (ConformerOptions,)
    defaults = {"hidden_dim": 128, "num_hidden_layers": 4}

    def check(self, options: Options) -> None:
        super().check(options)
        own = ConformerOptions.of(options)
        if spare := -own.hidden_dim % (2 * own.num_heads):
            raise KorchError(
                f"hidden_dim={own.hidden_dim} does not give each of num_heads={own.num_heads} an even "
                f"width. Set it to {own.hidden_dim + spare}."
            )


class DeepSpeechSpec(NetworkSpec):
    module, sections = "orchestrator.networks.deepspeech:DeepSpeech", (WidthOptions,)
