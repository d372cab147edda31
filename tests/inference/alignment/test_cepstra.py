import numpy as np
import pytest

from orchestrator.corpus.audio import AudioReader, blocks_of_samples
from orchestrator.features.config import FeatureConfig
from orchestrator.inference.alignment.cepstra import Cepstra
from orchestrator.registry import FRONT_ENDS
from tests.workflow.project import DIGITS

CONFIGS = [
    *(FeatureConfig(kind) for kind in ("fbank", "mfcc", "whisper", "wav2vec2", "wav2vec2_raw")),
    FeatureConfig("fbank", {"use-log-fbank": False}),
    FeatureConfig("fbank", {"sample-frequency": 22050.0, "dither": 0.0}),
    FeatureConfig("mfcc", {"htk-compat": True, "frame-shift": 20.0}),
]


@pytest.fixture(scope="module")
def audio():
    return AudioReader().blocks(DIGITS / "test/audio/f3-00.ogg", 60).__next__()


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_audio_and_stored_features_give_the_same_cepstra_with_the_level_first(audio, config):
    cepstra = Cepstra(config)
    (heard,) = cepstra.of_audio([audio])
    stored = cepstra.of_features(config.computer().compute(audio.resampled(config.sample_rate), ""))
    assert len(heard) - len(stored) in range(-1, 4)
    frames = np.array_split(audio.samples, len(heard))
    level = np.log([np.var(each) + 1 for each in frames])
    assert np.corrcoef(level, heard[:, 0])[0, 1] > 0.8
    assert np.allclose(stored.std(0), heard.std(0), rtol=0.25)


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_times_do_not_drift(config):
    blocks = blocks_of_samples(np.zeros(8000 * 25, np.int16), 8000, 10)
    found = np.concatenate(list(Cepstra(config).of_audio(blocks)))
    assert found.shape == (2500, 13) and np.isfinite(found).all()


def test_features_that_are_no_spectrum_leave_the_audio_to_mfccs(audio, monkeypatch):
    (expected,) = Cepstra(FeatureConfig("mfcc", {"use-energy": False})).of_audio([audio])
    monkeypatch.setattr(FRONT_ENDS["whisper"], "is_logarithmic", lambda _: False)
    cepstra = Cepstra(FeatureConfig("whisper"))
    assert cepstra.scale is None and np.array_equal(*cepstra.of_audio([audio]), expected)
