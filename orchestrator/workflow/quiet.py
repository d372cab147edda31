"""Keeps Snakemake's account of korch's jobs from burying korch's few lines. `--verbose` or `-p` shows it."""

import logging
from collections.abc import Callable, Collection
from typing import Any

from snakemake.logging import logger

# Snakemake neither removes korch's files, nor need it wonder at one that is there before its job.
_UNTRUE = ("Removing", "Deleting", "Would delete", "Warning: the following output files")


class Quiet:
    def __init__(self, workflow: Any, is_ours: Callable[[str], bool], files: Collection[str]) -> None:
        self._workflow, self._is_ours, self._files = workflow, is_ours, files
        self._hides = self._is_alone = self._about_ours = False
        self.explained: Callable[[], bool] = bool
        """Whether korch tells of the failure in its own words."""
        logger.addFilter(self._is_shown)

    def begin_run(self) -> None:
        settings = self._workflow.output_settings
        self._hides = not (settings.verbose or settings.printshellcmds)
        self._is_alone = all(self._is_ours(rule.name) for rule in self._workflow.rules)

    def _is_shown(self, record: logging.LogRecord) -> bool:
        text, event = str(record.msg), str(getattr(record, "event", ""))
        if text.startswith(_UNTRUE) and any(path in text for path in self._files):
            return False
        if text.startswith(("Building DAG", "Assuming unrestricted")):
            return self._workflow.output_settings.verbose is True
        if not self._hides:
            return True
        if record.levelno >= logging.WARNING:
            rule = getattr(record, "rule_name", "")
            is_ours = self._is_alone or self._is_ours(rule) or "orchestrator.workflow.job" in text
            return not (is_ours and self.explained())
        if self._is_alone:
            return text.startswith("Nothing to be done")
        if event in ("job_started", "job_info", "job_finished"):
            ids = getattr(record, "jobs", [getattr(record, "jobid", getattr(record, "job_id", None))])
            dag = self._workflow.dag
            self._about_ours = all(self._is_ours(job.name) for job in dag.jobs if dag.jobid(job) in ids)
        elif event not in ("shellcmd", "progress"):
            return not text.startswith("Select jobs")
        return not self._about_ours
