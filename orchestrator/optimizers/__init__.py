"""The optimisers inside a job, and their options. The modules beside this one need torch."""

import pkgutil
from typing import TYPE_CHECKING, cast

from orchestrator.options import Options, Part, Section, option
from orchestrator.registry import OPTIMIZERS

if TYPE_CHECKING:
    from orchestrator.networks.base import Network
    from orchestrator.networks.pretrained.network import Pretrained
    from orchestrator.optimizers.base import JobOptimizer


class OptimizerSpec(Part):
    build: str
    """What makes the `JobOptimizer` from the network and the options, as `module:function`."""


def build_optimizer(network: "Network", options: Options) -> "JobOptimizer":
    build = pkgutil.resolve_name(OPTIMIZERS[options.optimizer].build)
    if "frozen_layers" in network.description:
        from orchestrator.optimizers.fine_tuning import FineTuning

        return FineTuning(cast("Pretrained", network), options, build)
    built: JobOptimizer = build(network, options)
    return built


class MuonOptions(Section):
    weight_decay: float = option(0.1, "train", "Decay of weight matrices, per unit of rate.", ge=0)
    newton_schulz_steps: int = option(3, "train", "Muon: how closely it orthogonalises.", ge=1, le=10)


class MuonSpec(OptimizerSpec):
    build, sections = "orchestrator.optimizers.muon:muon", (MuonOptions,)


class AdamSpec(MuonSpec):
    build = "orchestrator.optimizers.muon:adam"


class NaturalSgdOptions(Section):
    max_change_per_sample: float = option(0.075, "train", "Caps a layer's change. 0 is off.", ge=0)
    max_relative_change: float = option(
        0.03,
        "train",
        "Caps the part of a hidden layer's step that the examples share, relative to its weights. 0 is off.",
        ge=0,
    )
    alpha: float = option(4.0, "train", "Natural gradient: the smoothing of its estimate.", gt=0)
    num_samples_history: float = option(2000.0, "train", "Natural gradient: its memory, in samples.", gt=0)
    update_period: int = option(4, "train", "Natural gradient: minibatches between estimates.", ge=1)
    precondition_rank_in: int = option(20, "train", "Natural gradient: the rank for inputs.", ge=1)
    precondition_rank_out: int = option(80, "train", "Natural gradient: the rank for derivatives.", ge=1)


class NaturalSgdSpec(OptimizerSpec):
    family, sections = "nnet2", (NaturalSgdOptions,)
    build = "orchestrator.optimizers.natural:NaturalSgd"


class SgdSpec(NaturalSgdSpec):
    build = "orchestrator.optimizers.natural:sgd"
