"""`feature_type=waveform`: the samples themselves, a frame's worth to a row."""

from types import SimpleNamespace

from orchestrator.features.config import FrontEnd


class Waveform(FrontEnd):
    settings = {**FrontEnd.settings, "frame-length": 10.0}
    defaults = {"cmvn": "none", "frequency_mask": 0.0}

    def dim(self, config):
        return round(config.sample_rate * config.frame_shift_seconds)

    def computer(self, config):
        def compute(samples, _seed):
            return samples[: len(samples) - len(samples) % config.dim].reshape(-1, config.dim)

        return SimpleNamespace(compute=compute)
