"""A set's examples as minibatches on the device: whole utterances, or chunks with a label for each frame."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from orchestrator.base.tensors import Array
from orchestrator.egs.index import Egs
from orchestrator.egs.pieces import Pieces, evenly_spaced, in_length_order
from orchestrator.egs.sections import Section
from orchestrator.experiment.paths import TRAIN
from orchestrator.networks.base import Network
from orchestrator.objectives.lfmmi.batches import supervision_reader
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
from orchestrator.runtime.cache import Lane
from orchestrator.runtime.device import Device
from orchestrator.runtime.minibatch import Minibatch, host_buffer, read_ahead, read_minibatch

# For a pass that does not train, where the size of a minibatch changes only the speed.
_WIDE_CHUNK_LABELS = 64
_UTTERANCES_AT_ONCE = 8
# Minibatches of chunks are small, so several are cut and sent to the device together.
_CHUNK_VALUES_AT_ONCE = 1 << 20


class Examples(ABC):
    def __init__(
        self,
        lane: Lane,
        payload: Mapping[str, Any],
        description: Mapping[str, Any],
        network: Network,
        name: str,
    ) -> None:
        self._lane, self._payload, self._network, self._name = lane, payload, network, name
        self.egs = lane.egs(payload["egs"], name)
        self._features = lane.features(payload["features"], description)

    @abstractmethod
    def piece(self, piece: int, per_epoch: int, minibatch_size: int) -> tuple[Iterator[Minibatch], int]:
        """A job's minibatches, and the number of their frames."""

    @abstractmethod
    def whole(self) -> Iterator[Minibatch]:
        """Each example once, or as many as the payload's `most_utterances`."""

    def _sample(self) -> Egs:
        count = len(self.egs)
        return self.egs.select(evenly_spaced(count, self._payload.get("most_utterances", count)))

    def _section(self, piece: int, per_epoch: int) -> tuple[Section, int, Array, Array]:
        """The piece's section, its number there, and the section's examples and their frames."""
        section, number = Section.holding(piece, len(self.egs), per_epoch, self._payload["seed"])

        def read() -> tuple[Array, Array]:
            examples = section.examples()
            return examples, self.egs.frames.take(examples)

        return section, number, *self._lane.keep("section", (self.egs, section), read)

    def _stream(self, read: Callable[[Array], Minibatch], requests: Sequence[Array]) -> Iterator[Minibatch]:
        lane = self._lane
        return (each.to(lane.device) for each in read_ahead(lane.reader, read, requests, lane.readers))


class _Utterances(Examples):
    def piece(self, piece: int, per_epoch: int, minibatch_size: int) -> tuple[Iterator[Minibatch], int]:
        section, number, examples, frames = self._section(piece, per_epoch)
        cut = section.pieces, self._payload["minibatch_size"], section.seed
        pieces = self._lane.keep("pieces", (self.egs, section, cut), lambda: Pieces(frames, *cut))
        requests = pieces.minibatches(number, minibatch_size)
        own = np.sort(np.concatenate(requests))
        egs = self.egs.select(examples[own])
        renumbered = [own.searchsorted(each) for each in requests]
        return self._stream(self._reader(egs), renumbered), int(egs.frames.sum())

    def whole(self) -> Iterator[Minibatch]:
        egs = self._sample()
        return self._stream(self._reader(egs), in_length_order(egs.frames, self._payload["minibatch_size"]))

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
                self._lane.device,
                network.margins,
            )

        return read


class _SupervisedUtterances(_Utterances):
    def _reader(self, egs: Egs) -> Callable[[Array], Minibatch]:
        read, supervise = super()._reader(egs), supervision_reader(self._lane, self._payload, self._name, egs)
        return lambda examples: supervise(read(examples), examples)


class _Chunks(Examples):
    def piece(self, piece: int, per_epoch: int, minibatch_size: int) -> tuple[Iterator[Minibatch], int]:
        width = chunk_width(self._payload["shared_labels"], self._payload["minibatch_size"])
        stride = self._network.label_stride
        section, number, examples, frames = self._section(piece, per_epoch)
        own, chunks = deal_piece(frames, width, section.pieces, section.seed, number, stride)
        lane, key = self._lane, (self._features, examples[own].tobytes())
        egs = lane.keep("pool's egs", key, lambda: self.egs.select(examples[own]))
        chunks[:, 0] = own.searchsorted(chunks[:, 0])
        spreading = lane.reader.submit(spread_evenly, egs, chunks)
        mapper = lane.reader.map if lane.readers > 1 else map
        pool = lane.keep("pool", key, lambda: FramePool(egs, np.arange(len(own)), self._features, mapper))
        size = max(1, minibatch_size // width)
        values = size * chunk_frames(width, stride, self._network.margins) * self._features.dim
        at_once = size * max(1, _CHUNK_VALUES_AT_ONCE // values)
        requests = np.split(spreading.result(), range(at_once, len(chunks), at_once))
        runs = self._stream(lambda request: self._cut(pool, request, width, stride), requests)
        labels = count_labels(egs.frames, chunks, width, stride)
        return (minibatch for run in runs for minibatch in run.in_parts_of(size)), labels

    def whole(self) -> Iterator[Minibatch]:
        egs = self._sample()

        def read(examples: Array) -> Minibatch:
            chunks = all_chunks(egs.frames, examples, _WIDE_CHUNK_LABELS)
            return self._cut(FramePool(egs, examples, self._features), chunks, _WIDE_CHUNK_LABELS)

        return self._stream(read, list(map(np.sort, in_length_order(egs.frames, _UTTERANCES_AT_ONCE))))

    def _cut(self, pool: FramePool, chunks: Array, width: int, stride: int = 1) -> Minibatch:
        margins, device = self._network.margins, self._lane.device
        features = host_buffer(
            (len(chunks), chunk_frames(width, stride, margins), self._features.dim), device
        )
        _, labels = pool.cut(chunks, width, margins, stride, features.numpy())
        return chunk_minibatch(features, labels, device)


def chunk_minibatch(features: Array | Tensor, labels: Array, device: Device) -> Minibatch:
    staged = features if isinstance(features, Tensor) else device.stage(features)
    counts = (labels != NO_LABEL).sum(1)
    return Minibatch(staged, device.stage(counts), device.stage(labels), *[counts.tolist()] * 3)


_KINDS: dict[str, type[Examples]] = {"ctc": _Utterances, "ce": _Chunks, "lfmmi": _SupervisedUtterances}


def open_examples(
    lane: Lane,
    payload: Mapping[str, Any],
    description: Mapping[str, Any],
    network: Network,
    name: str = TRAIN,
) -> Examples:
    return _KINDS[description["objective"]](lane, payload, description, network, name)
