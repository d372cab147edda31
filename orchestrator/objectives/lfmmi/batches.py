"""LF-MMI in the worker: the graphs of each minibatch, and the criterion."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from orchestrator.base.tensors import Array
from orchestrator.egs.index import Egs
from orchestrator.networks.base import Network
from orchestrator.objectives.lfmmi import ChainOptions
from orchestrator.objectives.lfmmi.graphs import GraphMaker
from orchestrator.objectives.lfmmi.loss import ChainMinibatch, chain_scores, kernel_lfmmi, lfmmi
from orchestrator.objectives.lfmmi.numerators import StoredNumerators, has_numerators
from orchestrator.options import Options
from orchestrator.runtime.device import Device
from orchestrator.runtime.forward_backward import Denominator
from orchestrator.runtime.minibatch import Minibatch
from orchestrator.runtime.packing import Graph, pack_numerators
from orchestrator.train.criterion import Criterion
from orchestrator.train.examples import Utterances
from orchestrator.train.tasks import MeasureTask


class Supervisor:
    def __init__(self, maker: GraphMaker, options: Options, device: Device) -> None:
        settings = ChainOptions.of(options)
        graph, shares = maker.denominator()
        leak = settings.leaky_hmm_coefficient * shares
        self._denominator = Denominator(Graph.of_units(graph, leak), maker.tree.num_pdfs, device)
        self._weights = settings.l2_regularize, settings.xent_regularize
        self._maker, self._device = maker, device

    def supervise(self, minibatch: Minibatch, transcripts: Sequence[Array]) -> ChainMinibatch:
        """Makes their numerators, which is slow."""
        graphs = [Graph.of_units(self._maker.numerator(labels.tolist())) for labels in transcripts]
        return self.attach(minibatch, graphs)

    def attach(self, minibatch: Minibatch, numerators: Sequence[Graph]) -> ChainMinibatch:
        tensors = map(self._device.stage, pack_numerators(numerators))
        fields: list[Any] = [*vars(minibatch).values(), *tensors, self._denominator, *self._weights]
        return ChainMinibatch(*fields)


class _SupervisedUtterances(Utterances):
    def _reader(self, egs: Egs) -> Callable[[Array], Minibatch]:
        read, worker, directory, name = super()._reader(egs), self._worker, self._task.egs, self._name
        supervisor = worker.keep(
            "supervisor",
            directory,
            lambda: Supervisor(GraphMaker.read(directory), self._options, worker.device),
        )
        # The egs of korch 0.1 have only the words.
        if not has_numerators(directory, name):
            return lambda examples: supervisor.supervise(read(examples), list(map(egs.labels_of, examples)))
        stored = worker.keep(f"{name} numerators", directory, lambda: StoredNumerators(directory, name))
        return lambda examples: supervisor.attach(
            read(examples), [stored[row] for row in egs.rows[examples].tolist()]
        )


class ChainCriterion(Criterion):
    loss, kernel = staticmethod(lfmmi), staticmethod(kernel_lfmmi)
    examples = _SupervisedUtterances

    def scores(self, logits: Tensor, description: Mapping[str, Any]) -> Tensor:
        return chain_scores(logits, description.get("xent_score_weight", 0.0))

    def describe(self, egs: Path) -> dict[str, Any]:
        tree = GraphMaker.read(egs).tree
        return {"num_pdfs": tree.num_pdfs, "biphones": [list(each) for each in tree.biphones]}

    def made_up_minibatch(
        self, task: MeasureTask, network: Network, device: Device, stretch: float
    ) -> Minibatch:
        minibatch = super().made_up_minibatch(task, network, device, stretch)
        maker = GraphMaker.read(task.egs)
        words = np.resize(np.arange(len(maker.words)), int(stretch * len(maker.words)))
        return Supervisor(maker, task.options, device).supervise(
            minibatch, [words] * task.options.minibatch_size
        )
