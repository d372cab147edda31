import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.corpus.audio import AudioReader, blocks_of_samples
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import KorchError
from orchestrator.features.config import FeatureConfig
from orchestrator.features.extract import write_shard
from orchestrator.features.store import FeatureSet, gather
from orchestrator.inference.recordings import Recording, SpeakerFeatures, cut_at_pauses
from tests.workflow.project import DIGITS

RATE = 100


@given(st.lists(st.integers(1, 13), max_size=20), st.integers(1, 70))
def test_pieces_are_short_lose_nothing_and_end_in_pauses(phrases, block_seconds):
    speech = [np.r_[np.resize([0.5, -0.5], seconds * RATE), np.zeros(RATE // 2)] for seconds in phrases]
    samples = np.concatenate([[], *speech])
    pieces = list(cut_at_pauses(blocks_of_samples(samples, RATE, block_seconds)))
    assert np.array_equal(np.concatenate([[], *(audio.samples for _, audio in pieces)]), samples * 32768)
    lengths = [len(audio.samples) for _, audio in pieces]
    assert [round(start * RATE) for start, _ in pieces] == np.cumsum([0, *lengths])[:-1].tolist()
    assert all(length <= 30 * RATE for length in lengths)
    assert not any(audio.samples[-10:].any() for _, audio in pieces)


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


@pytest.mark.parametrize("cmvn", ["speaker", "utterance", "none"])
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
    speaker = SpeakerFeatures(recordings, config, cmvn, False)
    for row, recording in enumerate(recordings):
        (piece,) = speaker.pieces(recording)
        np.testing.assert_allclose(piece.features, FeatureSet(tmp_path, cmvn)[row], atol=1e-5)
