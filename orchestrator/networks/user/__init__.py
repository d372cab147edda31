"""A user's torch module as a network. docs/reference/models.md has the protocol."""

from orchestrator.errors import KorchError
from orchestrator.networks import NetworkSpec, WidthOptions
from orchestrator.networks.user.source import is_user_module, meant_module
from orchestrator.options import Options
from orchestrator.registry import USER_MODULE


class UserSpec(NetworkSpec):
    module, sections = "orchestrator.networks.user.adapter:UserNetwork", (WidthOptions,)

    def check(self, options: Options) -> None:
        if (meant := meant_module(options.model)) or not is_user_module(options.model):
            raise KorchError(
                f"model={options.model} is not module:Class. Write model={meant or USER_MODULE}."
            )
