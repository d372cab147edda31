"""Lines for the person at the terminal. They go to standard error, beside Snakemake's own."""

import sys
from collections.abc import Sequence


def say(message: str) -> None:
    # One write, so that the lines of parallel jobs do not interleave.
    sys.stderr.write(f"korch: {message}\n")
    sys.stderr.flush()


def warn(message: str) -> None:
    say(f"warning: {message}")


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
