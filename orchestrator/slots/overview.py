"""Each GPU of the host with its holders, and the runs that wait."""

from typing import Any

from orchestrator.slots import fairness
from orchestrator.slots.inventory import Inventory
from orchestrator.slots.locks import LockDirectory, Notice, lock_name


def take_overview() -> dict[str, Any]:
    """Takes no GPU's lock, so looking disturbs nobody."""
    inventory, directory = Inventory(), LockDirectory()
    if not inventory.all:
        inventory.check_visible()
    notices = directory.notices()
    gpus = []
    for gpu in inventory.all:
        holders = fairness.holders(notices, lock_name(gpu.uuid))
        memory = inventory.memory(gpu)
        gpus.append(
            {
                "number": gpu.number,
                "uuid": gpu.uuid,
                "name": gpu.name,
                "mode": inventory.mode(gpu),
                "memory_used": memory.used if memory else None,
                "memory_total": memory.total if memory else None,
                "utilisation": inventory.utilisation(gpu),
                "visible": gpu in inventory.visible,
                "fault": inventory.fault(gpu),
                "holders": [_describe(holder) for holder in holders],
                "other_program": None if holders else inventory.occupant(gpu),
            }
        )
    waiters = [{**_describe(waiter), "wants": waiter.wants} for waiter in fairness.waiters_in_turn(notices)]
    return {
        "lock_dir": directory.path,
        "absence": inventory.absence or None,
        "gpus": gpus,
        "waiters": waiters,
    }


def _describe(notice: Notice) -> dict[str, Any]:
    return {
        "user": notice.user,
        "pid": notice.pid,
        "label": notice.label,
        "since": notice.since,
        "text": str(notice),
    }
