"""A user's code draws on the global generators, which jobs that share a card have in common."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_TURN = threading.RLock()


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """One thread at a time has the generators of torch, numpy and Python, and leaves them as they were."""
    cards = [device] if device and device.type == "cuda" else []
    with _TURN, torch.random.fork_rng(devices=cards):
        states = random.getstate(), np.random.get_state()
        # On the CPU torch reads only 32 bits of a seed.
        seed %= 2**32
        torch.default_generator.manual_seed(seed)
        if cards:
            torch.cuda.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
