"""Takes GPUs for one run, in its turn among all runs on the host."""

import os
import pwd
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from orchestrator.base.console import say, warn
from orchestrator.slots import fairness
from orchestrator.slots.inventory import Inventory, UnusableGpusError
from orchestrator.slots.locks import LockDirectory, Notice, PostedNotice, granted_share, lock_name
from orchestrator.slots.visible import Gpu

# A job's context may outlast the job for a moment, and is then not worth a message.
LINGERING_SECONDS = 1.0


@dataclass(frozen=True, eq=False)
class Claim:
    """Locked GPUs. A process that inherits `descriptors` keeps them locked for as long as it lives."""

    gpus: list[Gpu]
    locks: list[int]
    posted: PostedNotice

    @property
    def descriptors(self) -> list[int]:
        return [*self.locks, self.posted.descriptor]

    @property
    def environment(self) -> dict[str, str]:
        uuids = ",".join(gpu.uuid for gpu in self.gpus)
        outer = os.environ.get("KORCH_HELD_GPUS")
        return {"CUDA_VISIBLE_DEVICES": uuids, "KORCH_HELD_GPUS": f"{outer},{uuids}" if outer else uuids}

    def name_holder(self, pid: int, label: str) -> None:
        self.posted.update(replace(self.posted.notice, pid=pid, label=label))

    def close(self) -> None:
        for descriptor in self.locks:
            os.close(descriptor)
        self.posted.close()


class GpuAllocator:
    """One run's dealings with the lock directory. No method blocks: the caller asks again."""

    def __init__(
        self, inventory: Inventory, label: str, *, gpus_per_claim: int = 1, sharing: int = 1
    ) -> None:
        self.inventory = inventory
        self.gpus_per_claim = gpus_per_claim
        self.obstacles: list[str] = []  # who had each GPU at the last refusal
        self._directory = LockDirectory()
        self._identity = Notice(
            os.urandom(8).hex(), False, [], _user(), os.getpid(), label[:200], 0.0, sharing
        )
        self._claims: list[Claim] = []
        self._ticket: PostedNotice | None = None
        self._said: set[tuple[Gpu, str]] = set()
        self._occupied_since: dict[Gpu, float] = {}
        self._resting_until: dict[Gpu, float] = {}
        if inventory.numbering_is_ambiguous():
            warn(
                "this host mixes GPU models, so numbers in CUDA_VISIBLE_DEVICES are read as nvidia-smi's. "
                "Set CUDA_DEVICE_ORDER=PCI_BUS_ID to confirm that, or give UUIDs."
            )

    def usable(self) -> list[Gpu]:
        """The visible GPUs that are in working order; an error if there is none."""
        faults = {gpu: self.inventory.fault(gpu) for gpu in self.inventory.visible}
        if all(faults.values()):
            reasons = "".join(f"\n  {gpu} ({gpu.uuid}): {fault}" for gpu, fault in faults.items())
            raise UnusableGpusError(f"no GPU can be used:{reasons}")
        for gpu, fault in faults.items():
            if fault and self._is_news(gpu, fault):
                warn(f"{gpu} ({gpu.uuid}) is left out: {fault}")
        return [gpu for gpu, fault in faults.items() if not fault]

    def take(self, wanted: int) -> Claim | None:
        """One of the `wanted` further claims, if it can be had now. Otherwise keep a place in the queue."""
        usable = self.usable()
        needs = min(self.gpus_per_claim, len(usable))
        notices = self._directory.notices()
        holders = {gpu: fairness.holders(notices, lock_name(gpu.uuid)) for gpu in usable}
        occupants = {gpu: who for gpu in usable if not holders[gpu] and (who := self._occupant(gpu))}
        now = time.monotonic()
        candidates = [
            gpu for gpu in usable if gpu not in occupants and now >= self._resting_until.get(gpu, 0)
        ]
        # Reserving some GPUs while the rest may stay out of reach for days would only idle them.
        ticket = self._queue(candidates if len(candidates) >= needs else [], needs, wanted)
        notices = [*(n for n in notices if not (n.waiting and n.run == ticket.run)), ticket]
        reserved = fairness.spoken_for(notices, ticket.run)
        open_gpus = [
            gpu
            for gpu in sorted(candidates, key=lambda gpu: len(holders[gpu]))  # spread before stacking
            if lock_name(gpu.uuid) not in reserved and self._fits(gpu, holders[gpu], len(holders[gpu]) + 1)
        ]
        if claim := self._lock(open_gpus, needs, holders):
            self._claims.append(claim)
            self._occupied_since.clear()
            if wanted > 1:
                self._queue(candidates, needs, wanted - 1, restart=True)
            else:
                self.stop_waiting()
            return claim
        self._explain_wait(holders, occupants)
        return None

    def owed(self, had_turn: Collection[Claim], useful: int) -> list[Claim]:
        """The claims to release for the sake of other runs."""
        names = {claim.posted.notice.gpus[0]: claim for claim in self._claims}
        turns = [name for name, claim in names.items() if claim in had_turn]
        owed = fairness.owed(self._directory.notices(), self._identity.run, turns, useful)
        return [names[name] for name in owed if name in names]

    def rest(self, gpu: Gpu, seconds: float) -> None:
        """Pass over a GPU that looked free and then refused a job."""
        self._resting_until[gpu] = time.monotonic() + seconds

    def release(self, claim: Claim) -> None:
        self._claims.remove(claim)
        claim.close()

    def stop_waiting(self) -> None:
        if self._ticket:
            self._ticket.close()
            self._ticket = None

    def close(self) -> None:
        self.stop_waiting()
        for claim in list(self._claims):
            self.release(claim)

    def _occupant(self, gpu: Gpu) -> str | None:
        expected = granted_share() or os.environ.get("KORCH_IGNORE_OTHER_PROGRAMS") == "1"
        return None if expected else self.inventory.occupant(gpu)

    def _queue(self, gpus: Sequence[Gpu], needs: int, wanted: int, *, restart: bool = False) -> Notice:
        notice = replace(
            self._identity,
            waiting=True,
            gpus=[lock_name(gpu.uuid) for gpu in gpus],
            since=self._ticket.notice.since if self._ticket and not restart else time.time(),
            needs=needs,
            wants=-(-wanted * needs // self._identity.sharing),
        )
        if self._ticket:
            self._ticket.update(notice)
        else:
            self._ticket = self._directory.post(notice)
        return notice

    def _sharing(self, gpu: Gpu) -> int:
        if self._identity.sharing > 1 and self.inventory.mode(gpu) == "exclusive":
            if self._is_news(gpu, "exclusive"):
                say(f"{gpu} is in exclusive mode, which admits one process, so its jobs run one at a time")
            return 1
        return self._identity.sharing

    def _fits(self, gpu: Gpu, holders: Sequence[Notice], jobs: int) -> bool:
        return jobs <= min([self._sharing(gpu), *(holder.sharing for holder in holders)])

    def _lock(self, gpus: Sequence[Gpu], needs: int, seen: Mapping[Gpu, list[Notice]]) -> Claim | None:
        """All `needs` of them or none, so that two runs cannot each hold what the other lacks."""
        if len(gpus) < needs:
            return None
        locks: dict[Gpu, int] = {}
        for gpu in gpus:
            descriptor = self._directory.try_lock(lock_name(gpu.uuid), shared=self._sharing(gpu) > 1)
            if descriptor is not None:
                locks[gpu] = descriptor
            if len(locks) == needs:
                break
        else:
            for descriptor in locks.values():
                os.close(descriptor)
            return None
        names = [lock_name(gpu.uuid) for gpu in locks]
        notice = replace(
            self._identity, gpus=names, since=time.time(), sharing=max(map(self._sharing, locks))
        )
        claim = Claim(list(locks), list(locks.values()), self._directory.post(notice))
        if notice.sharing > 1:
            # Counting after posting: of two runs that reach for one GPU, at least one sees the other, and
            # chooses again. Kaldi's scripts start an iteration's jobs at once, each as a run of its own.
            notices = self._directory.notices()
            for gpu, name in zip(locks, names, strict=True):
                holders = fairness.holders(notices, name)
                if len(holders) > len(seen[gpu]) + 1 or not self._fits(gpu, holders, len(holders)):
                    claim.close()
                    return None
        return claim

    def _explain_wait(self, holders: dict[Gpu, list[Notice]], occupants: dict[Gpu, str]) -> None:
        now = time.monotonic()
        self._occupied_since = {gpu: self._occupied_since.get(gpu, now) for gpu in occupants}
        ours = [claim.posted.notice for claim in self._claims]
        found = [(gpu, n.run, str(n)) for gpu, notices in holders.items() for n in notices if n not in ours]
        found += [(gpu, who, who) for gpu, who in occupants.items()]
        self.obstacles = [f"{gpu} is held by {who}" for gpu, _, who in found]
        for gpu, identity, who in found:
            lingering = gpu in occupants and now - self._occupied_since[gpu] < LINGERING_SECONDS
            if not lingering and self._is_news(gpu, identity):
                say(f"waiting for {gpu}, which is held by {who}")

    def _is_news(self, gpu: Gpu, fact: str) -> bool:
        known = (gpu, fact) in self._said
        self._said.add((gpu, fact))
        return not known


def _user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid {os.getuid()}"
