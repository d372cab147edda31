from itertools import pairwise

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.corpus.audio import AudioReader, blocks_of_samples
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import KorchError
from orchestrator.features.config import FeatureConfig
from orchestrator.features.extract import write_shard
from orchestrator.features.store import FeatureSet, gather
from orchestrator.inference.recordings import Recording, SpeechFeatures
from orchestrator.inference.speech import find_speech
from tests.workflow.project import DIGITS

RATE = 8000


def noise(seconds, level=1e-3):
    return np.random.default_rng(round(seconds * 100)).normal(0, level, round(seconds * RATE))


def syllables(seconds, level=0.1):
    """Four in a second, over a microphone's noise."""
    times = np.arange(round(seconds * RATE)) / RATE
    return level * np.sin(2 * np.pi * 400 * times) * np.sin(4 * np.pi * times) ** 2 + noise(
        seconds, level / 100
    )


def spans(*sounds, block_seconds=10):
    found = find_speech(blocks_of_samples(np.concatenate([[], *sounds]), RATE, block_seconds))
    return [(each.start_seconds, each.start_seconds + len(each.audio.samples) / RATE) for each in found]


def pieces(*sounds, cmvn="speaker"):
    recording = Recording("a", lambda: blocks_of_samples(np.concatenate(sounds), RATE, 10))
    config = FeatureConfig("fbank", {"sample-frequency": RATE})
    return [piece.features for piece in SpeechFeatures(config, cmvn, False).pieces(recording)]


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(1, 25), st.sampled_from([0.3, 0.01]), st.integers(2, 40)), max_size=4),
    st.sampled_from([0, 3e-5, 1e-3]),
    st.integers(1, 70),
)
def test_speech_is_found_at_any_level_between_pauses_of_any_length(turns, hiss, block_seconds):
    sounds = [noise(3, hiss)]
    for seconds, level, pause in turns:
        sounds += [syllables(seconds, level), noise(pause, hiss)]
    ends = np.cumsum([len(sound) / RATE for sound in sounds])
    found = spans(*sounds, block_seconds=block_seconds)
    np.testing.assert_allclose(np.ravel(found), ends[:-1], atol=0.15)


def test_speech_without_pauses_is_cut_where_it_is_quietest_and_none_is_lost():
    found = spans(*[syllables(10.7), noise(0.3)] * 8, syllables(2))
    assert (found[0][0], found[-1][1]) == (0, 90) and all(end - start <= 30 for start, end in found)
    for (_, end), (start, _) in pairwise(found):
        assert end % 11 > 10.7 and 0 <= start - end <= -end % 11


def test_a_quiet_consonant_belongs_to_its_word():
    hiss = np.diff(noise(0.4, 3e-3), prepend=0)
    ((start, end),) = spans(noise(3), hiss, syllables(1), hiss, noise(3))
    assert 2.8 < start <= 3 and 4.8 <= end < 5


def test_a_clip_stays_whole_unless_it_has_a_long_pause():
    assert spans(noise(1.2), syllables(1), noise(0.8), syllables(1), noise(1)) == [(0, 5)]
    assert len(spans(syllables(1), noise(2), syllables(1))) == 2
    assert spans(noise(5)) == []


def test_a_mean_is_that_of_near_speech_at_a_like_level():
    loud, softer, quiet = (syllables(2, level) for level in (0.5, 0.35, 0.02))
    pause = np.zeros(2 * RATE)
    means = [each.mean() for each in pieces(loud, pause, quiet, pause, softer)]
    np.testing.assert_allclose(means, np.log(0.5 / 0.35) * np.array([1, 0, -1]), atol=0.05)
    assert abs(pieces(loud, pause, softer, cmvn="utterance")[0].mean()) < 1e-3
    assert abs(pieces(loud, *[pause, quiet] * 16, pause, softer)[0].mean()) < 1e-3
    (both,) = pieces(loud, noise(0.3, 2e-4), quiet)
    assert abs(both[:200].mean() - both[-200:].mean()) < 1


def test_a_quiet_word_in_a_clip_shares_the_clips_mean():
    (clip,) = pieces(syllables(2, 0.5), noise(0.3, 2e-4), syllables(0.5, 0.02))
    assert abs(clip.mean()) < 1e-3 and clip[-50:].mean() < -3


def test_a_breath_in_a_pause_is_not_made_as_loud_as_speech():
    _, breath = pieces(syllables(2, 0.5), noise(2, 1e-4), noise(0.3, 6e-4), noise(2, 1e-4))
    assert breath.mean() < -3


@pytest.mark.parametrize("name", ["a.mp3", "a.ogg", "a.flac"])
def test_blocks_add_up_to_the_whole_file(tmp_path, name, capfd):
    path = tmp_path / name
    soundfile.write(path, *soundfile.read(DIGITS / "train/audio/adam.ogg", 80000))
    joined = np.concatenate([block.samples for block in AudioReader().blocks(path, 0.25)])
    np.testing.assert_allclose(
        joined, AudioReader().read(Utterance("a", "a", (), str(path))).samples, atol=0.1
    )
    assert capfd.readouterr().err == ""
    path.write_bytes(path.read_bytes()[:-4000])
    with pytest.raises(KorchError, match=name):
        list(AudioReader().blocks(path, 0.25))


@pytest.mark.parametrize("cmvn", ["speaker", "utterance", "sliding", "none"])
def test_files_get_the_features_that_an_experiment_computes(tmp_path, cmvn):
    paths = [tmp_path / name for name in ("a.wav", "b.wav")]
    for seed, path in enumerate(paths, 1):
        soundfile.write(path, np.random.default_rng(seed).normal(0, 0.001 * seed, 9000 * seed), 22050)
    # A recorder that streams leaves the length at 0.
    paths[1].write_bytes(paths[1].read_bytes()[:40] + bytes(4) + paths[1].read_bytes()[44:])
    config = FeatureConfig("fbank")
    write_shard([Utterance(path.stem, "one", (), str(path)) for path in paths], config, [1], tmp_path, 0)
    gather(tmp_path, 1)
    recordings = [Recording(path.stem, lambda path=path: AudioReader().blocks(path, 0.1)) for path in paths]
    speaker = SpeechFeatures(config, cmvn, False, recordings)
    for row, recording in enumerate(recordings):
        (piece,) = speaker.pieces(recording)
        np.testing.assert_allclose(piece.features, FeatureSet(tmp_path, cmvn)[row], atol=1e-5)
