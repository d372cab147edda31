"""All that differs between a CPU core and a CUDA device."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from orchestrator.base.tensors import Array
from orchestrator.errors import KorchError
from orchestrator.slots.protocol import (
    DeviceBusyError,
    DeviceLostError,
    DeviceUnusableError,
    OutOfMemoryError,
)

DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# CUDA's errors differ only in their text.
_FAULTS: dict[type[Exception], tuple[str, ...]] = {
    DeviceBusyError: ("busy or unavailable",),
    OutOfMemoryError: ("out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED", "can't allocate memory"),
    DeviceLostError: ("uncorrectable ECC", "uncorrectable NVLink", "no CUDA-capable device", "No CUDA GPUs"),
}


@contextmanager
def naming_faults() -> Iterator[None]:
    """Turn torch's errors into those that the pool knows a remedy for."""
    try:
        yield
    except RuntimeError as error:
        for fault, signs in _FAULTS.items():
            if any(sign in str(error) for sign in signs):
                raise fault(str(error).splitlines()[0]) from None
        raise


class Device:
    def __init__(self, kind: str) -> None:
        self.torch = torch.device(kind)
        self._cuda = kind == "cuda"
        # Sums are ordered by thread, so one thread makes a job's bits independent of the machine's size.
        torch.set_num_threads(1)
        if self._cuda:
            self._open_cuda()
            self._allow_tf32(False)

    def _open_cuda(self) -> None:
        if not torch.backends.cuda.is_built():
            raise DeviceUnusableError(
                f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch."
            )
        try:
            with naming_faults():
                torch.ones(1, device=self.torch).sum().item()
        except OutOfMemoryError as error:
            # No room even for a context: another process has the memory.
            raise DeviceBusyError(str(error)) from None
        except RuntimeError as error:
            cause = str(error).splitlines()[0].rstrip(". ")
            raise DeviceUnusableError(
                f"torch {torch.__version__} cannot use this GPU: {cause}. "
                "Update the driver, or install a build of torch that fits it and the card. "
                "See docs/gpus-and-clusters.md."
            ) from None

    def fastest_precision(self) -> str:
        """Judged by the instructions that the device has: a timing could differ from run to run."""
        if self._cuda:
            major, _ = torch.cuda.get_device_capability()
            return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
        features = torch.cpu.get_capabilities()
        return "bf16" if features.get("avx512_bf16") or features.get("amx_bf16") else "fp32"

    def choose_precision(self, asked: str) -> str:
        return self.fastest_precision() if asked == "auto" else asked

    def autocast(self, precision: str) -> AbstractContextManager[Any]:
        if self._cuda:
            self._allow_tf32(precision == "tf32")
        if DTYPES[precision] == torch.float32:
            return nullcontext()
        if self._cuda and precision == "bf16" and self.fastest_precision() != "bf16":
            raise KorchError(
                f"this run trains in bf16, which a {torch.cuda.get_device_name()} lacks. "
                f"Set precision={self.fastest_precision()} to carry on here."
            )
        return torch.autocast("cuda" if self._cuda else "cpu", DTYPES[precision])

    def _allow_tf32(self, allowed: bool) -> None:
        """For the process, since the backward pass runs outside `autocast`. Its jobs have one precision."""
        # These set `fp32_precision` too. If that is set alone, reading them raises, as in `cudnn.flags()`.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed

    def use_own_stream(self) -> None:
        """Let this thread's work overlap that of the other jobs on the card."""
        if self._cuda:
            torch.cuda.set_stream(torch.cuda.Stream())
            # Otherwise one thread runs every job's backward pass, and all wait when CTC waits for one stream.
            torch.autograd.set_multithreading_enabled(False)

    def stage(self, array: Array) -> torch.Tensor:
        """A host tensor that `put` can send without waiting for the device."""
        tensor = torch.from_numpy(array)
        return tensor.pin_memory() if self._cuda else tensor

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.torch, non_blocking=True)

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_reserved() if self._cuda else 0
