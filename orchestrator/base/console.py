"""Lines for the person at the terminal. They go to standard error, beside Snakemake's own."""

import sys
from collections.abc import Sequence
from contextlib import suppress

transcripts: list[str] = []
"""Files that get each line too. Importing pathlib would slow each `korch run`."""


def say(message: str) -> None:
    # One write, so that the lines of parallel jobs do not interleave.
    sys.stderr.write(f"korch: {message}\n")
    sys.stderr.flush()
    for path in transcripts:
        with suppress(OSError), open(path, "a", errors="backslashreplace") as stream:
            stream.write(f"{message}\n")


def warn(message: str) -> None:
    say(f"warning: {message}")


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
