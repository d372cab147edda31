"""A user's torch module as a network. docs/reference/models.md has the protocol."""

from typing import Annotated

from pydantic import BeforeValidator, JsonValue

from orchestrator.errors import KorchError
from orchestrator.networks import NetworkSpec, WidthOptions
from orchestrator.networks.user.source import is_user_module, meant_module
from orchestrator.options import Options, option
from orchestrator.options.section import as_mapping
from orchestrator.registry import USER_MODULE


class UserOptions(WidthOptions):
    model_options: Annotated[dict[str, JsonValue], BeforeValidator(as_mapping)] = option(
        {}, "network", "A mapping of a network's [own options](models.md#a-networks-own-options)."
    )


class UserSpec(NetworkSpec):
    module, sections = "orchestrator.networks.user.adapter:UserNetwork", (UserOptions,)

    def check(self, options: Options) -> None:
        if (meant := meant_module(options.model)) or not is_user_module(options.model):
            raise KorchError(
                f"model={options.model} is not module:Class. Write model={meant or USER_MODULE}."
            )
