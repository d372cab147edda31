"""The worker's side of the hand-over: how a job gets its start model, and gives back its own.

On one host both go through shared memory, so a job costs two copies. Across hosts they are files.
"""

import contextlib
import mmap
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.base.shared_tensors import Attachments, Layout, SharedTensors
from orchestrator.base.tensors import Array
from orchestrator.errors import KorchError
from orchestrator.experiment.model_file import read_model, write_model
from orchestrator.runtime.worker_state import to_host
from orchestrator.train.merge_parts import checksums_of_parts
from orchestrator.train.tasks import TrainTask

# One for the loop to add up, while the next job's model goes into the other.
_OUTBOXES = 2
# On AMD's CPUs, memcpy is up to four times slower if the target lies so little after the source in its page.
_ALIASING_BYTES = 640


class Handover:
    """A worker's."""

    def __init__(self) -> None:
        self._starts = Attachments()
        self._outboxes: list[SharedTensors] = []

    def start_model(self, task: TrainTask) -> tuple[dict[str, Array], dict[str, Any]]:
        """Its tensors, which other workers may be reading too, and its fields."""
        if not (start := task.start):
            model = read_model(task.model)
            return model.tensors, model.fields
        if not (shared := self._starts.get(start.address)):
            raise KorchError(f"a worker cannot open {start.address[0]}, the memory of the training loop.")
        return shared.tensors, start.fields

    def give(
        self,
        state: Mapping[str, Tensor],
        fields: Mapping[str, Any],
        task: TrainTask,
        seconds: float,
    ) -> tuple[dict[str, Any], bool]:
        """After a job of so many seconds. Returns where the loop finds the model, and if it may be finite.

        Models in memory are checked only in their sum.
        """
        terms = task.shared
        if terms and seconds < terms.seconds and (outbox := self._free_outbox(state, terms.mark)):
            copy_state({name: torch.from_numpy(each) for name, each in outbox.tensors.items()}, state)
            if _is_on_gpu(state):
                torch.cuda.current_stream().synchronize()
            outbox.mark = terms.mark
            return {"shared": {"address": outbox.address, "fields": fields}}, True
        tensors = to_host(state)
        result: dict[str, Any] = {"checksum": write_model(task.output, tensors, fields, durable=False)}
        if parts := task.parts:
            result["parts"] = checksums_of_parts(tensors, parts)
        return result, all(np.isfinite(tensor).all() for tensor in tensors.values())

    def _free_outbox(self, state: Mapping[str, Tensor], taken: int) -> SharedTensors | None:
        """None while the loop holds both, as behind a slow job. It clears the mark when it is done."""
        layout = _layout(state)
        free = [outbox for outbox in self._outboxes if outbox.mark != taken]
        for outbox in free:
            if outbox.layout == layout:
                return outbox
            self._outboxes.remove(outbox)  # the network has grown
        if len(self._outboxes) == _OUTBOXES:
            return None
        self._outboxes.append(outbox := SharedTensors.create(layout))
        if _is_on_gpu(state):
            _pin(outbox)
        return outbox


def _is_on_gpu(state: Mapping[str, Tensor]) -> bool:
    return any(tensor.is_cuda for tensor in state.values())


def _layout(state: Mapping[str, Tensor]) -> Layout:
    codes = {
        dtype: torch.empty(0, dtype=dtype).numpy().dtype.str for dtype in {t.dtype for t in state.values()}
    }
    return {name: (codes[tensor.dtype], tuple(tensor.shape)) for name, tensor in state.items()}


def _pin(shared: SharedTensors) -> None:
    """Lets the card write straight into it. Where the driver refuses, the copy is only slower."""
    cudart, memory = torch.cuda.cudart(), shared.bytes
    if int(cudart.cudaHostRegister(memory.ctypes.data, memory.nbytes, 0)) == 0:
        # It holds the memory, which must stay mapped until then.
        weakref.finalize(shared, lambda: cudart.cudaHostUnregister(memory.ctypes.data))
    else:
        # CUDA keeps the error for the next launch to report.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device="cuda")


@torch.no_grad()
def copy_state(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor]) -> None:
    """In place, and without waiting for a GPU."""
    for name, target in targets.items():
        source = sources[name]
        lead = (target.data_ptr() - source.data_ptr()) % mmap.PAGESIZE
        if target.is_cpu and source.is_cpu and lead > _ALIASING_BYTES:
            # Unlike torch's loop, memcpy writes a large tensor without first reading it into the cache.
            np.copyto(target.detach().numpy(), source.detach().numpy())
            torch.autograd.graph.increment_version(target)
        else:
            target.copy_(source, non_blocking=True)
