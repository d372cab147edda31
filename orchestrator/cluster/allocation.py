"""Slots inside one sbatch or salloc allocation: a worker on each of its GPUs, started by srun."""

import os
import signal
from collections.abc import Sequence

from orchestrator.base.console import say
from orchestrator.base.wording import counted
from orchestrator.cluster import seat
from orchestrator.cluster.remote import RemoteSlots
from orchestrator.cluster.slurm import Slurm
from orchestrator.errors import KorchError
from orchestrator.slots.request import SlotRequest
from orchestrator.slots.source import Slot
from orchestrator.slots.visible import hides_all

# Each step sees all that the job has on its node, and the locks share it out. That needs no knowledge of how
# the site spells a GPU, and no step waits for memory that another holds.
_SRUN = ("srun", "--quiet", "--overlap", "--whole", "--ntasks-per-node=1", "--export=ALL")
_REPORT = 'echo "korch $SLURMD_NODENAME $SLURM_CPUS_ON_NODE $CUDA_VISIBLE_DEVICES"'


def reaches_other_hosts() -> bool:
    """Whether we are in an allocation that is more than this host. salloc's shell is on none of its nodes."""
    nodes = os.environ.get("SLURM_JOB_NUM_NODES")
    return nodes is not None and (nodes != "1" or "SLURMD_NODENAME" not in os.environ)


class _WithinJob(Slurm):
    def environment(self) -> dict[str, str]:
        return dict(os.environ)


class AllocationSlots(RemoteSlots):
    """A `SlotSource`."""

    def __init__(self, request: SlotRequest) -> None:
        super().__init__()
        cores, gpus = _survey()
        on_gpus = request.wants_gpus and any(gpus.values())
        if request.use_gpu in ("yes", "wait") and not on_gpus:
            raise KorchError(f"use_gpu={request.use_gpu}, but this allocation has no GPU. Ask for some.")
        # Across the nodes first, so that a short iteration is spread too.
        places = sorted(
            (place, node) for node, n in (gpus if on_gpus else cores).items() for place in range(n)
        )
        places = places[: request.gpus if on_gpus else request.cpus]
        each = seat.launcher(request if on_gpus else SlotRequest(gpus=0, cpus=1))
        self._slots = [
            Slot(
                f"slot {place} of {node}",
                launcher=[*_srun(1), f"--nodelist={node}", *each],
                kill_signal=signal.SIGTERM,  # an srun that is killed outright leaves its step running
            )
            for place, node in places
        ]
        self._held: set[Slot] = set()
        if request.announce:
            kind, nodes = "GPU" if on_gpus else "CPU core", len({node for _, node in places})
            say(f"the slots are {counted(len(places), kind)} on {counted(nodes, 'node')} of this allocation")

    def acquire(self, wanted: int) -> list[Slot]:
        usable = [slot for slot in self._slots if slot.name not in self._condemned]
        if not usable:
            raise KorchError("no node of this allocation can run a worker; the warnings above say why.")
        slots = [slot for slot in usable if slot not in self._held][: max(0, wanted - len(self._held))]
        self._held.update(slots)
        return slots

    def outlook(self, wanted: int) -> tuple[int, list[str]]:
        return len(self._slots) - len(self._condemned), []

    def release(self, slot: Slot) -> None:
        self._held.remove(slot)

    def fault(self, slot: Slot) -> str | None:
        return None

    def close(self) -> None:
        pass


def _srun(nodes: int) -> Sequence[str]:
    return [*_SRUN, f"--nodes={nodes}", f"--ntasks={nodes}"]


def _survey() -> tuple[dict[str, int], dict[str, int]]:
    """The cores and the GPUs that a step gets on each node."""
    command = [*_srun(int(os.environ["SLURM_JOB_NUM_NODES"])), "sh", "-c", _REPORT]
    cores, gpus = {}, {}
    for line in _WithinJob().ask(command).splitlines():
        if line.startswith("korch "):
            _, node, count, devices = line.split(" ", 3)
            cores[node], gpus[node] = int(count), 0 if hides_all(devices) else len(devices.split(","))
    return cores, gpus
