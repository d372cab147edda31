"""Refuses work that the disk has no room for, before any of it is written."""

import shutil
from pathlib import Path

from orchestrator.errors import KorchError


def require_space(directory: Path, size: int, purpose: str) -> None:
    free = shutil.disk_usage(directory).free
    if size > free:
        raise KorchError(
            f"{purpose} need about {format_size(size)}, and the disk of {directory} has {format_size(free)} "
            "free. Free some space, or move the experiment to a larger disk and point exp= to it."
        )


def format_size(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size < 1e9 else f"{size / 1e9:,.1f} GB"
