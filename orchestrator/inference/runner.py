"""Runs a network in the caller's process as a worker would, and leaves that process as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from orchestrator.runtime.device import Device
from orchestrator.runtime.worker_state import WorkerState


@contextmanager
def cpu_worker() -> Iterator[WorkerState]:
    """Within it torch has one thread, as in the experiment, so that the sums come out the same."""
    threads = torch.get_num_threads()
    worker = WorkerState(Device("cpu"))
    try:
        # Building a network draws on torch's global generator.
        with worker.reader, torch.random.fork_rng(devices=[]):
            yield worker
    finally:
        torch.set_num_threads(threads)
