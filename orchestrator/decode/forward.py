"""The worker's side of decoding: runs the network over utterances."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from orchestrator.base.tensors import Array
from orchestrator.decode.dispatch import ForwardTask, bundles
from orchestrator.decode.posteriors import Bundle, write_posteriors
from orchestrator.errors import KorchError
from orchestrator.networks.base import Network
from orchestrator.runtime.cpu import tune_for_cpu
from orchestrator.runtime.device import Device
from orchestrator.runtime.minibatch import Minibatch, collate, read_ahead
from orchestrator.runtime.worker_state import WorkerState
from orchestrator.slots.worker import JobContext


def forward(worker: WorkerState, task: ForwardTask, context: JobContext) -> dict[str, Any]:
    """One bundle of a set."""
    matrices, frames = _score_bundle(worker, task.model, task.features, task.bundle, context)
    write_posteriors(task.output, matrices)
    return {"work": frames}


def bundles_on_cpu(model: Path, features: Path) -> Callable[[int], Bundle]:
    """For a search that runs the network itself, as Kaldi's decoders do. It sums as a worker would."""
    worker = WorkerState(Device("cpu"))
    tune_for_cpu()
    return lambda bundle: _score_bundle(worker, model, features, bundle, JobContext())[0].items()


def _score_bundle(
    worker: WorkerState, model: Path, directory: Path, bundle: int, context: JobContext
) -> tuple[dict[str, Array], int]:
    """The scores by utterance, and the number of input frames."""
    # A pool that decodes runs no other task, so the weights stay as they were loaded.
    network, description = worker.keep("final", model, lambda: worker.trained_network(model))
    features = worker.features(directory, description)
    check_dimension(directory, features.dim, description)
    requests = worker.keep("bundles", features, lambda: bundles(features.frames))[bundle]
    scored = run_network(worker, network, features.__getitem__, requests, context)
    frames = int(features.frames[np.concatenate(requests)].sum())
    return {features.ids[row]: matrix for row, matrix in scored}, frames


def check_dimension(source: str | Path, dim: int, description: Mapping[str, Any]) -> None:
    if dim != description["feature_dim"]:
        raise KorchError(
            f"the features of {source} have {dim} dimensions, and the model takes "
            f"{description['feature_dim']}. Make them with the config of the training data."
        )


@torch.no_grad()
def run_network(
    worker: WorkerState,
    network: Network,
    features: Callable[[int], Array],
    requests: Sequence[Array],
    context: JobContext,
) -> Iterator[tuple[int, Array]]:
    """Each row that the requests name, with its scores [output frame, unit]. A request is a minibatch."""

    def read(request: Array) -> Minibatch:
        matrices, no_labels = list(map(features, request.tolist())), [np.zeros(0)] * len(request)
        return collate(matrices, no_labels, network.subsampling, worker.device, network.margins)

    for request, minibatch in zip(requests, read_ahead(worker.reader, read, requests), strict=True):
        matrices = []
        for part in minibatch.to(worker.device).split(context.splits):
            padded = network.scores(network(part.features, part.output_frames)).cpu().numpy()
            matrices += [matrix[:count] for matrix, count in zip(padded, part.output_counts, strict=True)]
        context.heartbeat()
        yield from zip(request.tolist(), matrices, strict=True)
