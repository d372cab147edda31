"""nnet2 in the worker: its first model, chunks with a label for each frame, and the cross-entropy."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional

from orchestrator.base.tensors import Array
from orchestrator.egs.pieces import in_length_order
from orchestrator.errors import InputError, KorchError
from orchestrator.experiment.paths import TRAIN
from orchestrator.features.given import GivenFeatures
from orchestrator.kaldi.nnet2 import read_nnet2
from orchestrator.networks import build_network, network_options
from orchestrator.networks.base import Network
from orchestrator.objectives.nnet2 import Nnet2Options
from orchestrator.objectives.nnet2 import weights as pnorm_weights
from orchestrator.objectives.nnet2.chunks import (
    NO_LABEL,
    FramePool,
    all_chunks,
    chunk_frames,
    chunk_width,
    count_labels,
    deal_piece,
    spread_evenly,
)
from orchestrator.objectives.nnet2.egs import read_silent_pdfs
from orchestrator.objectives.nnet2.lda import Lda
from orchestrator.runtime.device import Device
from orchestrator.runtime.minibatch import Minibatch, host_buffer
from orchestrator.runtime.worker_state import WorkerState, load
from orchestrator.slots.worker import JobContext
from orchestrator.train.criterion import Criterion, Model
from orchestrator.train.examples import IndexedExamples
from orchestrator.train.tasks import InitTask, MeasureTask

# For a pass that does not train, where the size of a minibatch changes only the speed.
_WIDE_CHUNK_LABELS = 64
_UTTERANCES_AT_ONCE = 8
# Minibatches of chunks are small, so several are cut and sent to the device together.
_CHUNK_VALUES_AT_ONCE = 1 << 20
# As in get_lda.sh.
_MOST_LDA_UTTERANCES = 10_000


def ce(logits: Tensor, minibatch: Minibatch) -> Tensor:
    rows, labels = logits.float().flatten(0, 1), minibatch.labels.flatten()
    return -functional.cross_entropy(rows, labels, ignore_index=NO_LABEL, reduction="sum")


class Chunks(IndexedExamples):
    def piece(self, piece: int, per_epoch: int, minibatch_size: int) -> tuple[Iterator[Minibatch], int]:
        width = chunk_width(Nnet2Options.of(self._options).shared_labels, self._options.minibatch_size)
        stride = self._network.label_stride
        section, number, examples, frames = self._section(piece, per_epoch)
        own, chunks = deal_piece(frames, width, section.pieces, section.seed, number, stride)
        worker, key = self._worker, (self._features, examples[own].tobytes())
        egs = worker.keep("pool's egs", key, lambda: self.egs.select(examples[own]))
        chunks[:, 0] = own.searchsorted(chunks[:, 0])
        spreading = worker.reader.submit(spread_evenly, egs, chunks)
        mapper = worker.reader.map if worker.readers > 1 else map
        pool = worker.keep("pool", key, lambda: FramePool(egs, np.arange(len(own)), self._features, mapper))
        size = max(1, minibatch_size // width)
        values = size * chunk_frames(width, stride, self._network.margins) * self._features.dim
        at_once = size * max(1, _CHUNK_VALUES_AT_ONCE // values)
        requests = np.split(spreading.result(), range(at_once, len(chunks), at_once))
        runs = self._stream(lambda request: self._cut(pool, request, width, stride), requests)
        labels = count_labels(egs.frames, chunks, width, stride)
        return (minibatch for run in runs for minibatch in run.in_parts_of(size)), labels

    def whole(self, most: int | None = None) -> Iterator[Minibatch]:
        egs = self._sample(most)

        def read(examples: Array) -> Minibatch:
            chunks = all_chunks(egs.frames, examples, _WIDE_CHUNK_LABELS)
            return self._cut(FramePool(egs, examples, self._features), chunks, _WIDE_CHUNK_LABELS)

        return self._stream(read, list(map(np.sort, in_length_order(egs.frames, _UTTERANCES_AT_ONCE))))

    def _cut(self, pool: FramePool, chunks: Array, width: int, stride: int = 1) -> Minibatch:
        margins, device = self._network.margins, self._worker.device
        features = host_buffer(
            (len(chunks), chunk_frames(width, stride, margins), self._features.dim), device
        )
        _, labels = pool.cut(chunks, width, margins, stride, features.numpy())
        return chunk_minibatch(features, labels, device)


def chunk_minibatch(features: Array | Tensor, labels: Array, device: Device) -> Minibatch:
    staged = features if isinstance(features, Tensor) else device.stage(features)
    counts = (labels != NO_LABEL).sum(1)
    return Minibatch(staged, device.stage(counts), device.stage(labels), *[counts.tolist()] * 3)


class Nnet2Criterion(Criterion):
    loss, examples = staticmethod(ce), Chunks

    def first_model(self, worker: WorkerState, task: InitTask, context: JobContext) -> Model:
        options, own = task.options, network_options(task.options)
        features, egs = worker.features(task.features, own), worker.egs(task.egs, TRAIN)
        assert isinstance(features, GivenFeatures)
        description = pnorm_weights.describe(own, features.dim, features.ivector_dim, len(egs.labels))
        if options.init_model:
            return _from_kaldi(options.init_model, description)

        dim = pnorm_weights.spliced_dim(description)
        if (description["lda_dim"] or dim) > dim:
            raise KorchError(
                f"lda_dim={description['lda_dim']} is above the {dim} spliced inputs. Leave it out."
            )
        lda, silent = Lda(len(egs.units), dim), read_silent_pdfs(task.egs)
        plain_dim = features.dim - features.ivector_dim
        sample = egs.select(np.arange(0, len(egs), -(-len(egs) // _MOST_LDA_UTTERANCES)))
        for example, row in enumerate(sample.rows.tolist()):
            matrix, labels = features[row], sample.labels_of(example)
            times = np.flatnonzero(~silent[labels])
            spliced = matrix[np.clip(times[:, None] + description["splice"], 0, len(matrix) - 1), :plain_dim]
            rows = spliced.reshape(len(times), dim - features.ivector_dim)
            lda.add(np.hstack([rows, matrix[times, plain_dim:]]), labels[times])
            context.heartbeat()
        transform = lda.transform(description["lda_dim"] or dim, description["within_class_factor"])
        counts = np.zeros(len(egs.units), np.int64)
        for labels in egs.labels.blocks():
            counts += np.bincount(labels, minlength=len(counts))
        return pnorm_weights.first_model(description, transform, counts, options.seed)

    def made_up_network(self, task: MeasureTask) -> Network:
        options = task.options
        description = pnorm_weights.describe(
            network_options(options), task.feature_dim, task.ivector_dim, task.frames
        )
        if options.init_model:
            model = read_nnet2(options.init_model)
            description, weights = pnorm_weights.with_shape(description, model.shape), dict(model.tensors)
        else:
            dim = pnorm_weights.spliced_dim(description)
            lda, counts = np.eye(description["lda_dim"] or dim, dim + 1), np.full(task.units, 100)
            description, weights = pnorm_weights.first_model(description, lda, counts, 0)
        description, weights = pnorm_weights.grown(description, weights, task.size, 0)
        network = build_network(description)
        load(network.state_dict(), weights)
        return network

    def made_up_minibatch(
        self, task: MeasureTask, network: Network, device: Device, stretch: float
    ) -> Minibatch:
        random, size = np.random.default_rng(0), task.options.minibatch_size
        width = chunk_width(Nnet2Options.of(task.options).shared_labels, size)
        frames = chunk_frames(width, network.label_stride, network.margins)
        features = random.standard_normal((size // width, frames, task.feature_dim), np.float32)
        return chunk_minibatch(features, random.integers(task.units, size=(size // width, width)), device)


def _from_kaldi(path: Path, description: Mapping[str, Any]) -> Model:
    model = read_nnet2(path)
    theirs, ours = ((each["feature_dim"], each["ivector_dim"]) for each in (model.shape, description))
    if theirs[0] != ours[0] or theirs[1] not in (0, ours[1]):
        raise InputError(
            path,
            None,
            f"it takes {theirs[0]} inputs, {theirs[1]} of them an i-vector, and the data has {ours[0]} and "
            f"{ours[1]}. Give the features and the online_ivector_dir that it was trained with.",
        )
    weights = pnorm_weights.reordered(model.shape, model.tensors, for_kaldi=False)
    return pnorm_weights.with_shape(description, model.shape), weights
