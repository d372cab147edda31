"""What a worker keeps from one job to the next. Jobs that share a card each have their own."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from orchestrator.base.tensors import Array
from orchestrator.egs.index import StoredEgs
from orchestrator.errors import KorchError
from orchestrator.experiment.model_file import read_model, weights_of
from orchestrator.features.given import open_features
from orchestrator.features.store import FeatureSet
from orchestrator.registry import NETWORKS
from orchestrator.runtime.device import Device

if TYPE_CHECKING:
    from orchestrator.networks.base import Network

_Kept = TypeVar("_Kept")


class WorkerState:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.reader, self.readers = ThreadPoolExecutor(1, "reader"), 1
        self._kept: dict[str, tuple[Any, Any]] = {}
        self.has_fast_paths = device.torch.type == "cuda"
        self.report: Callable[[], dict[str, Any]] = dict
        """On the last job's steps: the fast paths that ran, and for how long a GPU computed."""
        device.use_own_stream()

    def use_readers(self, threads: int) -> None:
        if threads != self.readers:
            self.reader, self.readers = ThreadPoolExecutor(threads, "reader"), threads

    def keep(self, kind: str, key: object, make: Callable[[], _Kept]) -> _Kept:
        """The last thing of this kind, if it was made for the same key."""
        if kind not in self._kept or self._kept[kind][0] != key:
            self._kept.pop(kind, None)
            self._kept[kind] = key, make()
        kept: _Kept = self._kept[kind][1]
        return kept

    def features(self, directory: Path, description: Mapping[str, Any]) -> FeatureSet:
        """As the network of this description reads them."""
        key = directory, description["cmvn"], description.get("norm_vars")
        return self.keep("features", key, lambda: open_features(directory, *key[1:]))

    def egs(self, directory: Path, name: str) -> StoredEgs:
        return self.keep("egs", (directory, name), lambda: StoredEgs(directory, name))

    def network(self, description: Mapping[str, Any]) -> "Network":
        build = NETWORKS[description["model"]].network_class()
        return self.keep("network", description, lambda: build(description).to(self.device.torch))

    def trained_network(self, path: Path) -> tuple["Network", dict[str, Any]]:
        model = read_model(path)
        network = self.network(model.fields["network"])
        shapes = [
            {name: each.shape for name, each in state.items()}
            for state in (network.state_dict(), weights_of(model))
        ]
        if shapes[0] != shapes[1]:
            raise KorchError(
                f"the weights of {path} do not fit {model.fields['network']['model']} as it is now. "
                "Go back to the source that it was trained with."
            )
        load(network.state_dict(), weights_of(model))
        return network.eval(), model.fields["network"]


@torch.no_grad()
def load(state: Mapping[str, torch.Tensor], stored: Mapping[str, Array]) -> None:
    for name, tensor in state.items():
        tensor.copy_(torch.from_numpy(stored[name]))


def to_host(state: Mapping[str, torch.Tensor]) -> dict[str, Array]:
    return {name: tensor.cpu().numpy() for name, tensor in state.items()}


@contextmanager
def cpu_worker() -> Iterator[WorkerState]:
    """One in the caller's process, which it leaves as it was.

    Within it torch has one thread, as in the experiment, so that the sums come out the same.
    """
    threads = torch.get_num_threads()
    worker = WorkerState(Device("cpu"))
    try:
        # Building a network draws on torch's global generator.
        with worker.reader, torch.random.fork_rng(devices=[]):
            yield worker
    finally:
        torch.set_num_threads(threads)
