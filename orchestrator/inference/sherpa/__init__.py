"""A folder that sherpa-onnx runs, from audio to words.

It poses as an Omnilingual ASR model, the one kind of CTC model to which sherpa-onnx passes samples. Each
other kind has features of its own, whose window, edges and frequency limits its APIs cannot change.
"""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn

from orchestrator.base.console import warn
from orchestrator.base.files import atomic_writer
from orchestrator.decode.forward import check_dimension
from orchestrator.decode.symbols import RESCORING_FILE, TOKENS_FILE
from orchestrator.errors import KorchError
from orchestrator.inference.onnx_file import OneUtterance, write_traced
from orchestrator.inference.sherpa.audio import RATE, Features, standardised
from orchestrator.inference.sherpa.search import SherpaSearch
from orchestrator.runtime.worker_state import cpu_worker

if TYPE_CHECKING:
    from orchestrator.inference.model import Model

SHERPA_FOLDER = "sherpa-onnx"

_NETWORK, _GRAPH = "model.onnx", "graph.fst"
_TRACED_SAMPLES, _CHECKED_SAMPLES = 2 * RATE, (100, 69_123)
# sherpa-onnx stops the program at fewer.
_LEAST_MAX_ACTIVE = 21


def sherpa_flags(folder: Path, max_active: int) -> list[str]:
    return [
        f"--omnilingual-asr-model={folder / _NETWORK}",
        f"--tokens={folder / TOKENS_FILE}",
        f"--ctc.graph={folder / _GRAPH}",
        f"--ctc.max-active={max(max_active, _LEAST_MAX_ACTIVE)}",
    ]


def write_for_sherpa(model: "Model", name: Path, folder: Path) -> None:
    """`name` is what the user calls the model."""
    with cpu_worker() as worker, torch.no_grad():
        network, description = worker.trained_network(model.network)
        if description.get("ivector_dim"):
            raise KorchError(
                f"{name} takes i-vectors, which sherpa-onnx cannot give it. Train a model without them."
            )
        config = model.feature_config(name)
        check_dimension("the feature config", config.dim, description)
        features = Features(config, description["cmvn"], description.get("norm_vars", False), name)
        search = SherpaSearch(model.graph, model.search, model.weights, name)
        whole = nn.Sequential(features, OneUtterance(network), search.scores()).eval()
        random = np.random.default_rng(0)
        traced, *checked = (
            # Very loud sound would leave its level to rounding, in which two runtimes differ.
            standardised(random.normal(0, 0.01, samples))
            for samples in (_TRACED_SAMPLES, *_CHECKED_SAMPLES)
        )
        checks = ((each, whole(torch.from_numpy(each)).numpy()) for each in checked)
        folder.mkdir()
        write_traced(whole, "samples", traced, {1: "samples"}, checks, description, name, folder / _NETWORK)
    for file, parts in ((_GRAPH, search.graph().encode()), (TOKENS_FILE, search.tokens())):
        with atomic_writer(folder / file) as stream:
            stream.writelines(parts)
    if (model.graph / RESCORING_FILE).exists():
        warn(
            f"sherpa-onnx cannot rescore, so it has only the pruned language model of {name}, and will make "
            "more errors than korch. To give it more of the model, raise graph_size and export again."
        )
