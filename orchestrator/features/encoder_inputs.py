"""The front ends of pretrained encoders. Each gives a frame for every whole 10 ms at 16 kHz."""

from orchestrator.errors import KorchError
from orchestrator.features.config import Computer, Conflict, FeatureConfig, FrontEnd
from orchestrator.options import Options

FRAME_SAMPLES = 160


class _Fixed(FrontEnd):
    settings = {**FrontEnd.settings, "frame-length": 10.0}

    def conflict(self, config: FeatureConfig) -> Conflict | None:
        if changed := [name for name in config.settings if name != "channel"]:
            return changed, f"--{changed[0]} cannot be changed for feature_type={config.kind}. Remove it."
        return None


class Whisper(_Fixed):
    bins = 80

    def dim(self, config: FeatureConfig) -> int:
        return self.bins

    def computer(self, config: FeatureConfig) -> Computer:
        from orchestrator.features.compute import WhisperComputer

        return WhisperComputer(self.bins)

    def is_logarithmic(self, config: FeatureConfig) -> bool:
        return True


class Whisper128(Whisper):
    bins = 128


class Wav2Vec2(_Fixed):
    """The samples themselves, with a mean of 0 and a variance of 1 in each utterance."""

    defaults = {"frequency_mask": 0.0, "perturbation": 0.0}
    normalises = True

    def check(self, options: Options) -> None:
        for name in self.defaults:
            if getattr(options, name):
                raise KorchError(f"feature_type={options.feature_type} has no frequencies. Set {name}=0.")

    def dim(self, config: FeatureConfig) -> int:
        return FRAME_SAMPLES

    def computer(self, config: FeatureConfig) -> Computer:
        from orchestrator.features.compute import SampleComputer

        return SampleComputer(self.normalises)


class RawWav2Vec2(Wav2Vec2):
    normalises = False
