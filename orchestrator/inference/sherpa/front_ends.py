"""The computers of `features/compute.py` in torch, with their own windows and filters, for tracing to ONNX.

Each maps samples on the 16-bit scale to [frame, dim]. Audio that is too short for a frame gets one.
"""

from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.base.tensors import Array
from orchestrator.features.compute import (
    FULL_SCALE,
    SMALLEST_ENERGY,
    FeatureComputer,
    SampleComputer,
    WhisperComputer,
)
from orchestrator.features.config import FeatureConfig
from orchestrator.features.encoder_inputs import FRAME_SAMPLES

# A prime, so that no two frames get the same noise.
_DITHER_SAMPLES = 16_001


def traceable(config: FeatureConfig) -> nn.Module | None:
    """None for the front end of another package, which may compute anything."""
    computer = config.computer()
    if type(computer) is FeatureComputer:
        return _Mel(config)
    if type(computer) is WhisperComputer:
        return _Whisper(config.dim)
    return _Samples(computer.normalises) if type(computer) is SampleComputer else None


class _Mel(nn.Module, FeatureComputer):
    def __init__(self, config: FeatureConfig) -> None:
        nn.Module.__init__(self)
        FeatureComputer.__init__(self, config)
        windowing = self._windowed(np.eye(len(self._window), dtype=np.float32))
        self.windowing = constant(windowing)
        self.fourier = _fourier(windowing)
        self.filters = constant(self._filters)
        self.cosines = None if self._cosines is None else constant(self._cosines)
        self.noise = constant(np.random.default_rng(0).normal(0, float(config["dither"]), _DITHER_SAMPLES))

    def forward(self, samples: Tensor) -> Tensor:
        config, size, shift, length = self._config, len(self._window), self._shift, samples.shape[0]
        samples = samples + self.noise[torch.arange(length) % _DITHER_SAMPLES]
        if config["snip-edges"]:
            count, first = (torch.sym_max(length, size) - size) // shift + 1, 0
        else:
            count, first = torch.sym_max((length + shift // 2) // shift, 1), shift // 2 - size // 2
        frames = _frames(samples, count, first, size, shift)
        if config["remove-dc-offset"]:
            frames = frames - frames.mean(1, keepdim=True)
        power = _power(frames, self.fourier)
        features = (power if config.kind == "mfcc" or config["use-power"] else power.sqrt()) @ self.filters
        if config.logarithmic:
            features = features.clamp(min=SMALLEST_ENERGY).log()
        if self.cosines is not None:
            features = features @ self.cosines
        if config["use-energy"]:
            source = frames if config["raw-energy"] else frames @ self.windowing
            floor = max(SMALLEST_ENERGY, float(config["energy-floor"]))
            energy = source.square().sum(1, keepdim=True).clamp(min=floor).log()
            features = torch.cat([energy, features[:, 1:] if config.kind == "mfcc" else features], 1)
        if config["htk-compat"] and (config["use-energy"] or config.kind == "mfcc"):
            features = torch.cat([features[:, 1:], features[:, :1]], 1)
        return features


class _Whisper(nn.Module, WhisperComputer):
    def __init__(self, bins: int) -> None:
        nn.Module.__init__(self)
        WhisperComputer.__init__(self, bins)
        self.fourier, self.filters = _fourier(np.diag(self._window)), constant(self._filters)

    def forward(self, samples: Tensor) -> Tensor:
        size, length = len(self._window), samples.shape[0]
        centres = torch.arange((length + size // 2) // FRAME_SAMPLES + 1) * FRAME_SAMPLES
        places = (centres[:, None] + torch.arange(-size // 2, size // 2)).abs()
        energies = _power(functional.pad(samples, (0, size))[places], self.fourier) @ self.filters
        logs = energies.clamp(min=1e-10).log10()
        return torch.maximum(logs[torch.arange(_whole_frames(length))], logs.max() - 8) / 4 + 1


class _Samples(nn.Module):
    def __init__(self, normalises: bool) -> None:
        super().__init__()
        self.normalises = normalises

    def forward(self, samples: Tensor) -> Tensor:
        """They come with a mean of 0."""
        scaled = samples / FULL_SCALE
        if self.normalises:
            scaled = scaled * (scaled.square().mean() + 1e-7).rsqrt()
        return _frames(scaled, _whole_frames(samples.shape[0]), 0, FRAME_SAMPLES, FRAME_SAMPLES)


def _whole_frames(samples: int) -> int:
    return cast(int, torch.sym_max(samples // FRAME_SAMPLES, 1))


def _fourier(windowing: Array) -> Tensor:
    """From a frame to the real and imaginary parts of the spectrum of `frame @ windowing`."""
    spectra = np.fft.rfft(windowing.astype(np.float64))
    return constant(np.hstack([spectra.real, spectra.imag]))


def _power(frames: Tensor, fourier: Tensor) -> Tensor:
    real, imaginary = (frames @ fourier).chunk(2, 1)
    return real.square() + imaginary.square()


def _frames(samples: Tensor, count: int, first: int, size: int, shift: int) -> Tensor:
    """The signal is mirrored at its ends."""
    length = samples.shape[0]
    places = torch.arange(count)[:, None] * shift + torch.arange(first, first + size)
    places = torch.maximum(places, -1 - places)
    return samples[torch.minimum(places, 2 * length - 1 - places).clamp(min=0)]


def constant(values: Array) -> Tensor:
    return nn.Buffer(torch.tensor(values, dtype=torch.float32))
