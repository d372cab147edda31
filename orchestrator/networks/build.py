"""The networks, and how one is made from its stored description."""

from collections.abc import Mapping
from typing import Any

from orchestrator.networks.base import Network
from orchestrator.networks.deepspeech import DeepSpeech
from orchestrator.networks.tdnn import Tdnn
from orchestrator.networks.tdnnf import Tdnnf
from orchestrator.networks.user.adapter import UserNetwork
from orchestrator.networks.user.source import is_user_module
from orchestrator.objectives.nnet2.network import Pnorm

MODELS: dict[str, type[Network]] = {"tdnn": Tdnn, "tdnnf": Tdnnf, "pnorm": Pnorm, "deepspeech": DeepSpeech}


def network_class(description: Mapping[str, Any]) -> type[Network]:
    return UserNetwork if is_user_module(description["model"]) else MODELS[description["model"]]


def build_network(description: Mapping[str, Any]) -> Network:
    return network_class(description)(description)
