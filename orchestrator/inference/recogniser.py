"""From a stream of features to words, on the cores and the GPU that are to be had."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from orchestrator.base.console import warn
from orchestrator.base.tensors import Array
from orchestrator.decode.forward import run_network
from orchestrator.decode.recognised import Recognised
from orchestrator.decode.search import Weights
from orchestrator.decode.searchers import AnySearcher
from orchestrator.errors import KorchError
from orchestrator.inference.workers import UseGpu, Work, Workers, held_gpu
from orchestrator.networks.base import Network
from orchestrator.runtime.device import Device, naming_faults
from orchestrator.runtime.worker_state import WorkerState, cpu_worker
from orchestrator.slots.protocol import (
    DeviceBusyError,
    DeviceLostError,
    DeviceUnusableError,
    OutOfMemoryError,
)
from orchestrator.slots.worker import JobContext


class Batch(NamedTuple):
    """Utterances that go through the network together. `label` comes back with their words."""

    label: Any
    matrices: list[Array]
    seconds: float


@dataclass
class Recogniser:
    network: Network
    network_file: Path
    searcher: AnySearcher
    weights: Weights
    times: bool
    nbest: int

    @contextmanager
    def running(self, cores: int, use_gpu: UseGpu, *other_works: Work) -> Iterator[Workers]:
        """Gives the workers of the cores, which can also do the `other_works`."""
        with ExitStack() as stack:
            self._gpu = stack.enter_context(self._gpu_worker(use_gpu))
            works = self._search, self._score_and_search, *other_works
            self._cores = stack.enter_context(closing(Workers(cores if cores > 1 else 0, works)))
            yield self._cores

    def recognise(self, batches: Iterable[Batch]) -> Iterator[tuple[Any, list[Recognised]]]:
        if not self._gpu:
            return self._cores.map(self._score_and_search, batches, _seconds)
        return self._cores.map(self._search, self._gpu.map(self._score_on_gpu, batches, _seconds), _seconds)

    @contextmanager
    def _gpu_worker(self, use_gpu: UseGpu) -> Iterator[Workers | None]:
        with held_gpu(use_gpu) as environment:
            if environment:
                with closing(Workers(1, [self._score_on_gpu], environment)) as worker:
                    if self._can_start(worker, use_gpu):
                        yield worker
                        return
        yield None

    def _can_start(self, worker: Workers, use_gpu: UseGpu) -> bool:
        try:
            list(worker.map(self._score_on_gpu, [Batch(None, [], 0)], _seconds))
        except KorchError as error:
            if use_gpu != "optional":
                raise
            warn(f"{error} Going on without it.")
            return False
        return True

    @cached_property
    def _on_gpu(self) -> tuple[WorkerState, Network]:
        worker = WorkerState(Device("cuda"))
        return worker, worker.trained_network(self.network_file)[0]

    def _score_on_gpu(self, batches: list[Batch]) -> list[Batch]:
        try:
            with naming_faults():
                return _scored(*self._on_gpu, batches)
        except (DeviceBusyError, DeviceLostError, DeviceUnusableError, OutOfMemoryError) as error:
            raise KorchError(
                f"the GPU failed: {str(error).rstrip('.')}. To leave it out, add --use-gpu no."
            ) from None

    def _score_and_search(self, batches: list[Batch]) -> list[tuple[Any, list[Recognised]]]:
        with cpu_worker() as worker:
            return self._search(_scored(worker, self.network, batches))

    def _search(self, batches: list[Batch]) -> list[tuple[Any, list[Recognised]]]:
        scores = chain.from_iterable(batch.matrices for batch in batches)
        found = self.searcher.recognise(scores, self.weights, times=self.times, nbest=self.nbest)
        return [(batch.label, list(islice(found, len(batch.matrices)))) for batch in batches]


def _scored(worker: WorkerState, network: Network, batches: Sequence[Batch]) -> list[Batch]:
    def scores(features: list[Array]) -> list[Array]:
        requests = [np.arange(len(features))] if features else []
        return [
            each for _, each in run_network(worker, network, features.__getitem__, requests, JobContext())
        ]

    return [batch._replace(matrices=scores(batch.matrices)) for batch in batches]


def _seconds(batch: Batch) -> float:
    return batch.seconds
