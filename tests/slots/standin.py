"""Stand-in GPUs, for driving the real pynvml on a host that has none.

    gpus = StandIn(tmp_path, 2)                       # or a list of Card(...)
    subprocess.run(command, env=gpus.environment())   # sees two GPUs, and a lock directory of its own
    gpus.change(0, processes=[4242])                  # running processes see this at their next query
    gpus.change(1, error=LOST)
    gpus.uuids                                        # what jobs find in CUDA_VISIBLE_DEVICES

`environment()` works only for a new process, since the loader reads LD_LIBRARY_PATH at its start.
The library is compiled once per test process. It shows nothing about CUDA contexts or timing.
"""

import atexit
import functools
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from tests.needs import require

GIB = 2**30
DEFAULT, PROHIBITED, EXCLUSIVE = 0, 2, 3  # compute modes
# NVML's errors
INVALID, NO_PERMISSION, DRIVER_NOT_LOADED, NO_LIBRARY, LOST, VERSION_MISMATCH = 2, 4, 9, 12, 15, 18


@dataclass(frozen=True)
class Card:
    name: str = "Stand-in 24GB"
    total: int = 24 * GIB
    used: int = 0
    graphics: int = 0  # the part of `used` that a desktop accounts for; its pid is 1
    mode: int = DEFAULT  # of its MIG instances too; or minus the error that asking for it gives
    error: int = 0  # what every query of this card returns
    ecc_errors: int | None = 0
    processes: list[int] = field(default_factory=list)
    mig: list[int] | None = None  # the positions that have an instance


@functools.cache
def library_folder():
    require(shutil.which("gcc"), "needs gcc, to build the stand-in NVIDIA library")
    folder = Path(tempfile.mkdtemp(prefix="korch-standin-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    folder.chmod(0o755)
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


def card_uuid(index):
    return f"GPU-{0xA0 + index:02x}5e11c0-0000-4000-8000-{index:012x}"


def instance_uuid(index, position):
    return f"MIG-{0xA0 + index:02x}{position:02x}11c0-0000-5000-8000-{index:012x}"


class StandIn:
    def __init__(self, folder, cards=2, init_error=0):
        self.cards = [Card()] * cards if isinstance(cards, int) else list(cards)
        self.uuids = [card_uuid(index) for index in range(len(self.cards))]
        self.lock_dir = Path(folder) / "gpu-locks"
        self._init_error = init_error
        self._file = Path(folder) / "gpus.txt"
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    def environment(self, base=None, **extra):
        inherited = {
            name: value
            for name, value in (os.environ if base is None else base).items()
            if name not in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "KORCH_HELD_GPUS")
            and not name.startswith(("WSL_", "KORCH_IGNORE_"))
        }
        folders = filter(None, [str(library_folder()), inherited.get("LD_LIBRARY_PATH")])
        return {
            **inherited,
            "LD_LIBRARY_PATH": os.pathsep.join(folders),
            "KORCH_STANDIN_GPUS": str(self._file),
            "KORCH_LOCK_DIR": str(self.lock_dir),
            **extra,
        }

    def change(self, index, **fields):
        self.cards[index] = replace(self.cards[index], **fields)
        self._write()

    def _write(self):
        rows = [_row(self.uuids[index], card) for index, card in enumerate(self.cards)]
        for index, card in enumerate(self.cards):
            instance = Card(f"{card.name} MIG", card.total // 7, mode=card.mode, error=card.error)
            rows += [_row(instance_uuid(index, place), instance, index, place) for place in card.mig or []]
        draft = self._file.with_suffix(".draft")
        draft.write_text("\n".join([f"{self._init_error} {len(rows)}", *rows, ""]))
        draft.replace(self._file)


def _row(uuid, card, parent=-1, position=0):
    ecc = -1 if card.ecc_errors is None else card.ecc_errors
    numbers = [card.error, card.mode, int(card.mig is not None), parent, position, ecc]
    numbers += [card.total, card.used, card.graphics, len(card.processes), *card.processes]
    return f"{uuid} {card.name}| {' '.join(map(str, numbers))}"
