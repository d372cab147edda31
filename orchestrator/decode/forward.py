"""The worker's side of decoding: runs the network over one shard of a set."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from orchestrator.decode.posteriors import write_posteriors
from orchestrator.egs.pieces import in_length_order
from orchestrator.errors import KorchError
from orchestrator.slots.worker import JobContext
from orchestrator.tensors import Array
from orchestrator.train.lane import Lane
from orchestrator.train.minibatch import Minibatch, collate, read_ahead

_MINIBATCH_SIZE = 16


@torch.no_grad()
def forward(lane: Lane, payload: Mapping[str, Any], context: JobContext) -> dict[str, Any]:
    network, description = lane.trained_network(payload["model"])
    features = lane.features(payload["features"], description)
    if features.dim != description["feature_dim"]:
        raise KorchError(
            f"the features of {payload['features']} have {features.dim} dimensions, and the model takes "
            f"{description['feature_dim']}. Make the features of all sets with one config."
        )
    # Shards take turns through the utterances in order of length, so that they are equally long.
    rows = np.argsort(features.frames, kind="stable")[payload["shard"] :: payload["shards"]]
    requests = [rows[chosen] for chosen in in_length_order(features.frames[rows], _MINIBATCH_SIZE)]

    def read(request: Array) -> Minibatch:
        no_labels = [np.zeros(0)] * len(request)
        matrices = [features[int(row)] for row in request]
        return collate(matrices, no_labels, network.subsampling, lane.device, network.margins)

    matrices = []
    for minibatch in read_ahead(lane.reader, read, requests):
        for part in minibatch.to(lane.device).split(context.splits):
            padded = network.scores(network(part.features, part.output_frames)).cpu().numpy()
            matrices += [matrix[:count] for matrix, count in zip(padded, part.output_counts, strict=True)]
        context.heartbeat()
    utterances = [features.ids[row] for row in np.concatenate(requests)]
    write_posteriors(Path(payload["output"]), dict(zip(utterances, matrices, strict=True)))
    return {"work": int(features.frames[rows].sum())}
