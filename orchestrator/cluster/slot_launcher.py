"""Takes one slot on the host that a scheduler has put us on, and becomes the worker in it.

`python -m orchestrator.cluster.slot_launcher REQUEST COMMAND...`. The slot is chosen as on any host:
among the devices that the scheduler granted, or by the locks where it grants none.
"""

import json
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import NoReturn

from orchestrator.errors import KorchError
from orchestrator.slots.local import POLL_SECONDS, LocalSlots
from orchestrator.slots.protocol import DeviceLostError, encode, pack_error
from orchestrator.slots.source import SlotRequest


def one_slot(request: SlotRequest) -> SlotRequest:
    return replace(request, gpus=0 if request.gpus == 0 else 1, cpus=1, announce=False)


def launcher(request: SlotRequest) -> list[str]:
    fields = json.dumps(asdict(one_slot(request)))
    return [sys.executable, "-P", "-m", "orchestrator.cluster.slot_launcher", fields]


def main(request: str, command: Sequence[str]) -> NoReturn:
    try:
        source = LocalSlots(SlotRequest(**json.loads(request)))
        while not (slots := source.acquire(1)):
            time.sleep(POLL_SECONDS)
    except KorchError as error:
        # One bad node costs the run a worker, and no more.
        fault = DeviceLostError(f"on {os.uname().nodename}, {error}")
        sys.stdout.buffer.write(encode("failed", id=None, error=pack_error(fault)))
        sys.exit(1)
    for descriptor in slots[0].descriptors:
        os.set_inheritable(descriptor, True)
    os.execvpe(command[0], list(command), {**os.environ, **slots[0].environment})


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
