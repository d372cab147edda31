"""nnet3 in the worker: the first model, a job's archive, the diagnostics and the final combination."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.base.tensors import Array
from orchestrator.errors import InputError
from orchestrator.experiment.model_file import read_model, weights_of, write_model
from orchestrator.experiment.paths import TRAIN, Experiment
from orchestrator.kaldi.nnet3.acceptors import read_den_fst
from orchestrator.kaldi.nnet3.cegs import Entry, read_entries
from orchestrator.kaldi.nnet3.model import read_nnet3
from orchestrator.kaldi.nnet3.nodes import XENT
from orchestrator.kaldi.nnet3.weights import describe, tensors_of
from orchestrator.networks.base import Dropout, Network
from orchestrator.objectives.nnet3 import Nnet3Options
from orchestrator.objectives.nnet3.batches import grouped, read_chunks, shuffled
from orchestrator.objectives.nnet3.inputs import (
    COMBINATION,
    DEN_FST,
    FIRST_MODEL,
    TRAIN_SUBSET,
    VALID,
    ChainEgs,
)
from orchestrator.objectives.nnet3.logs import write_probabilities
from orchestrator.objectives.nnet3.loss import ChunkMinibatch, Weighting, chain, denominator_graph, diagnose
from orchestrator.objectives.nnet3.network import Nnet3Network
from orchestrator.objectives.nnet3.rules import MinibatchSizes, dropout_at
from orchestrator.objectives.nnet3.training import CombineTask
from orchestrator.objectives.nnet3.update import Nnet3Sgd
from orchestrator.optimizers.base import JobOptimizer
from orchestrator.runtime.forward_backward import Denominator
from orchestrator.runtime.minibatch import Minibatch, read_ahead
from orchestrator.runtime.noise import Noise
from orchestrator.runtime.worker_state import WorkerState, load, to_host
from orchestrator.slots.worker import JobContext
from orchestrator.train.criterion import Criterion, Model
from orchestrator.train.examples import Examples
from orchestrator.train.merge import Mean
from orchestrator.train.tasks import ExamplesTask, InitTask, TrainTask, ValidateTask

_DIAGNOSTIC_SIZES = MinibatchSizes.parse("1:64")


class Archives(Examples):
    def __init__(self, worker: WorkerState, task: ExamplesTask, network: Network, name: str = TRAIN) -> None:
        assert isinstance(network, Nnet3Network)
        self._worker, self._options, self._network = worker, task.options, network
        self._own, self._egs = own, _ = Nnet3Options.of(task.options), ChainEgs.of(task.options)

        def weighting() -> Weighting:
            den = read_den_fst(task.options.exp / DEN_FST, network.num_pdfs)
            graph = denominator_graph(den, own.leaky_hmm_coefficient)
            denominator = Denominator(graph, network.num_pdfs, worker.device)
            return Weighting(denominator, own.l2_regularize, own.xent_regularize, own.apply_deriv_weights)

        self._weighting = worker.keep("weighting", task.options, weighting)

    def piece(self, piece: int, per_epoch: int, minibatch_size: int) -> tuple[Iterator[Minibatch], int]:
        """As train.py deals the archives and frame shifts. The frames are not known before they are read."""
        archives, factor = self._egs.archives(), self._network.subsampling
        turn, number = divmod(piece, len(archives))
        shift = (number + 1 + turn + factor // 2) % factor - factor // 2
        sizes = MinibatchSizes.parse(self._own.num_chunk_per_minibatch)
        sizes = sizes.halved() if minibatch_size < sizes.most else sizes
        rng = np.random.default_rng([self._options.seed, piece])

        def groups() -> Iterator[list[Entry]]:
            entries = shuffled(read_entries(archives[number]), self._own.shuffle_buffer_size, rng)
            group = None
            for group in grouped(entries, sizes):
                yield group
            if group is None:
                problem = "it has too few chunks of any one width for a minibatch. Allow smaller ones"
                raise InputError(
                    archives[number], None, f"{problem}, as in --trainer.num-chunk-per-minibatch 1:64."
                )

        return self._stream(groups(), shift), 0

    def whole(self, most: int | None = None, name: str = VALID) -> Iterator[ChunkMinibatch]:
        return self._stream(grouped(read_entries(self._egs.directory / name), _DIAGNOSTIC_SIZES), 0)

    def _stream(self, groups: Iterable[list[Entry]], shift: int) -> Iterator[ChunkMinibatch]:
        worker = self._worker
        read = partial(
            read_chunks, shift=shift, network=self._network, weighting=self._weighting, device=worker.device
        )
        return (each.to(worker.device) for each in read_ahead(worker.reader, read, groups, worker.readers))


class ChainCriterion(Criterion):
    loss, kernel = staticmethod(chain), staticmethod(partial(chain, kernel=True))
    examples = Archives

    def scores(self, logits: Tensor, description: Mapping[str, Any]) -> Tensor:
        return logits[:, :, : description["num_pdfs"]]

    def first_model(self, worker: WorkerState, task: InitTask, context: JobContext) -> Model:
        model = read_nnet3(task.options.exp / FIRST_MODEL)
        description = describe(model, task.options.frame_subsampling_factor)
        return description, tensors_of(model, description)

    @torch.no_grad()
    def prepare_job(self, network: Network, optimizer: JobOptimizer, task: TrainTask) -> None:
        assert isinstance(network, Nnet3Network)
        own = Nnet3Options.of(task.options)
        network.forget_statistics()
        network.set_dropout(dropout_at(own.dropout_schedule, task.progress))
        if own.proportional_shrink:
            torch._foreach_mul_(list(network.parameters()), 1 - own.proportional_shrink * task.learning_rate)
        if isinstance(optimizer, Nnet3Sgd):
            optimizer.configure(task.jobs, first_iteration=not task.progress)

    def dev_size(self, task: ExamplesTask) -> int:
        return sum(1 for _ in read_entries(ChainEgs.of(task.options).directory / VALID))

    def evaluate(self, worker: WorkerState, task: ValidateTask, context: JobContext) -> float:
        return float(write_diagnostics(worker, task, context)["objective"])


@torch.no_grad()
def _sums(network: Network, minibatches: Iterable[ChunkMinibatch], context: JobContext) -> list[float]:
    sums = []
    for minibatch in minibatches:
        sums += [diagnose(network(part.features), part) for part in minibatch.split(context.splits)]
        context.heartbeat()
    return torch.stack(sums).sum(0).tolist()


def write_diagnostics(worker: WorkerState, task: ValidateTask, context: JobContext) -> dict[str, Any]:
    network, description = worker.trained_network(task.model)
    for name, egs in (("train", TRAIN_SUBSET), ("valid", VALID)):
        sums = _sums(network, Archives(worker, task, network).whole(name=egs), context)
        log = Experiment(task.options.exp).logs / f"compute_prob_{name}.{task.model.stem}.log"
        write_probabilities(log, sums, XENT in description["outputs"])
    return {"objective": sums[1] / sums[0]}


def combine(worker: WorkerState, task: CombineTask, context: JobContext) -> dict[str, Any]:
    """As nnet3-chain-combine: the best mean of the last few models, with its statistics made afresh."""
    own, newest = Nnet3Options.of(task.options), read_model(task.models[0])
    best, count = weights_of(newest), 1
    if own.do_final_combination:
        network, _ = worker.trained_network(task.models[0])
        assert isinstance(network, Nnet3Network)
        minibatches = list(Archives(worker, task, network).whole(name=COMBINATION))

        objectives: dict[int, float] = {}
        for size, mean in _means(task.models, own.max_objective_evaluations):
            # Batch-norm takes each minibatch's own statistics. With no noise given, nothing is masked.
            load(network.train().state_dict(), mean)
            frames, total, l2, _ = _sums(network, minibatches, context)
            objectives[size] = (total + l2) / frames if math.isfinite(total) else -math.inf
            context.log(f"The mean of the last {size} models has the objective {objectives[size]:g}")
            if size == max(objectives, key=objectives.__getitem__):
                best, count = {name: each.copy() for name, each in mean.items()}, size
        load(network.state_dict(), best)
        network.set_dropout(dropout_at(own.dropout_schedule, 1))
        _renew_statistics(network, minibatches, task.options.seed, context)
        best = to_host(network.state_dict())
        context.log(
            f"Combining {count} nnets, objective function changed from {objectives[1]:g} "
            f"to {objectives[count]:g}"
        )
    write_model(task.output, best, {**newest.fields, "combined": count}, durable=True)
    return {"models": count}


@torch.no_grad()
def _renew_statistics(
    network: Nnet3Network, minibatches: Iterable[ChunkMinibatch], seed: int, context: JobContext
) -> None:
    """Under SpecAugment's masks, as in Kaldi: the weights have learnt to go with those statistics."""
    first = 0
    with network.gathering_statistics():
        for part in (part for whole in minibatches for part in whole.split(context.splits)):
            rows = range(first, first := first + len(part.features))
            network(part.features, None, Dropout(0, Noise(part.output_frames.new_tensor(seed), rows)))
            context.heartbeat()


def _means(models: list[Path], most: int) -> Iterator[tuple[int, dict[str, Array]]]:
    mean, step = Mean(), -(-len(models) // most)
    for path in models:
        mean.add(weights_of(read_model(path)))
        if (mean.count - 1) % step == 0 or mean.count == len(models):
            yield mean.count, mean.value()
