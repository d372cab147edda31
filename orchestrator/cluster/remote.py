"""What the sources of slots on other hosts have in common. Each host looks after its own devices."""

from collections.abc import Collection

from orchestrator.base.console import warn
from orchestrator.slots.source import Slot


class RemoteSlots:
    """Most of a `SlotSource`."""

    def __init__(self) -> None:
        self._condemned: set[str] = set()

    def owed(self, had_turn: Collection[Slot], useful: int) -> list[Slot]:
        return []

    def memory(self, slot: Slot) -> tuple[int, int] | None:
        return None

    def rest(self, slot: Slot, seconds: float) -> None:
        """Going through the scheduler again is rest enough."""

    def condemn(self, slot: Slot, reason: str) -> None:
        self._give_up(slot.name, reason)

    def _give_up(self, name: str, reason: str) -> None:
        self._condemned.add(name)
        warn(f"going on without {name}: {reason}")
