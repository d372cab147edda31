"""From the samples that sherpa-onnx passes to a network's features, in operations that ONNX has."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.base.tensors import Array
from orchestrator.errors import KorchError
from orchestrator.features.cmvn import WINDOW_FRAMES, Cmvn
from orchestrator.features.compute import FULL_SCALE
from orchestrator.features.config import FeatureConfig
from orchestrator.inference.sherpa.front_ends import constant, traceable

RATE = 16_000
"""sherpa-onnx resamples all audio to it."""

# What sherpa-onnx adds to the variance before it divides by the deviation.
_EPSILON = 1e-5
# That of speech at full scale. Above it, rounding hides the level.
_LARGEST_VARIANCE = 0.1
_SMALLEST_VARIANCE = 1e-20
_FILTER_ZEROS = 64


def standardised(samples: Array) -> Array:
    """[1, sample]: what sherpa-onnx makes of samples between -1 and 1."""
    return np.asarray((samples - samples.mean()) / math.sqrt(samples.var() + _EPSILON), np.float32)[None]


class Features(nn.Module):
    """From `standardised` samples to [frame, dim]. An utterance stands for its speaker."""

    def __init__(self, config: FeatureConfig, cmvn: Cmvn, norm_vars: bool, name: Path) -> None:
        super().__init__()
        if config.sample_rate > RATE or config.sample_rate % 1:
            raise KorchError(
                f"{name} hears audio at {config.sample_rate:g} Hz, and sherpa-onnx passes it at {RATE} Hz. "
                f"Train with --sample-frequency={RATE} in the feature config."
            )
        if (front_end := traceable(config)) is None:
            raise KorchError(
                f"{name} has the front end {config.kind}, which korch cannot write as ONNX. "
                "For sherpa-onnx, train with feature_type=fbank or mfcc."
            )
        self.resample = nn.Identity() if config.sample_rate == RATE else _Resampler(int(config.sample_rate))
        self.front_end = front_end
        self.cmvn, self.norm_vars = cmvn, norm_vars

    def forward(self, samples: Tensor) -> Tensor:
        features: Tensor = self.front_end(self.resample(_at_own_level(samples[0])))
        if self.cmvn == "sliding":
            return features - _sliding_mean(features)
        if self.cmvn != "none":
            features = features - features.mean(0)
            if self.norm_vars:
                features = features * features.square().mean(0).clamp(min=_SMALLEST_VARIANCE).rsqrt()
        return features


def _at_own_level(samples: Tensor) -> Tensor:
    """On the 16-bit scale. A variance of v has become v / (v + epsilon), which tells v."""
    lost = 1 - samples.double().square().mean()
    deviation = (_EPSILON / lost.clamp(min=_EPSILON / _LARGEST_VARIANCE)).sqrt()
    return samples * (FULL_SCALE * deviation).float()


def _sliding_mean(features: Tensor) -> Tensor:
    frames = features.shape[0]
    window = torch.sym_min(frames, WINDOW_FRAMES)
    sums = functional.pad(features.double().cumsum(0), (0, 0, 1, 0))
    starts = (torch.arange(frames) - window // 2).clamp(0, frames - window)
    return torch.div((sums[starts + window] - sums[starts]).float(), window)


class _Resampler(nn.Module):
    """Down to `rate`, by a windowed sinc with a row of taps for each phase."""

    def __init__(self, rate: int) -> None:
        super().__init__()
        common = math.gcd(rate, RATE)
        self.phases, self.step, ratio = rate // common, RATE // common, rate / RATE
        self.reach = math.ceil(_FILTER_ZEROS / ratio)
        times = np.arange(-self.reach, self.reach + self.step) * ratio - np.arange(self.phases)[:, None]
        window = np.cos(np.pi / 2 * np.clip(times / _FILTER_ZEROS, -1, 1)) ** 2
        self.taps = constant((ratio * np.sinc(times) * window)[:, None])

    def forward(self, samples: Tensor) -> Tensor:
        padded = functional.pad(samples, (self.reach, self.reach + self.step))
        phases = functional.conv1d(padded[None, None], self.taps, stride=self.step)[0]
        return phases.T.flatten()[torch.arange(samples.shape[0] * self.phases // self.step + 1)]
