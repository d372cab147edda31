"""Lines for the person at the terminal. They go to standard error, beside Snakemake's own."""

import sys


def say(message: str) -> None:
    # One write, so that the lines of parallel jobs do not interleave.
    sys.stderr.write(f"korch: {message}\n")
    sys.stderr.flush()


def warn(message: str) -> None:
    say(f"warning: {message}")
