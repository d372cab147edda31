"""Runs a network in the caller's process as a worker would, and leaves that process as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from orchestrator.runtime.cache import Lane
from orchestrator.runtime.device import Device


@contextmanager
def cpu_lane() -> Iterator[Lane]:
    """Within it torch has one thread, as in the experiment, so that the sums come out the same."""
    threads = torch.get_num_threads()
    lane = Lane(Device("cpu"))
    try:
        # Building a network draws on torch's global generator.
        with lane.reader, torch.random.fork_rng(devices=[]):
            yield lane
    finally:
        torch.set_num_threads(threads)
