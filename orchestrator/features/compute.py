"""Fbank and MFCC of one signal, as Kaldi computes them; and the input of pretrained encoders.

kaldi-native-fbank gives the window and the mel filters. Its own extractors take a frame at a time, which is
slower than Kaldi, so the arithmetic is done here on blocks of frames.
"""

import kaldi_native_fbank
import numpy as np
import xxhash
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from orchestrator.features.config import FeatureConfig
from orchestrator.features.encoder_inputs import FRAME_SAMPLES

Floats = NDArray[np.float32]

_FRAME_FIELDS = {
    "blackman-coeff": "blackman_coeff",
    "frame-length": "frame_length_ms",
    "round-to-power-of-two": "round_to_power_of_two",
    "sample-frequency": "samp_freq",
    "window-type": "window_type",
}
_MEL_FIELDS = {"high-freq": "high_freq", "low-freq": "low_freq", "num-mel-bins": "num_bins"}
SMALLEST_ENERGY = float(np.finfo(np.float32).eps)
# A block's arrays fit in a core's cache.
_BLOCK_SAMPLES = 1 << 16
FULL_SCALE = 32768
_WHISPER_WINDOW = 400


class FeatureComputer:
    def __init__(self, config: FeatureConfig) -> None:
        self._config = config
        framing, mel = kaldi_native_fbank.FrameExtractionOptions(), kaldi_native_fbank.MelBanksOptions()
        for options, fields in ((framing, _FRAME_FIELDS), (mel, _MEL_FIELDS)):
            for name, field in fields.items():
                setattr(options, field, config[name])
        self._window = np.array(kaldi_native_fbank.FeatureWindowFunction(framing).window, np.float32)
        size = len(self._window)
        self._fft_size = 1 << (size - 1).bit_length() if config["round-to-power-of-two"] else size
        # Rounded as the library rounds the window's size.
        self._shift = int(
            np.float32(config.sample_rate) * np.float32(0.001) * np.float32(config["frame-shift"])
        )
        self._filters = np.array(kaldi_native_fbank.MelBanks(mel, framing).get_matrix(), np.float32).T
        self._cosines = _liftered_cosines(config) if config.kind == "mfcc" else None

    def compute(self, samples: Floats, dither_seed: str) -> Floats:
        """[frames, dim] from samples at the configured rate, on the 16-bit scale."""
        if dither := float(self._config["dither"]):
            random = np.random.default_rng(xxhash.xxh3_64_intdigest(dither_seed.encode()))
            noise = random.standard_normal(len(samples), np.float32)
            noise *= dither
            samples = np.add(noise, samples, out=noise)
        frames, block = self._frames(samples), max(1, _BLOCK_SAMPLES // self._fft_size)
        features = np.empty((len(frames), self._config.dim), np.float32)
        for start in range(0, len(frames), block):
            features[start : start + block] = self._features_of(frames[start : start + block])
        return features

    def _frames(self, samples: Floats) -> Floats:
        size, shift = len(self._window), self._shift
        if self._config["snip-edges"]:
            count = (len(samples) - size) // shift + 1
        elif count := (len(samples) + shift // 2) // shift:
            # Frames are centred on their stretches of time, and the signal is mirrored at its ends.
            samples = np.pad(samples, size, "symmetric")[size + shift // 2 - size // 2 :]
        if count <= 0:
            return np.empty((0, size), np.float32)
        return sliding_window_view(samples, size)[::shift][:count]

    def _features_of(self, frames: Floats) -> Floats:
        config = self._config
        if config["remove-dc-offset"]:
            frames = frames - frames.mean(1, keepdims=True)
        windowed = self._windowed(frames)
        # Without a factor of its own, numpy's FFT would work in double precision.
        spectrum = np.abs(np.fft.rfft(windowed, norm="forward")) * np.float32(self._fft_size)
        if config.kind == "mfcc" or config["use-power"]:
            spectrum *= spectrum
        features: Floats = spectrum @ self._filters
        if config.logarithmic:
            features = np.log(np.maximum(features, SMALLEST_ENERGY))
        if self._cosines is not None:
            features = features @ self._cosines
        if config["use-energy"]:
            source = frames if config["raw-energy"] else windowed
            floor = max(SMALLEST_ENERGY, float(config["energy-floor"]))
            energy = np.log(np.maximum(np.vecdot(source, source), floor))
            features = np.column_stack([energy, features[:, 1:] if config.kind == "mfcc" else features])
        if config["htk-compat"] and (config["use-energy"] or config.kind == "mfcc"):
            features = np.roll(features, -1, axis=1)
        return features

    def _windowed(self, frames: Floats) -> Floats:
        """Pre-emphasised too, and padded for the FFT."""
        padded = np.zeros((len(frames), self._fft_size), np.float32)
        own = padded[:, : len(self._window)]
        own[:, 0], own[:, 1:] = frames[:, 0], frames[:, :-1]
        own *= -float(self._config["preemphasis-coefficient"])
        own += frames
        own *= self._window
        return padded


class WhisperComputer:
    """The first frames of what Whisper's extractor gives for the signal with silence after it."""

    def __init__(self, bins: int) -> None:
        framing, mel = kaldi_native_fbank.FrameExtractionOptions(), kaldi_native_fbank.MelBanksOptions()
        framing.round_to_power_of_two = False
        mel.num_bins, mel.low_freq, mel.is_librosa = bins, 0, True
        self._filters = np.array(kaldi_native_fbank.MelBanks(mel, framing).get_matrix(), np.float32).T
        self._window = (np.hanning(_WHISPER_WINDOW + 1)[:-1] / FULL_SCALE).astype(np.float32)

    def compute(self, samples: Floats, _dither_seed: str) -> Floats:
        padded = np.pad(np.pad(samples, (0, _WHISPER_WINDOW)), (_WHISPER_WINDOW // 2, 0), "reflect")
        frames = sliding_window_view(padded, _WHISPER_WINDOW)[::FRAME_SAMPLES]
        blocks = np.array_split(frames, frames.size // _BLOCK_SAMPLES + 1)
        energies = [np.abs(np.fft.rfft(block * self._window)) ** 2 @ self._filters for block in blocks]
        logs = np.log10(np.maximum(np.concatenate(energies), 1e-10))
        # The floor is 80 dB below the peak.
        features: Floats = np.maximum(logs[: len(samples) // FRAME_SAMPLES], logs.max() - 8) / 4 + 1
        return features


class SampleComputer:
    def __init__(self, normalises: bool) -> None:
        self.normalises = normalises

    def compute(self, samples: Floats, _dither_seed: str) -> Floats:
        scaled = samples / np.float32(FULL_SCALE)
        if self.normalises and len(scaled):
            scaled = (scaled - scaled.mean()) / np.sqrt(scaled.var() + 1e-7)
        return scaled[: len(scaled) - len(scaled) % FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)


def _liftered_cosines(config: FeatureConfig) -> Floats:
    """[mel bin, cepstrum]"""
    bins, orders = int(config["num-mel-bins"]), np.arange(config.dim)
    cosines = np.sqrt(2 / bins) * np.cos(np.pi / bins * np.outer(np.arange(bins) + 0.5, orders))
    if not config["htk-compat"]:
        cosines[:, 0] /= np.sqrt(2)
    if lifter := float(config["cepstral-lifter"]):
        cosines *= 1 + lifter / 2 * np.sin(np.pi * orders / lifter)
    return np.asarray(cosines, np.float32)
