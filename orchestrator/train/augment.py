"""SpecAugment (Park et al., 2019). The masks are drawn on the host, and applied on the device."""

from dataclasses import replace

import numpy as np

from orchestrator.train.device import Device
from orchestrator.train.minibatch import Minibatch

_BANDS = 2
_LONGEST_GAP_FRAMES = 10


def spec_augment(
    minibatch: Minibatch, frequency_mask: float, time_mask: float, random: np.random.Generator, device: Device
) -> Minibatch:
    utterances, frames, dim = minibatch.features.shape
    keep_dims = np.ones((utterances, 1, dim), np.float32)
    keep_frames = np.ones((utterances, frames, 1), np.float32)
    for row, length in enumerate(minibatch.frame_counts):
        for _ in range(_BANDS):
            keep_dims[row, 0, _span(dim, round(frequency_mask * dim), random)] = 0
        gaps = length * time_mask / (_LONGEST_GAP_FRAMES / 2)
        for _ in range(int(gaps + random.random())):
            keep_frames[row, _span(length, min(_LONGEST_GAP_FRAMES, length // 2), random)] = 0
    masked = minibatch.features * device.put(device.stage(keep_dims)) * device.put(device.stage(keep_frames))
    return replace(minibatch, features=masked)


def _span(size: int, widest: int, random: np.random.Generator) -> slice:
    width = random.integers(widest + 1)
    start = random.integers(size - width + 1)
    return slice(start, start + width)
