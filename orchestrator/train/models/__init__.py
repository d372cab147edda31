"""The networks, and how one is made from its stored description."""

from collections.abc import Mapping
from typing import Any

from orchestrator.train.models.network import Network
from orchestrator.train.models.pnorm import Pnorm
from orchestrator.train.models.tdnn import Tdnn

MODELS: dict[str, type[Network]] = {"tdnn": Tdnn, "pnorm": Pnorm}


def build_network(description: Mapping[str, Any]) -> Network:
    return MODELS[description["model"]](description)
