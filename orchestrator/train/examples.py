"""A set's examples as minibatches on the device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from orchestrator.base.tensors import Array
from orchestrator.egs.index import Egs
from orchestrator.egs.pieces import Pieces, Section, evenly_spaced, in_length_order
from orchestrator.networks.base import Network
from orchestrator.runtime.minibatch import Minibatch, read_ahead, read_minibatch
from orchestrator.runtime.worker_state import WorkerState
from orchestrator.train.tasks import ExamplesTask


class Examples(ABC):
    @abstractmethod
    def piece(self, piece: int, per_epoch: int, minibatch_size: int) -> tuple[Iterator[Minibatch], int]:
        """A job's minibatches, and the number of their frames, or 0 to have them counted."""

    @abstractmethod
    def whole(self, most: int | None = None) -> Iterator[Minibatch]:
        """Each example once, or those of the `most` utterances."""


class IndexedExamples(Examples):
    """Those of korch's own egs, which are an index into the features."""

    def __init__(self, worker: WorkerState, task: ExamplesTask, network: Network, name: str) -> None:
        self._worker, self._network, self._name = worker, network, name
        self._task, self._options = task, task.options
        self.egs = worker.egs(task.egs, name)
        self._features = worker.features(task.features, network.description)

    def _sample(self, most: int | None) -> Egs:
        return self.egs.select(evenly_spaced(len(self.egs), most or len(self.egs)))

    def _section(self, piece: int, per_epoch: int) -> tuple[Section, int, Array, Array]:
        """The piece's section, its number there, and the section's examples and their frames."""
        section, number = Section.holding(piece, len(self.egs), per_epoch, self._options.seed)

        def read() -> tuple[Array, Array]:
            examples = section.examples()
            return examples, self.egs.frames.take(examples)

        return section, number, *self._worker.keep("section", (self.egs, section), read)

    def _stream(self, read: Callable[[Array], Minibatch], requests: Sequence[Array]) -> Iterator[Minibatch]:
        worker = self._worker
        return (each.to(worker.device) for each in read_ahead(worker.reader, read, requests, worker.readers))


class Utterances(IndexedExamples):
    def piece(self, piece: int, per_epoch: int, minibatch_size: int) -> tuple[Iterator[Minibatch], int]:
        section, number, examples, frames = self._section(piece, per_epoch)
        cut = section.pieces, self._options.minibatch_size, section.seed
        pieces = self._worker.keep("pieces", (self.egs, section, cut), lambda: Pieces(frames, *cut))
        requests = pieces.minibatches(number, minibatch_size)
        own = np.sort(np.concatenate(requests))
        egs = self.egs.select(examples[own])
        renumbered = [own.searchsorted(each) for each in requests]
        return self._stream(self._reader(egs), renumbered), int(egs.frames.sum())

    def whole(self, most: int | None = None) -> Iterator[Minibatch]:
        egs = self._sample(most)
        return self._stream(self._reader(egs), in_length_order(egs.frames, self._options.minibatch_size))

    def _reader(self, egs: Egs) -> Callable[[Array], Minibatch]:
        features, network = self._features, self._network

        def read(examples: Array) -> Minibatch:
            rows = egs.rows[examples].tolist()
            return read_minibatch(
                lambda number, out: features.read_into(rows[number], out),
                list(map(features.frames_of, rows)),
                features.dim,
                list(map(egs.labels_of, examples.tolist())),
                network.subsampling,
                self._worker.device,
                network.margins,
            )

        return read
