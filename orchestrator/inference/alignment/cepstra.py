"""What boundaries are found in: cepstra every 10 ms.

They are made of a model's own features. So audio, ready-made features and the training set's stored ones are
all on one scale, and what is learnt from one holds for the others.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from orchestrator.base.tensors import Array
from orchestrator.corpus.audio import Audio
from orchestrator.features.compute import SMALLEST_ENERGY
from orchestrator.features.config import FeatureConfig, Mfcc
from orchestrator.features.encoder_inputs import Wav2Vec2
from orchestrator.registry import FRONT_ENDS

DIM, SHIFT = 13, 0.01

_MFCC = FeatureConfig("mfcc", {"snip-edges": False, "use-energy": False})
# On the 16-bit scale. An encoder's samples have lost their own.
_LOUDNESS = 1000


class Cepstra:
    def __init__(self, config: FeatureConfig) -> None:
        front_end = FRONT_ENDS[config.kind]
        self._config, self._are_samples = config, isinstance(front_end, Wav2Vec2)
        self._are_cepstra = isinstance(front_end, Mfcc)
        self._are_spectral = front_end.is_mel or config.logarithmic
        self._is_energy_last = bool(config.settings.get("htk-compat")) and self._are_cepstra
        # Frames are centred, and digital silence is dithered.
        own = {key: each for key, each in config.settings.items() if key not in ("dither", "frame-shift")}
        self._hearing = replace(config, settings=own | {"snip-edges": False}) if self._are_spectral else _MFCC

    @property
    def scale(self) -> str | None:
        """Cepstra with the same are alike. None if a front end's features tell nothing of the audio's."""
        known = self._are_spectral or self._are_samples
        return f"{self._config.kind}{' htk' * self._is_energy_last}" if known else None

    def of_audio(self, blocks: Iterable[Audio]) -> Iterator[Array]:
        computer = self._hearing.computer()
        for block in blocks:
            features = computer.compute(block.resampled(self._hearing.sample_rate), "")
            yield _spread(self._reduced(features), len(block.samples) / block.rate)

    def of_features(self, features: Array) -> Array:
        """With no mean taken off."""
        seconds = len(features) * self._config.frame_shift_seconds
        if self._are_samples and len(features):
            gain = np.float32(_LOUDNESS / (features.std() or 1))
            features = _MFCC.computer().compute(features.ravel() * gain, "")
        return _spread(self._reduced(features), seconds)

    def _reduced(self, features: Array) -> Array:
        dim = features.shape[1]
        if self._are_cepstra or not self._are_spectral:
            return np.roll(features, self._is_energy_last, 1) @ np.eye(dim, DIM, dtype=np.float32)
        logs = features if self._config.logarithmic else np.log(np.maximum(features, SMALLEST_ENERGY))
        cosines = np.cos(np.pi / dim * np.outer(np.arange(dim) + 0.5, np.arange(DIM)))
        return np.asarray(logs @ cosines, np.float32)


def _spread(rows: Array, seconds: float) -> Array:
    """A shift that is no whole number of samples must not let the times drift."""
    count = round(seconds / SHIFT) if len(rows) else 0
    return rows[np.arange(count) * len(rows) // max(count, 1)]
