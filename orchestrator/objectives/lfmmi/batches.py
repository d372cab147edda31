"""What a worker takes from the egs of LF-MMI: the number of pdfs, and the graphs of each minibatch."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.base.tensors import Array
from orchestrator.egs.index import Egs
from orchestrator.objectives.lfmmi.egs import read_graph_maker
from orchestrator.objectives.lfmmi.graphs import GraphMaker
from orchestrator.objectives.lfmmi.loss import ChainMinibatch
from orchestrator.objectives.lfmmi.numerators import StoredNumerators, has_numerators
from orchestrator.runtime.cache import Lane
from orchestrator.runtime.device import Device
from orchestrator.runtime.forward_backward import Denominator
from orchestrator.runtime.minibatch import Minibatch
from orchestrator.runtime.packing import Graph, pack_numerators


def chain_description(description: Mapping[str, Any], egs: Path) -> dict[str, int]:
    """What a model's description needs besides, if it is a chain model's."""
    return {"num_pdfs": read_graph_maker(egs).tree.num_pdfs} if description["objective"] == "lfmmi" else {}


class Supervisor:
    def __init__(self, maker: GraphMaker, settings: Mapping[str, Any], device: Device) -> None:
        graph, shares = maker.denominator()
        leak = settings["leaky_hmm_coefficient"] * shares
        self._denominator = Denominator(graph, leak, maker.tree.num_pdfs, device)
        self._weights = settings["l2_regularize"], settings["xent_regularize"]
        self._maker, self._device = maker, device

    def supervise(self, minibatch: Minibatch, transcripts: Sequence[Array]) -> ChainMinibatch:
        """Makes their numerators, which is slow."""
        graphs = [Graph.of_units(self._maker.numerator(labels.tolist())) for labels in transcripts]
        return self.attach(minibatch, graphs)

    def attach(self, minibatch: Minibatch, numerators: Sequence[Graph]) -> ChainMinibatch:
        tensors = map(self._device.stage, pack_numerators(numerators))
        fields: list[Any] = [*vars(minibatch).values(), *tensors, self._denominator, *self._weights]
        return ChainMinibatch(*fields)


def supervision_reader(
    lane: Lane, payload: Mapping[str, Any], name: str, egs: Egs
) -> Callable[[Minibatch, Array], ChainMinibatch]:
    """Adds their graphs to a minibatch of these examples of `egs`, a selection from the set `name`."""
    directory = Path(payload["egs"])
    supervisor = lane.keep(
        "supervisor", directory, lambda: Supervisor(read_graph_maker(directory), payload, lane.device)
    )
    # The egs of korch 0.1 have only the words.
    if not has_numerators(directory, name):
        return lambda minibatch, examples: supervisor.supervise(minibatch, list(map(egs.labels_of, examples)))
    stored = lane.keep(f"{name} numerators", directory, lambda: StoredNumerators(directory, name))
    return lambda minibatch, examples: supervisor.attach(
        minibatch, [stored[row] for row in egs.rows[examples].tolist()]
    )
