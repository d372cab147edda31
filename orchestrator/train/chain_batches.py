"""What a worker takes from the egs of LF-MMI: the number of pdfs, and the graphs of each minibatch."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from orchestrator.chain.graphs import GraphMaker
from orchestrator.egs.chain import read_graph_maker
from orchestrator.egs.index import Egs
from orchestrator.tensors import Array
from orchestrator.train.device import Device
from orchestrator.train.forward_backward import Denominator, Numerators
from orchestrator.train.lane import Lane
from orchestrator.train.minibatch import Minibatch
from orchestrator.train.objectives.lfmmi import ChainMinibatch, Supervision

# A small corpus, whose epochs are many, makes each graph once.
_NUMERATORS_KEPT = 4096


def chain_description(description: Mapping[str, Any], egs: Path) -> dict[str, int]:
    """What a model's description needs besides, if it is a chain model's."""
    return {"num_pdfs": read_graph_maker(egs).tree.num_pdfs} if description["objective"] == "lfmmi" else {}


class Supervisor:
    def __init__(self, maker: GraphMaker, settings: Mapping[str, Any], device: Device) -> None:
        graph, shares = maker.denominator()
        leak = settings["leaky_hmm_coefficient"] * shares
        self._denominator = Denominator(graph, leak, maker.tree.num_pdfs, device)
        self._numerator = lru_cache(_NUMERATORS_KEPT)(maker.numerator)
        self._weights = settings["l2_regularize"], settings["xent_regularize"]
        self._device = device

    def supervise(self, minibatch: Minibatch, transcripts: Sequence[Array]) -> ChainMinibatch:
        graphs = [self._numerator(tuple(labels.tolist())) for labels in transcripts]
        supervision = Supervision(Numerators.of(graphs, self._device), self._denominator, *self._weights)
        return ChainMinibatch(**vars(minibatch), supervision=supervision)


def supervision_reader(
    lane: Lane, payload: Mapping[str, Any], name: str, egs: Egs
) -> Callable[[Minibatch, Array], ChainMinibatch]:
    """Adds their graphs to a minibatch of these examples of `egs`, a selection from the set `name`."""
    supervisor = lane.keep(
        "supervisor",
        payload["egs"],
        lambda: Supervisor(read_graph_maker(Path(payload["egs"])), payload, lane.device),
    )
    return lambda minibatch, examples: supervisor.supervise(minibatch, list(map(egs.labels_of, examples)))
