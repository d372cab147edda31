"""Slots inside one sbatch or salloc allocation: a worker on each of its GPUs, started by srun."""

import os
import re
import signal

from orchestrator.base.console import say, warn
from orchestrator.base.wording import counted
from orchestrator.cluster import slot_launcher
from orchestrator.cluster.slurm import Slurm
from orchestrator.errors import KorchError
from orchestrator.slots.source import Slot, SlotRequest, SlotSource

# Each step sees all that the job has on its node, and the locks share it out. So no step waits for a GPU or
# for memory that another holds.
_SRUN = ("srun", "--quiet", "--overlap", "--whole", "--nodes=1", "--ntasks=1", "--ntasks-per-node=1")
# Before this, --overlap shared only the CPUs.
_OLDEST_SLURM = (22, 5)
# srun would take the job's way of asking for GPUs for the step's.
_GPU_OPTIONS = re.compile(r"SLURM_(GPUS(_PER_\w+)?|GPU_BIND|GRES\w*|TRES_\w+|\w+_PER_(GPU|TRES))")


def reaches_other_hosts() -> bool:
    """Whether we are in an allocation that is more than this host. salloc's shell is on none of its nodes."""
    nodes = os.environ.get("SLURM_JOB_NUM_NODES")
    return nodes is not None and (nodes != "1" or "SLURMD_NODENAME" not in os.environ)


class _WithinJob(Slurm):
    def environment(self) -> dict[str, str]:
        return dict(os.environ)


class AllocationSlots(SlotSource):
    """Each host looks after its own devices."""

    def __init__(self, request: SlotRequest) -> None:
        cores, gpus = allocated()
        on_gpus = request.wants_gpus and any(gpus.values())
        if request.use_gpu in ("yes", "wait") and not on_gpus:
            raise KorchError(f"use_gpu={request.use_gpu}, but this allocation has no GPU. Ask for some.")
        # Across the nodes first, so that a short iteration is spread too.
        places = sorted(
            (place, node) for node, n in (gpus if on_gpus else cores).items() for place in range(n)
        )
        places = places[: request.gpus if on_gpus else request.cpus]
        each = slot_launcher.launcher(request if on_gpus else SlotRequest(gpus=0, cpus=1))
        self._slots = [
            Slot(
                f"slot {place} of {node}",
                launcher=[*step_on(node, gpus[node] if on_gpus else 0), *each],
                kill_signal=signal.SIGTERM,  # an srun that is killed outright leaves its step running
            )
            for place, node in places
        ]
        self._held: set[Slot] = set()
        self._condemned: set[str] = set()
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

    def condemn(self, slot: Slot, reason: str) -> None:
        self._condemned.add(slot.name)
        warn(f"going on without {slot.name}: {reason}")


def step_on(node: str, gpus: int) -> list[str]:
    """The start of a command that runs on one node, with all of the job's GPUs there."""
    unset = [f"--unset={name}" for name in os.environ if _GPU_OPTIONS.fullmatch(name)]
    gres = f"--gres=gpu:{gpus}" if gpus else "--gres=none"
    return ["env", *unset, *_SRUN, "--export=ALL", f"--nodelist={node}", gres]


def allocated() -> tuple[dict[str, int], dict[str, int]]:
    """The cores and the GPUs that the job has on each node."""
    ask = _WithinJob().ask
    version = re.search(r"(\d+)\.(\d+)", ask(["srun", "--version"]))
    if version and (int(version[1]), int(version[2])) < _OLDEST_SLURM:
        raise KorchError(
            f"workers on several nodes of an allocation need SLURM 22.05, and this is {version[0]}. "
            "Ask for one node, or run with --profile conf/slurm outside an allocation."
        )
    cores, gpus = {}, {}
    details = ask(["scontrol", "--details", "show", "job", os.environ["SLURM_JOB_ID"]])
    for nodes, cpus, gres in re.findall(r"^ +Nodes=(\S+) CPU_IDs=(\S+) .*GRES=(\S*)", details, re.MULTILINE):
        spans = [[int(end) for end in span.split("-")] for span in cpus.split(",")]
        # Such as gpu:a100:2(IDX:0-1),gpu:v100:1(IDX:4)
        counts = re.findall(r"(?:^|,)gpu(?::[^,(]*)?:(\d+)\(", gres)
        for node in ask(["scontrol", "show", "hostnames", nodes]).split():
            cores[node], gpus[node] = sum(span[-1] - span[0] + 1 for span in spans), sum(map(int, counts))
    return cores, gpus
