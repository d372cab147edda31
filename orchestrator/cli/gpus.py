"""`korch gpus`: each GPU, who holds it and who waits."""

import argparse
import json
from typing import Any

from orchestrator.base.console import format_table
from orchestrator.base.wording import counted, gibibytes
from orchestrator.slots import fairness
from orchestrator.slots.inventory import Inventory
from orchestrator.slots.locks import LockDirectory, Notice, lock_name


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("korch gpus", description="Show each GPU, who holds it and who waits.")
    parser.add_argument("--json", action="store_true", help="print the same for programs")
    options = parser.parse_args(arguments)
    overview = _overview()
    if options.json:
        print(json.dumps(overview, indent=1))
    elif not overview["gpus"]:
        print(f"No GPUs: {overview['absence']}. Jobs run on the CPU.")
    else:
        print(_table(overview["gpus"]))
        for waiter in overview["waiters"]:
            print(f"waiting for {counted(waiter['wants'], 'GPU')}: {waiter['text']}")
    return 0


def _table(gpus: list[dict[str, Any]]) -> str:
    rows = [["GPU", "UUID", "NAME", "MODE", "MEMORY", "BUSY", "HELD BY"]]
    for gpu in gpus:
        total, busy = gpu["memory_total"], gpu["utilisation"]
        memory = "-" if total is None else f"{gpu['memory_used'] / 2**30:.1f} / {gibibytes(total)}"
        first, *others = _states(gpu)
        load = "-" if busy is None else f"{busy}%"
        rows.append([gpu["number"], gpu["uuid"], gpu["name"], gpu["mode"], memory, load, first])
        rows += [[""] * 6 + [state] for state in others]
    return format_table(rows)


def _states(gpu: dict[str, Any]) -> list[str]:
    states = [holder["text"] for holder in gpu["holders"]]
    if gpu["other_program"]:
        states.append(gpu["other_program"])
    if gpu["fault"]:
        states.append(f"unusable: {gpu['fault']}")
    states = states or ["free"]
    if not gpu["visible"]:
        states[0] += " (outside your CUDA_VISIBLE_DEVICES)"
    return states


def _overview() -> dict[str, Any]:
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
