"""Snakemake finds an executor by the name of a top-level package."""

from orchestrator.workflow.executor import Executor, ExecutorSettings, common_settings

__all__ = ["Executor", "ExecutorSettings", "common_settings"]
