"""Minibatches from an archive of Kaldi's chain examples, shuffled and grouped as Kaldi's programs do it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from orchestrator.base.tensors import Array
from orchestrator.errors import InputError
from orchestrator.kaldi.nnet3.acceptors import Acceptor
from orchestrator.kaldi.nnet3.cegs import Entry, parse_example
from orchestrator.objectives.nnet3.loss import ChunkMinibatch, Weighting
from orchestrator.objectives.nnet3.network import Nnet3Network
from orchestrator.objectives.nnet3.rules import MinibatchSizes
from orchestrator.runtime.device import Device
from orchestrator.runtime.minibatch import host_buffer
from orchestrator.runtime.packing import LEAK, Graph, pack_numerators


def shuffled(entries: Iterable[Entry], buffer_size: int, rng: np.random.Generator) -> Iterator[Entry]:
    """It holds `buffer_size` of them at a time. 0 means all."""
    buffer: list[Entry] = []
    for entry in entries:
        buffer.append(entry)
        if 0 < buffer_size < len(buffer):
            place = rng.integers(len(buffer))
            buffer[place], buffer[-1] = buffer[-1], buffer[place]
            yield buffer.pop()
    yield from (buffer[place] for place in rng.permutation(len(buffer)))


def grouped(entries: Iterable[Entry], sizes: MinibatchSizes) -> Iterator[list[Entry]]:
    """Chunks of one width go together. As in Kaldi, those too few for the smallest size are left out."""
    waiting: dict[tuple[int, int], list[Entry]] = defaultdict(list)
    for entry in entries:
        waiting[key := (entry.input_frames, entry.output_frames)].append(entry)
        if len(waiting[key]) == sizes.largest(entry.input_frames):
            yield waiting.pop(key)
    for (frames, _), rest in waiting.items():
        while size := sizes.largest(frames, len(rest)):
            yield rest[:size]
            del rest[:size]


def read_chunks(
    entries: Sequence[Entry], shift: int, network: Nnet3Network, weighting: Weighting, device: Device
) -> ChunkMinibatch:
    """With a `shift` of 1, each output is computed from input that lies a frame earlier."""
    examples = [parse_example(entry, network.num_pdfs) for entry in entries]
    count, outputs, (left, right) = len(entries), entries[0].output_frames, network.margins
    frames = left + outputs * network.subsampling + right
    features = host_buffer((count, frames, sum(network.input_dims)), device)
    for entry, example, rows in zip(entries, examples, features.numpy(), strict=True):
        start = -left - shift - example.first_input
        dims = example.features.shape[1], 0 if example.ivector is None else example.ivector.size
        read = example.features[max(0, start) : start + frames]
        if fault := (
            (dims != network.input_dims and f"features and i-vectors of {dims}, not {network.input_dims}")
            or (example.subsampling not in (None, network.subsampling) and "another frame-subsampling-factor")
            or ((start < 0 or len(read) < frames - network.spare_frames) and "too little context")
        ):
            problem = f"the example {entry.key} does not fit the model: it has {fault}"
            raise InputError(entry.path, None, f"{problem}. Make the egs again with --stage -3.")
        rows[: len(read), : dims[0]], rows[len(read) :] = read, 0
        rows[:, dims[0] :] = 0 if example.ivector is None else example.ivector
    graphs, offsets = _numerators([example.numerator for example in examples])
    arrays = [
        np.array([example.weight for example in examples], np.float32),
        np.stack([example.frame_weights for example in examples]),
        offsets,
        *pack_numerators(graphs),
    ]
    lengths, counts = device.stage(np.full(count, outputs)), [outputs] * count
    fields: list[Any] = [features, lengths, lengths[:, None], [frames] * count, counts, counts]
    fields += [*map(device.stage, arrays), weighting]
    return ChunkMinibatch(*fields)


def _numerators(acceptors: Sequence[Acceptor]) -> tuple[list[Graph], Array]:
    """And what to add to each one's log-sum. They are converted as one graph, which is faster."""
    firsts = np.cumsum([0, *(len(each.final_costs) for each in acceptors)])
    owners = np.arange(len(acceptors)).repeat([len(each.pdfs) for each in acceptors])
    sources, targets, pdfs, costs, final_costs = map(np.concatenate, list(zip(*acceptors, strict=True))[1:])
    sources, targets = sources + firsts[owners], targets + firsts[owners]
    starts = firsts[:-1] + [each.start for each in acceptors]
    initial = np.zeros(firsts[-1])
    initial[starts] = 1
    # A whole path's cost may be pushed to its first arc or to its end, where a float could not hold it.
    opening, closing = np.full(len(acceptors), np.inf), np.minimum.reduceat(final_costs, firsts[:-1])
    leaving = sources == starts[owners]
    np.minimum.at(opening, owners[leaving], costs[leaving])
    opening[owners[targets == starts[owners]]] = 0
    weights = np.exp(np.where(leaving, opening[owners], 0) - costs)
    final = np.exp(closing.repeat(np.diff(firsts)) - final_costs)
    # In the row for leaks, each state's first copy is marked.
    whole = Graph.of_arcs(sources, targets, pdfs, weights, initial, final, np.ones(firsts[-1]))
    states = np.append(np.flatnonzero(whole.state_weights[LEAK]), whole.pdfs.shape[1])[firsts]
    arcs = (states.searchsorted(whole.arcs[0], "right") - 1).searchsorted(np.arange(len(states)))
    graphs = [
        Graph(
            whole.pdfs[:, a:b],
            whole.state_weights[:LEAK, a:b],
            whole.arcs[:, c:d] - a,
            whole.arc_weights[c:d],
        )
        for (a, b), (c, d) in zip(pairwise(states), pairwise(arcs), strict=True)
    ]
    return graphs, -(opening + closing).astype(np.float32)
