"""The slots of this host: its GPUs, or its cores where it has none."""

import time
from collections.abc import Collection

from orchestrator.base.console import say, warn
from orchestrator.base.wording import counted
from orchestrator.errors import KorchError
from orchestrator.slots.claims import Claim, GpuAllocator
from orchestrator.slots.cpus import usable_cores
from orchestrator.slots.inventory import Inventory, UnusableGpusError
from orchestrator.slots.source import Slot, SlotRequest, SlotSource
from orchestrator.slots.visible import Gpu

# Seconds for which each use_gpu waits for its first GPU, as in Kaldi. The others wait without end.
PATIENCE = {"yes": 20.0, "optional": 2.0}
POLL_SECONDS = 0.05


class LocalSlots(SlotSource):
    def __init__(self, request: SlotRequest) -> None:
        self._request = request
        self._allocator: GpuAllocator | None = None  # None when the slots are cores
        self._capacity = 0
        self._usable_gpus = 0
        self._held: dict[Slot, Claim | None] = {}
        self._next_poll = 0.0
        self._patience = PATIENCE.get(request.use_gpu or "")
        self._first_refusal: float | None = None
        if not request.wants_gpus:
            self._use_cores("use_gpu=no" if request.use_gpu == "no" else "gpu=0")
            return
        try:
            self._use_gpus()
        except UnusableGpusError as error:
            self._fall_back(error)

    def acquire(self, wanted: int) -> list[Slot]:
        if self._allocator:
            try:
                return self._acquire_gpus(self._allocator, min(wanted, self._capacity))
            except UnusableGpusError as error:
                if self._held:
                    return []  # the pool is about to stop their workers
                self._fall_back(error)
        taken = {slot.name for slot in self._held}
        names = [name for core in range(self._capacity) if (name := f"CPU slot {core}") not in taken]
        slots = [Slot(name, {"CUDA_VISIBLE_DEVICES": ""}) for name in names[: max(0, wanted - len(taken))]]
        self._held.update(dict.fromkeys(slots))
        return slots

    def outlook(self, wanted: int) -> tuple[int, list[str]]:
        if not self._allocator:
            return self._capacity, []
        return min(self._capacity, self._usable_gpus), self._allocator.obstacles

    def release(self, slot: Slot) -> None:
        claim = self._held.pop(slot)
        if claim and self._allocator:
            self._allocator.release(claim)
            self._next_poll = 0.0

    def owed(self, had_turn: Collection[Slot], useful: int) -> list[Slot]:
        if not self._allocator:
            return []
        owed = self._allocator.owed([claim for slot in had_turn if (claim := self._held[slot])], useful)
        return [slot for slot, claim in self._held.items() if claim in owed]

    def fault(self, slot: Slot) -> str | None:
        gpu = self._gpu(slot)
        return self._allocator.inventory.fault(gpu) if gpu and self._allocator else None

    def memory(self, slot: Slot) -> tuple[int, int] | None:
        gpu = self._gpu(slot)
        return self._allocator.inventory.memory(gpu) if gpu and self._allocator else None

    def rest(self, slot: Slot, seconds: float) -> None:
        if (gpu := self._gpu(slot)) and self._allocator:
            self._allocator.rest(gpu, seconds)

    def condemn(self, slot: Slot, reason: str) -> None:
        gpu = self._gpu(slot)
        if not (gpu and self._allocator):
            raise KorchError(f"{slot.name} cannot be used: {reason}")  # the other cores would do no better
        self._allocator.inventory.condemn(gpu, reason)

    def close(self) -> None:
        if self._allocator:
            self._allocator.close()
            self._allocator = None

    def _gpu(self, slot: Slot) -> Gpu | None:
        claim = self._held[slot]
        return claim.gpus[0] if claim else None

    def _use_cores(self, reason: str) -> None:
        self._capacity = max(1, min(self._request.cpus, usable_cores()))
        if self._request.announce:
            say(f"{reason}, so the slots are {counted(self._capacity, 'CPU core')}")

    def _use_gpus(self) -> None:
        request, inventory = self._request, Inventory()
        inventory.check_visible()
        if inventory.absence:
            if request.use_gpu in ("yes", "wait"):
                raise KorchError(
                    f"use_gpu={request.use_gpu} needs a GPU: {inventory.absence}. "
                    "Leave use_gpu out to run on the CPU where there is none."
                )
            self._use_cores(inventory.absence)
            return
        self._allocator = GpuAllocator(inventory, request.label or "a korch run")
        usable = self._allocator.usable()
        self._usable_gpus = len(usable)
        self._capacity = min(request.gpus or len(inventory.visible), len(inventory.visible))
        if request.announce:
            count = min(self._capacity, len(usable))
            is_short = (request.gpus or 0) > count
            shortfall = f"gpu={request.gpus} is more than can be used here, so " if is_short else ""
            models = ", ".join(dict.fromkeys(gpu.name for gpu in usable))
            say(f"{shortfall}the slots are {counted(count, 'GPU')} ({models})")

    def _fall_back(self, error: UnusableGpusError) -> None:
        self.close()
        if self._request.use_gpu != "optional":
            raise error
        warn(f"going on without a GPU, because {error.problem}")
        self._use_cores("use_gpu=optional")

    def _acquire_gpus(self, allocator: GpuAllocator, wanted: int) -> list[Slot]:
        now = time.monotonic()
        if len(self._held) >= wanted:
            allocator.stop_waiting()
            return []
        if now < self._next_poll:
            return []
        self._next_poll = now + POLL_SECONDS
        self._usable_gpus = len(allocator.usable())
        wanted = min(wanted, self._usable_gpus)
        slots = []
        while len(self._held) < wanted and (claim := allocator.take(wanted - len(self._held))):
            slots.append(Slot(str(claim.gpus[0]), claim.environment, descriptors=claim.descriptors))
            self._held[slots[-1]] = claim
            self._patience = None
        if len(self._held) >= wanted:
            allocator.stop_waiting()
        if self._patience is not None:
            self._first_refusal = self._first_refusal or now
            if now - self._first_refusal > self._patience:
                raise UnusableGpusError(
                    f"no GPU came free in {self._patience:g} s, which is as long as "
                    f"use_gpu={self._request.use_gpu} waits (use_gpu=wait has no limit):"
                    + "".join(f"\n  {line}" for line in allocator.obstacles)
                )
        return slots
