"""The model that training starts from. It is made on the CPU, so that it is the same for every device."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from orchestrator.errors import InputError, KorchError
from orchestrator.experiment.model_file import read_model
from orchestrator.experiment.paths import TRAIN
from orchestrator.features.given import GivenFeatures
from orchestrator.kaldi.nnet2 import read_nnet2
from orchestrator.networks.base import PlainNetwork, output_dim
from orchestrator.networks.build import build_network
from orchestrator.networks.user.loading import load_class
from orchestrator.networks.user.source import is_user_module
from orchestrator.objectives.lfmmi.batches import chain_description
from orchestrator.objectives.nnet2 import weights as pnorm_weights
from orchestrator.objectives.nnet2.egs import read_silent_pdfs
from orchestrator.objectives.nnet2.lda import Lda
from orchestrator.objectives.nnet2.weights import Model
from orchestrator.recipe.init_model import network_file
from orchestrator.runtime.cache import Lane, to_host
from orchestrator.slots.worker import JobContext
from orchestrator.train.transfer import transfer

# As in get_lda.sh.
_MOST_LDA_UTTERANCES = 10_000


def first_model(lane: Lane, payload: Mapping[str, Any], context: JobContext) -> Model:
    """Its description and its weights."""
    return _STARTS.get(payload["network"]["model"], _plain)(lane, payload, context)


def _plain(lane: Lane, payload: Mapping[str, Any], context: JobContext) -> Model:
    features = lane.features(payload["features"], payload["network"])
    units = lane.egs(payload["egs"], TRAIN).units
    description = {**payload["network"], "feature_dim": features.dim, "units": units}
    description |= chain_description(description, Path(payload["egs"]))
    if is_user_module(description["model"]):
        description["source"] = load_class(description["model"])[1]
    network = build_network(description)
    assert isinstance(network, PlainNetwork)
    network.initialise(torch.Generator().manual_seed(payload["seed"]))
    network.input_scale.copy_(torch.from_numpy(features.scale()))
    weights = to_host(network.state_dict())
    if place := payload["init_model"]:
        source = read_model(network_file(Path(place)))
        weights, kept = transfer(source, description, weights, place)
        context.log(f"{kept} of {output_dim(description)} outputs keep their weights from {place}")
    return description, weights


def _pnorm(lane: Lane, payload: Mapping[str, Any], context: JobContext) -> Model:
    features, egs = lane.features(payload["features"], payload["network"]), lane.egs(payload["egs"], TRAIN)
    assert isinstance(features, GivenFeatures)
    description = pnorm_weights.describe(
        payload["network"], features.dim, features.ivector_dim, len(egs.labels)
    )
    if payload["init_model"]:
        return _from_kaldi(Path(payload["init_model"]), description)

    dim = pnorm_weights.spliced_dim(description)
    if (description["lda_dim"] or dim) > dim:
        raise KorchError(f"lda_dim={description['lda_dim']} is above the {dim} spliced inputs. Leave it out.")
    lda, silent = Lda(len(egs.units), dim), read_silent_pdfs(Path(payload["egs"]))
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
    return pnorm_weights.first_model(description, transform, counts, payload["seed"])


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
    return pnorm_weights.with_shape(description, model.shape), pnorm_weights.reordered(
        model.shape, model.tensors, for_kaldi=False
    )


_STARTS = {"pnorm": _pnorm}
