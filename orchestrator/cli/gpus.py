"""`korch gpus`: each GPU, who holds it and who waits."""

import argparse
import json
from typing import Any

from orchestrator.base.console import format_table
from orchestrator.base.wording import counted, gibibytes
from orchestrator.slots.overview import take_overview


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("korch gpus", description="Show each GPU, who holds it and who waits.")
    parser.add_argument("--json", action="store_true", help="print the same for programs")
    options = parser.parse_args(arguments)
    overview = take_overview()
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
