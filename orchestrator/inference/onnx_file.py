"""The network as an ONNX file: one utterance's features [frame, dim] in, and its scores [frame, unit] out."""

import importlib.util
import json
import logging
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.base.tensors import Array
from orchestrator.decode.forward import run_network
from orchestrator.errors import KorchError
from orchestrator.networks.base import Network
from orchestrator.networks.user.adapter import UserNetwork
from orchestrator.runtime.worker_state import cpu_worker
from orchestrator.slots.worker import JobContext

FORMAT_VERSION = 1

_CHUNK_OUTPUTS = 64
_TRACED_FRAMES, _CHECKED_FRAMES = 200, (1, 431)
_TOLERANCE = 1e-3


class OneUtterance(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, features: Tensor) -> Tensor:
        network, frames = self.network, features.shape[0]
        outputs = (frames + network.subsampling - 1) // network.subsampling
        if any(network.margins):
            # Such a network works out its splicing in Python for each length, so it gets equal chunks.
            (before, after), width = network.margins, _CHUNK_OUTPUTS * network.subsampling
            starts = torch.arange((frames + width - 1) // width) * width
            batch = features[(starts[:, None] + torch.arange(-before, width + after)).clamp(0, frames - 1)]
        else:
            batch = features[None]
        scores = network.scores(network(batch, torch.full((1,), outputs)))
        return scores.flatten(0, 1)[:outputs]


def write_onnx(source: Path, path: Path) -> None:
    with cpu_worker() as worker, torch.no_grad():
        network, description = worker.trained_network(source)
        random = np.random.default_rng(0)
        traced, *checked = (
            random.standard_normal((frames, description["feature_dim"]), np.float32)
            for frames in (_TRACED_FRAMES, *_CHECKED_FRAMES)
        )
        wrapped = OneUtterance(network).eval()
        requests = [np.array([row]) for row in range(len(checked))]
        scored = run_network(worker, network, checked.__getitem__, requests, JobContext())
        if isinstance(network, UserNetwork):
            # It may see a minibatch's padding, which the file has none of.
            scored = enumerate(wrapped(torch.from_numpy(each)).numpy() for each in checked)
        checks = ((checked[row], scores) for row, scores in scored)
        write_traced(wrapped, "features", traced, {0: "frames"}, checks, description, source, path)


def write_traced(
    module: nn.Module,
    input_name: str,
    example: Array,
    varying_axes: Mapping[int, str],
    checks: Iterable[tuple[Array, Array]],
    description: Mapping[str, Any],
    source: Path,
    path: Path,
) -> None:
    """The file is then run on `checks`: inputs of other lengths than the example, with their scores."""
    if not all(map(importlib.util.find_spec, ("onnxscript", "onnxruntime"))):
        raise KorchError("ONNX needs more packages. Install them with: pip install onnxscript onnxruntime")
    import onnxruntime

    # Whatever a network caches is made now, from real tensors.
    module(traced := torch.from_numpy(example))
    with _quietly(), _explaining(source):
        program = torch.onnx.export(
            module,
            (traced,),
            input_names=[input_name],
            output_names=["scores"],
            dynamic_shapes=(dict(varying_axes),),
            verbose=False,
        )
    assert program
    program.model.metadata_props["korch"] = json.dumps(
        {"format_version": FORMAT_VERSION, "network": description}
    )
    for node in program.model.graph:
        # These hold stack traces, with the paths of this machine.
        node.metadata_props.clear()
    program.save(path)
    with _explaining(source):
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for given, expected in checks:
        with _explaining(source):
            (found,) = session.run(None, {input_name: given})
        if found.shape != expected.shape or not np.allclose(found, expected, _TOLERANCE, _TOLERANCE):
            raise KorchError(
                f"under onnxruntime, {source} gives other scores than in torch. Export it without ONNX."
            )


@contextmanager
def _explaining(source: Path) -> Iterator[None]:
    """A user's module can do what ONNX cannot, and neither library's errors have a common class."""
    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0][:300]
        raise KorchError(
            f"the network of {source} cannot be written as ONNX for utterances of any length: "
            f"{type(cause).__name__}: {reason}\nExport it without ONNX."
        ) from error


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter remarks on torch's own internals, and on packages that korch does not use."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
