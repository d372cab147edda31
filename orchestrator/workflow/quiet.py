"""Keeps Snakemake's account of each job from burying korch's few lines. `--verbose` or `-p` shows it."""

import logging
from collections.abc import Callable
from typing import Any

from snakemake.logging import logger


def quieten(workflow: Any, explained: Callable[[], bool]) -> None:
    """Snakemake's errors are shown unless korch has `explained` the failure in its own words."""
    if workflow.output_settings.verbose or workflow.output_settings.printshellcmds:
        return

    def is_shown(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            return not explained()
        return str(record.msg).startswith("Nothing to be done")

    logger.addFilter(is_shown)
