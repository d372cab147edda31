"""A worker whose jobs do what their payloads say, faults included.

`faults` lists what goes wrong in a job's first attempts; TOY_START_FAULTS does so for the first workers.
"""

import ctypes
import os
import signal
import sys
import threading
import time
from pathlib import Path

from orchestrator.errors import DamagedFileError, InputError
from orchestrator.slots.protocol import DeviceUnusableError
from orchestrator.slots.worker import DeviceBusyError, DeviceLostError, OutOfMemoryError, serve

DEVICE = os.environ.get("CUDA_VISIBLE_DEVICES")
lanes = []


def count(name):
    """0 at the first call with this name in any worker, then 1, and so on."""
    number = 0
    while True:
        try:
            Path(os.environ["TOY_STATE"], f"{name}.{number}").touch(exist_ok=False)
            return number
        except FileExistsError:
            number += 1


def commit(fault):
    errors = {
        "busy": DeviceBusyError("all CUDA-capable devices are busy or unavailable"),
        "lost": DeviceLostError("fell off the bus"),
        "unusable": DeviceUnusableError("the driver is too old. Update it."),
        "bug": ZeroDivisionError("a bug"),
        "input": InputError("data/text", 3, "no words"),
        "damaged": DamagedFileError("exp/3.safetensors", "it is cut short"),
        "full": OSError(28, "No space left on device", "exp/4.safetensors"),
    }
    print(f"about to commit {fault}")
    if fault in errors:
        raise errors[fault]
    if fault == "exit":
        os._exit(7)
    if fault == "hang":
        threading.Event().wait()
    # To this thread: one sent to the process could arrive after the job had replied.
    signal.raise_signal({"kill": signal.SIGKILL, "stop": signal.SIGSTOP}[fault])


def beat_until(condition, context):
    while not condition():
        context.heartbeat()
        time.sleep(0.005)


def handle(payload, context):
    if "say" in payload:
        context.log(f"logged {payload['say']}")
        print(f"printed {payload['say']}")
        ctypes.CDLL(None).printf(b'{"korch": "done", "id": 0, "result": "from C"}\n')
    if faults := payload.get("faults"):
        attempt = count(payload["name"])
        if attempt < len(faults):
            commit(faults[attempt])
    if "touch" in payload:
        Path(payload["touch"]).write_text(f"{os.getpid()} {DEVICE}\n")
    if "until" in payload:
        beat_until(Path(payload["until"]).exists, context)
    if "meet" in payload:
        name, size = payload["meet"]
        count(name)
        beat_until(Path(os.environ["TOY_STATE"], f"{name}.{size - 1}").exists, context)
    if payload.get("memory", 0) * len(lanes) / context.splits > 1:
        raise OutOfMemoryError("tried to allocate too much")
    deadline = time.monotonic() + payload.get("seconds", 0)
    beat_until(lambda: time.monotonic() >= deadline, context)
    return {
        "value": payload.get("model", 0) * 0.5 + payload.get("piece", 0) ** 0.5,
        "pid": os.getpid(),
        "thread": threading.get_ident(),
        "splits": context.splits,
        "threads": os.environ["OMP_NUM_THREADS"],
        "visible": DEVICE,
        **payload.get("report", {}),
    }


def open_device(kind):
    assert kind == ("cuda" if DEVICE else "cpu")
    faults = os.environ.get("TOY_START_FAULTS", "").split()
    if (
        faults
        and os.environ.get("TOY_SICK_DEVICE", DEVICE) == DEVICE
        and (start := count("start")) < len(faults)
    ):
        commit(faults[start])

    def make_handler():
        lanes.append(threading.get_ident())
        return handle

    return make_handler


if __name__ == "__main__":
    sys.stdout.write("a library's greeting, with no newline")
    sys.stdout.flush()
    serve(open_device)
