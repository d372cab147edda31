"""Refuses work that the disk has no room for, before any of it is written."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from orchestrator.errors import KorchError


def require_space(directory: Path, sizes: Mapping[str, int], freed: int = 0) -> None:
    """`sizes` are by their use, in the order of writing. `freed` bytes are about to be removed."""
    free, total = shutil.disk_usage(directory).free + freed, sum(sizes.values())
    if total > free:
        first, *later = (use for use, size in sizes.items() if size)
        subject = "decoding needs" if first == "decoding" else f"the {first} need"
        in_all = f", or {format_size(total)} with {' and '.join(later)}" if later else ""
        raise KorchError(
            f"{subject} about {format_size(sizes[first])}{in_all}, and the disk of {directory} has "
            f"{format_size(free)} free. Free some space, or move the experiment to a larger disk and point "
            "exp= to it."
        )


def format_size(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size < 1e9 else f"{size / 1e9:,.1f} GB"
