"""Reads CUDA_VISIBLE_DEVICES as CUDA does. NVML ignores the variable, so korch applies it itself."""

import re
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    """What one slot can hold: a whole card, or one MIG instance of a card."""

    index: int  # of the card, as nvidia-smi numbers them
    uuid: str
    name: str
    card_uuid: str
    instance: str = ""  # "GPU instance/compute instance", under MIG

    def __str__(self) -> str:
        return f"GPU {self.number}"

    @property
    def number(self) -> str:
        return f"{self.index}:{self.instance}" if self.instance else str(self.index)


def hides_all(setting: str) -> bool:
    """Whether the setting is one of the usual ways to ask for no GPU. Slurm writes NoDevFiles."""
    first = setting.split(",")[0].strip()
    return first.startswith("-") or first.lower() in ("", "nodevfiles", "none", "void")


def select_visible(gpus: Sequence[Gpu], setting: str | None) -> list[Gpu]:
    """The GPUs that the setting names, in its order. A bad entry ends the list; a repeat empties it."""
    if setting is None:
        return list(gpus)
    entries = [entry.strip() for entry in setting.split(",")]
    match = _by_uuid if entries[0].startswith(("GPU-", "MIG-")) else _by_index
    chosen: list[Gpu] = []
    for entry in entries:
        named = match(gpus, entry)
        if not named:
            break
        if any(gpu in chosen for gpu in named):
            return []
        chosen += named
    return chosen


def _by_index(gpus: Sequence[Gpu], entry: str) -> list[Gpu]:
    # CUDA counts only the cards that it may open, and reads a number as strtoul does.
    cards = sorted({gpu.index for gpu in gpus})
    number = re.match(r"\+?([0-9]{1,9})", entry)
    if not number or int(number[1]) >= len(cards):
        return []
    return [gpu for gpu in gpus if gpu.index == cards[int(number[1])]]


def _by_uuid(gpus: Sequence[Gpu], entry: str) -> list[Gpu]:
    if entry.startswith("GPU-"):
        named = [gpu for gpu in gpus if gpu.card_uuid.startswith(entry)]
        return named if len({gpu.index for gpu in named}) == 1 else []
    if entry.startswith("MIG-"):
        named = [
            gpu
            for gpu in gpus
            if gpu.uuid.startswith(entry) or entry == f"MIG-{gpu.card_uuid}/{gpu.instance}"
        ]
        return named if len(named) == 1 else []
    return []
