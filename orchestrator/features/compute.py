"""Fbank and MFCC of one signal, as Kaldi computes them."""

import kaldi_native_fbank
import numpy as np
import xxhash
from numpy.typing import NDArray

from orchestrator.features.config import DEFAULTS, FeatureConfig

_FRAME_FIELDS = {
    "blackman-coeff": "blackman_coeff",
    "frame-length": "frame_length_ms",
    "frame-shift": "frame_shift_ms",
    "preemphasis-coefficient": "preemph_coeff",
    "remove-dc-offset": "remove_dc_offset",
    "round-to-power-of-two": "round_to_power_of_two",
    "sample-frequency": "samp_freq",
    "snip-edges": "snip_edges",
    "window-type": "window_type",
}
_MEL_FIELDS = {"high-freq": "high_freq", "low-freq": "low_freq", "num-mel-bins": "num_bins"}
_APPLIED_TO_SAMPLES = ("channel", "dither")


class FeatureComputer:
    def __init__(self, config: FeatureConfig) -> None:
        self._config = config
        is_mfcc = config.kind == "mfcc"
        self._extractor_type = kaldi_native_fbank.OnlineMfcc if is_mfcc else kaldi_native_fbank.OnlineFbank
        self._options = kaldi_native_fbank.MfccOptions() if is_mfcc else kaldi_native_fbank.FbankOptions()
        # The library's dither has no seed, so its features would depend on what was computed before.
        self._options.frame_opts.dither = 0
        for name in DEFAULTS[config.kind]:
            if name in _FRAME_FIELDS:
                setattr(self._options.frame_opts, _FRAME_FIELDS[name], config[name])
            elif name in _MEL_FIELDS:
                setattr(self._options.mel_opts, _MEL_FIELDS[name], config[name])
            elif name not in _APPLIED_TO_SAMPLES:
                setattr(self._options, name.replace("-", "_"), config[name])

    def compute(self, samples: NDArray[np.float32], dither_seed: str) -> NDArray[np.float32]:
        """[frames, dim] from samples at the configured rate, on the 16-bit scale."""
        if dither := float(self._config["dither"]):
            random = np.random.default_rng(xxhash.xxh3_64_intdigest(dither_seed.encode()))
            samples = samples + np.float32(dither) * random.standard_normal(len(samples), np.float32)
        extractor = self._extractor_type(self._options)
        # The binding reads sample by sample, which is quicker from a memoryview than from an array or a list.
        extractor.accept_waveform(self._config.sample_rate, samples.data)
        extractor.input_finished()
        features = np.empty((extractor.num_frames_ready, self._config.dim), np.float32)
        for frame in range(len(features)):
            features[frame] = extractor.get_frame(frame)
        return features
