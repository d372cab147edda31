"""The host's GPUs and their state, from NVML. It never touches CUDA, so it occupies no card."""

import glob
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from orchestrator.base.wording import counted
from orchestrator.errors import KorchError
from orchestrator.slots.kernel_files import read_or_empty
from orchestrator.slots.visible import Gpu, hides_all, select_visible

MODES = {0: "default", 1: "exclusive", 2: "prohibited", 3: "exclusive"}
CPU_ADVICE = "To run on the CPU instead, set use_gpu=no or an empty CUDA_VISIBLE_DEVICES."


class UnusableGpusError(KorchError):
    """The host has GPUs, and none of them can be used."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}\n{CPU_ADVICE}")
        self.problem = problem


class Memory(NamedTuple):
    used: int
    total: int


class Inventory:
    def __init__(self) -> None:
        self.all: list[Gpu] = []
        self.visible: list[Gpu] = []
        self.absence = ""  # why `visible` is empty, when that is no fault
        self._setting = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._handles: dict[Gpu, Any] = {}
        self._card_handles: dict[int, Any] = {}
        self._faults: dict[Gpu, str] = {}  # those that do not heal
        self._first_ecc_counts: dict[int, int] = {}
        self._forbidden_cards = 0
        hidden = self._setting is not None and hides_all(self._setting)
        try:
            self._discover()
        except UnusableGpusError:
            if not hidden:
                raise
        self.visible = select_visible(self.all, self._setting)
        if hidden and not self.absence:
            self.absence = f"CUDA_VISIBLE_DEVICES={self._setting!r} hides every GPU"

    def check_visible(self) -> None:
        """Tell a host that is meant to have no GPU from one whose GPUs are out of reach."""
        if self.visible or self.absence:
            return
        if not self.all:
            raise UnusableGpusError(
                f"this host has {counted(self._forbidden_cards, 'GPU')} that you have no permission to use. "
                "Ask the queue for one, or check the mode of /dev/nvidia*."
            )
        raise UnusableGpusError(
            f"CUDA_VISIBLE_DEVICES={self._setting!r} selects none of this host's "
            f"{counted(len(self.all), 'GPU')}: an entry is unknown, ambiguous or repeated. "
            "`korch gpus` lists their numbers and UUIDs."
        )

    def numbering_is_ambiguous(self) -> bool:
        """CUDA numbers the fastest card first, which NVML cannot reproduce among different models."""
        return (
            (self._setting or "").strip()[:1].isdigit()
            and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
            and len({gpu.name for gpu in self.all if not gpu.instance and gpu not in self._faults}) > 1
            and len(self.visible) < len(self.all)
        )

    def fault(self, gpu: Gpu) -> str | None:
        """Why no job should run on this GPU now."""
        if gpu not in self._faults:
            try:
                if _ask(_compute_mode, self._handles[gpu]) == 2:
                    return "its compute mode is 'prohibited'"
                self._check_memory_errors(gpu)
            except pynvml.NVMLError as error:
                self._faults[gpu] = _describe(error)
        return self._faults.get(gpu)

    def condemn(self, gpu: Gpu, reason: str) -> None:
        self._faults[gpu] = reason

    def mode(self, gpu: Gpu) -> str:
        return MODES.get(self._try(_compute_mode, gpu), "unknown")

    def memory(self, gpu: Gpu) -> Memory | None:
        found = self._try(pynvml.nvmlDeviceGetMemoryInfo, gpu)
        return None if found is None else Memory(found.used, found.total)

    def utilisation(self, gpu: Gpu) -> int | None:
        found = self._try(pynvml.nvmlDeviceGetUtilizationRates, gpu)
        return None if found is None else int(found.gpu)

    def occupant(self, gpu: Gpu) -> str | None:
        """What computes on this GPU. The pids may be another namespace's, so they are only shown."""
        processes = [
            *(self._try(pynvml.nvmlDeviceGetComputeRunningProcesses, gpu) or []),
            *(self._try(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, gpu) or []),
        ]
        graphics = self._try(pynvml.nvmlDeviceGetGraphicsRunningProcesses, gpu) or []
        # An MPS server stays on its card with or without clients.
        pids = {
            p.pid for p in processes if not read_or_empty(f"/proc/{p.pid}/comm").startswith("nvidia-cuda-mps")
        }
        # Windows lists a desktop's programs as computing too, and says of no process what memory it has.
        if wsl := _is_wsl():
            pids -= {process.pid for process in graphics}
        if pids:
            return f"another program (pid {', '.join(map(str, sorted(pids)))})"
        # A container may hide processes. An idle card uses a little memory; a desktop lists its own.
        if not wsl and (memory := self.memory(gpu)):
            unexplained = memory.used - sum(process.usedGpuMemory or 0 for process in graphics)
            if unexplained > max(2**30, memory.total // 4):
                return "another program (not listed, but it fills the memory)"
        return None

    def _try(self, query: Callable[..., Any], gpu: Gpu) -> Any:
        try:
            return _ask(query, self._handles[gpu]) if gpu in self._handles else None
        except pynvml.NVMLError:
            return None

    def _check_memory_errors(self, gpu: Gpu) -> None:
        count = _ask(
            pynvml.nvmlDeviceGetTotalEccErrors,
            self._card_handles[gpu.index],
            pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
            pynvml.NVML_VOLATILE_ECC,
        )
        if count is not None and (new := count - self._first_ecc_counts.setdefault(gpu.index, count)) > 0:
            self._faults[gpu] = f"it has had {counted(new, 'new uncorrected memory error')}"

    def _discover(self) -> None:
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND or (
                error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED and not _has_nvidia_card()
            ):
                self.absence = "no NVIDIA driver"
                return
            raise UnusableGpusError(
                f"the NVIDIA driver does not answer: {error}. `nvidia-smi` should fail in the same way; "
                "after a driver or kernel upgrade, a reboot usually mends it."
            ) from None
        if count == 0:
            self.absence = "the NVIDIA driver finds no GPU"
        for index in range(count):
            try:
                self._add_card(index)
            except pynvml.NVMLError as error:
                if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
                    self._forbidden_cards += 1
                    continue
                # It keeps its place, so that the cards after it keep their numbers.
                self.all.append(Gpu(index, f"unknown-{index}", "unknown", f"unknown-{index}"))
                self.condemn(self.all[-1], _describe(error))

    def _add_card(self, index: int) -> None:
        handle = self._card_handles[index] = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        card = Gpu(index, uuid, _ask(pynvml.nvmlDeviceGetName, handle) or "unknown", uuid)
        found = {card: handle}
        if (mig := _ask(pynvml.nvmlDeviceGetMigMode, handle)) and mig[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            if instances := _instances(card, handle):
                found = instances
            else:
                self.condemn(card, "it is in MIG mode and has no instance")
        self._handles.update(found)
        self.all += found
        for gpu in found:
            self.fault(gpu)  # notes the memory errors so far


def _instances(card: Gpu, card_handle: Any) -> dict[Gpu, Any]:
    found = {}
    for position in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card_handle)):
        handle = _ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card_handle, position)
        if handle is not None:
            ids = (
                _ask(pynvml.nvmlDeviceGetGpuInstanceId, handle),
                _ask(pynvml.nvmlDeviceGetComputeInstanceId, handle),
            )
            instance = str(position) if None in ids else f"{ids[0]}/{ids[1]}"
            name = _ask(pynvml.nvmlDeviceGetName, handle) or card.name
            found[Gpu(card.index, pynvml.nvmlDeviceGetUUID(handle), name, card.uuid, instance)] = handle
    return found


def _compute_mode(handle: Any) -> int | None:
    """Under MIG, NVML wants the instance's handle. Its older releases do not promise to take one."""
    try:
        return int(pynvml.nvmlDeviceGetComputeMode(handle))
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_INVALID_ARGUMENT:
            return None
        raise


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    """None where this driver, card or user cannot tell. An error that is left means a sick card."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in (
            pynvml.NVML_ERROR_NOT_SUPPORTED,
            pynvml.NVML_ERROR_NO_PERMISSION,
            pynvml.NVML_ERROR_NOT_FOUND,
            pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
        ):
            return None
        raise
    except getattr(pynvml, "NVMLLibraryMismatchError", ()):
        return None


def _describe(error: Any) -> str:
    return f"the driver reports '{error}'"


def _is_wsl() -> bool:
    """A container lacks the variable, and a kernel of the user's own may lack the name."""
    return "WSL_DISTRO_NAME" in os.environ or "microsoft" in os.uname().release.lower()


def _has_nvidia_card() -> bool:
    return any(
        read_or_empty(f"{device}/vendor").startswith("0x10de")
        and read_or_empty(f"{device}/class").startswith("0x03")
        for device in glob.glob("/sys/bus/pci/devices/*")
    )
