import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile

from orchestrator.base import columns
from orchestrator.corpus.audio import AudioReader
from orchestrator.corpus.data_dir import read_data_dir
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import DamagedFileError, InputError, KorchError
from orchestrator.features import extract, index
from orchestrator.features.compute import FeatureComputer
from orchestrator.features.config import FeatureConfig, read_feature_config
from orchestrator.features.extract import estimate_bytes, write_shard
from orchestrator.features.layout import relocate
from orchestrator.features.store import FeatureSet, gather
from orchestrator.kaldi.matrix import encode_matrix, write_entry
from tests.kaldi.archives import read_matrices

CONF = Path(__file__).parents[2] / "conf"
FBANK = FeatureConfig("fbank")
SPEEDS = (0.9, 1.0, 1.1)


def build(directory, utterances, config=FBANK, speeds=(1.0,), shards=1):
    for shard in range(shards):
        write_shard(utterances[shard::shards], config, speeds, directory, shard)
    gather(directory, shards)
    return directory


def load(directory, cmvn="none"):
    features = FeatureSet(directory, cmvn)
    return {key: features[position] for position, key in enumerate(features.ids)}


def computed(utterances, config):
    computer, reader = FeatureComputer(config), AudioReader()
    return {
        each.id: computer.compute(reader.read(each).resampled(config.sample_rate), each.id)
        for each in utterances
    }


def assert_same(found, expected, tolerance=0.0):
    assert list(found) == list(expected)
    for key, matrix in expected.items():
        np.testing.assert_allclose(found[key], matrix, rtol=0, atol=tolerance, strict=True)


def run_kaldi(env, directory, *command):
    subprocess.run([*command, "ark:out.ark"], cwd=directory, env=env, check=True)
    return dict(read_matrices(directory / "out.ark"))


def encoded(value):
    if value.ndim == 1:
        return b"\0BDV \4" + np.int32(len(value)).tobytes() + value.tobytes()
    return encode_matrix(value)


def ready_made(path, matrices):
    with path.open("wb") as stream:
        offsets = {key: write_entry(stream, key, encoded(value)) for key, value in matrices.items()}
    return [Utterance(key, "s", (), features=f"{path}:{offset}") for key, offset in offsets.items()]


@pytest.fixture
def utterances(tmp_path):
    made = []
    for number, key in enumerate(["a-1", "a-2", "b-1", "b-2"], 1):
        noise = np.random.default_rng(number).normal(0, 0.01 * number, 4000 * number)
        soundfile.write(tmp_path / f"{key}.wav", noise, 16000)
        made.append(Utterance(key, key[0], (), str(tmp_path / f"{key}.wav")))
    return made


@pytest.mark.parametrize("name", ["fbank", "mfcc", "mfcc_hires"])
def test_the_shipped_configs_agree_with_kaldi(shared, tmp_path, name):
    expected = dict(read_matrices(shared / f"kaldi-an4/expected/feats/{name}.ark"))
    data = read_data_dir(shared / "kaldi-an4/data/train_hires")
    config = read_feature_config(name.removesuffix("_hires"), CONF / f"{name}.conf")
    config = replace(config, settings={**config.settings, "dither": 0.0})
    chosen = [replace(each, features=None) for each in data if each.id in expected]
    assert_same(computed(chosen, config), expected, 2e-3)
    for key, stored in load(build(tmp_path, chosen, config)).items():
        assert (abs(stored - expected[key]) < np.ptp(expected[key], 0) / 500 + 5e-3).all()
    assert (tmp_path / "feats.0.ark").stat().st_size < 0.3 * sum(each.nbytes for each in expected.values())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("fbank", "--use-energy --snip-edges=false --window-type=hamming --frame-shift=12.5 --low-freq=64"),
        ("fbank", "--use-power=false --round-to-power-of-two=false --window-type=blackman --frame-length=20"),
        ("mfcc", "--htk-compat --raw-energy=false --cepstral-lifter=0 --preemphasis-coefficient=0.5"),
        ("mfcc", "--energy-floor=1e9 --remove-dc-offset=false --window-type=hanning"),
    ],
)
def test_other_options_agree_with_kaldi(kaldi_env, tmp_path, utterances, kind, options):
    (tmp_path / "f.conf").write_text("\n".join(["--dither=0", *options.split()]))
    (tmp_path / "wav.scp").write_text("".join(f"{each.id} {each.audio}\n" for each in utterances))
    expected = run_kaldi(kaldi_env, tmp_path, f"compute-{kind}-feats", "--config=f.conf", "scp:wav.scp")
    assert_same(computed(utterances, read_feature_config(kind, tmp_path / "f.conf")), expected, 2e-3)


@pytest.mark.parametrize("settings", [{"use-log-fbank": False}, {"use-energy": True, "energy-floor": 1e30}])
def test_what_a_byte_would_spoil_is_stored_exactly(tmp_path, utterances, settings):
    config = FeatureConfig("fbank", settings)
    assert_same(load(build(tmp_path, utterances, config)), computed(utterances, config))


def test_a_shard_of_floats_joins_a_compressed_one(tmp_path, utterances, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(extract, "compress_matrix", encode_matrix)
        write_shard(utterances[::2], FBANK, [1], tmp_path, 0)
    write_shard(utterances[1::2], FBANK, [1], tmp_path, 1)
    gather(tmp_path, 2)
    found, exact = load(tmp_path), computed(utterances, FBANK)
    assert [np.array_equal(found[key], exact[key]) for key in exact] == [True, False, True, False]
    assert_same(found, exact, 0.03)
    centred = load(tmp_path, "speaker")
    np.testing.assert_allclose(np.concatenate([centred["a-1"], centred["a-2"]]).mean(0), 0, atol=1e-5)


def test_compressed_features_are_used_in_place(shared, tmp_path):
    expected = dict(read_matrices(shared / "kaldi-an4/expected/feats/train_hires_first3.ark"))
    data = [each for each in read_data_dir(shared / "kaldi-an4/data/train_hires") if each.speaker == "fash"]
    found = load(build(tmp_path, data, speeds=SPEEDS))
    assert len(found) == len(data)
    assert (tmp_path / "feats.0.ark").stat().st_size == 0
    assert_same({key: found[key] for key in expected}, expected, 1e-4)
    kaldi_stats = dict(read_matrices(shared / "kaldi-an4/data/train_hires/cmvn.ark"))["fash"]
    np.testing.assert_allclose(dict(read_matrices(tmp_path / "cmvn.ark"))["fash"], kaldi_stats, 1e-4, 0.05)


def test_kaldi_reads_a_moved_directory_and_normalises_it_alike(kaldi_env, tmp_path, utterances):
    moved = build(tmp_path / "first", utterances, speeds=SPEEDS, shards=2).rename(tmp_path / "new place")
    relocate(moved)
    assert_same(load(moved), run_kaldi(kaldi_env, moved, "copy-feats", "scp:feats.scp"), 1e-5)
    command = ["apply-cmvn", "--utt2spk=ark:utt2spk", "scp:cmvn.scp", "scp:feats.scp"]
    assert_same(load(moved, "speaker"), run_kaldi(kaldi_env, moved, *command), 1e-5)
    stats = run_kaldi(kaldi_env, moved, "compute-cmvn-stats", "--spk2utt=ark:spk2utt", "scp:feats.scp")
    for speaker, ours in read_matrices(moved / "cmvn.ark"):
        np.testing.assert_allclose(ours, stats[speaker], rtol=1e-6)


def test_relocate_writes_only_after_a_move(tmp_path, utterances):
    first = build(tmp_path / "first", utterances)
    inode = (first / "feats.scp").stat().st_ino
    relocate(first)
    relocate(tmp_path / "not made yet")
    assert (first / "feats.scp").stat().st_ino == inode
    relocate(copy := shutil.copytree(first, tmp_path / "copy"))
    assert (copy / "feats.scp").read_text().startswith(f"a-1 {copy}/feats.0.ark:4\n")
    assert (copy / "cmvn.scp").read_text().startswith(f"a {copy}/cmvn.ark:2\n")


def test_perturbed_copies_have_kaldis_names(tmp_path, utterances):
    features = FeatureSet(build(tmp_path, utterances[3:], speeds=SPEEDS), "speaker")
    assert (list(features.source_ids), features.dim, len(features)) == (["b-2"] * 3, 23, 3)
    assert (tmp_path / "utt2num_frames").read_text() == "b-2 98\nsp0.9-b-2 109\nsp1.1-b-2 89\n"
    assert (tmp_path / "utt2spk").read_text() == "b-2 b\nsp0.9-b-2 sp0.9-b\nsp1.1-b-2 sp1.1-b\n"


def test_perturbing_twice_is_refused(tmp_path, utterances):
    with pytest.raises(KorchError, match=r"two utterances are named sp0\.9-a-1"):
        build(tmp_path, [utterances[0], replace(utterances[0], id="sp0.9-a-1")], speeds=SPEEDS)


def test_no_bit_depends_on_the_shards_the_order_or_the_words(tmp_path, utterances):
    def contents(directory):
        return {path.name: path.read_bytes() for path in directory.iterdir() if path.suffix != ".scp"}

    one = build(tmp_path / "one", utterances, speeds=SPEEDS)
    other = build(tmp_path / "other", utterances, speeds=SPEEDS, shards=5)
    assert_same(load(other, "speaker"), load(one, "speaker"))
    np.testing.assert_array_equal(FeatureSet(one, "speaker").scale(), FeatureSet(other, "speaker").scale())
    build(other, [replace(each, words=("X",)) for each in reversed(utterances)], speeds=SPEEDS)
    assert contents(other) == contents(one)


def test_dither_differs_between_utterances(tmp_path):
    soundfile.write(tmp_path / "silence.wav", np.zeros(800), 16000)
    found = load(build(tmp_path, [Utterance(key, "s", (), str(tmp_path / "silence.wav")) for key in "ab"]))
    assert (found["a"] != found["b"]).all()
    assert 5 < found["a"][:, -1].mean() < 10


@pytest.mark.parametrize("cmvn", ["speaker", "utterance", "sliding", "none"])
def test_means_and_scale(tmp_path, utterances, cmvn):
    raw = list(load(build(tmp_path, utterances)).values())
    mean = {"speaker": np.concatenate(raw[:2]).mean(0), "none": 0}.get(cmvn, raw[0].mean(0))
    found = list(load(tmp_path, cmvn).values())
    np.testing.assert_allclose(found[0], raw[0] - mean, atol=1e-4)
    np.testing.assert_allclose(FeatureSet(tmp_path, cmvn).scale(), 1 / np.concatenate(found).std(0), 1e-4)


@pytest.mark.parametrize("samples", [0, 399])
def test_audio_too_short_for_a_frame_is_kept(tmp_path, utterances, samples):
    soundfile.write(tmp_path / "short.wav", np.zeros(samples), 16000)
    short = Utterance("c-1", "c", (), str(tmp_path / "short.wav"))
    features = FeatureSet(build(tmp_path, [utterances[0], short], speeds=(1, 1.1), shards=2), "speaker")
    assert features.frames.tolist() == [23, 0, 21, 0]
    assert features[1].shape == (0, 23)
    assert np.isfinite(features.scale()).all()


def test_threads_get_arrays_of_their_own(tmp_path, utterances):
    features = FeatureSet(build(tmp_path, utterances), "none")
    expected = list(load(tmp_path).values())
    with ThreadPoolExecutor(4) as pool:
        for number, matrix in enumerate(pool.map(features.__getitem__, [0, 1, 2, 3] * 20)):
            np.testing.assert_array_equal(matrix, expected[number % 4])
            matrix[:] = 0


DAMAGES = {
    "cut off": lambda path: path.write_bytes(path.read_bytes()[:-4]),
    "have changed": lambda path: path.write_bytes(path.read_bytes()[:-4] + b"1234"),
    "missing": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_to_our_archive_is_named(tmp_path, utterances, damage):
    features = FeatureSet(build(tmp_path, utterances), "none")
    DAMAGES[damage](tmp_path / "feats.0.ark")
    with pytest.raises(DamagedFileError, match=damage) as caught:
        features[3]
    assert caught.value.path == str(tmp_path / "feats.0.ark")


@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_to_the_users_archive_is_their_input(tmp_path, damage):
    features = FeatureSet(build(tmp_path, ready_made(tmp_path / "own.ark", {"a": np.ones((3, 2))})), "none")
    DAMAGES[damage](tmp_path / "own.ark")
    with pytest.raises(InputError, match=rf"own\.ark: .*{damage}"):
        features[0]


def test_damage_anywhere_in_the_index_is_named_or_harmless(tmp_path, utterances):
    expected = load(build(tmp_path, utterances[:1]), "speaker")
    content = (path := tmp_path / "index.npz").read_bytes()
    for place in range(0, len(content), 11):
        for damaged in (content[:place], content[:place] + b"\xf1" + content[place + 1 :]):
            path.write_bytes(damaged)
            try:
                assert_same(load(tmp_path, "speaker"), expected)
            except DamagedFileError as error:
                assert error.path == str(path)


def test_an_index_too_large_to_hold_gives_the_same(tmp_path, utterances, monkeypatch):
    expected = load(build(tmp_path, utterances, shards=3), "speaker")
    monkeypatch.setattr(columns, "BLOCK_BYTES", 1)
    assert_same(load(tmp_path, "speaker"), expected)


def test_an_index_from_a_newer_korch(tmp_path, utterances, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(index, "FORMAT_VERSION", 99)
        build(tmp_path, utterances[:1])
    with pytest.raises(KorchError, match="format version 99"):
        FeatureSet(tmp_path, "none")


def test_ranges_and_constant_dimensions(tmp_path):
    matrix = np.array([[0, 7], [1, 7], [5, 7], [9, 7]], np.float32)
    [whole] = ready_made(tmp_path / "own.ark", {"a": matrix})
    features = FeatureSet(build(tmp_path, [replace(whole, features=whole.features + "[1:2]")]), "speaker")
    assert features[0].tolist() == [[-2, 0], [2, 0]]
    assert features.scale().tolist() == [0.5, 1]
    assert (tmp_path / "feats.scp").read_text() == f"a {tmp_path}/own.ark:2[1:2]\n"


@pytest.mark.parametrize(
    ("second", "shards", "message"),
    [
        (np.ones((2, 3)), 1, "utterance b has features of dimension 3, and others have 2"),
        (np.ones((2, 3)), 2, "differ in dimension: 2 for a and 3 for b"),
        (np.full((2, 2), np.nan), 1, "utterance b has NaN"),
        (np.ones(2), 1, "utterance b, at byte 51: the entry is not a Kaldi matrix"),
    ],
)
def test_unusable_ready_made_features(tmp_path, second, shards, message):
    with pytest.raises(KorchError, match=message):
        build(tmp_path, ready_made(tmp_path / "own.ark", {"a": np.ones((2, 2)), "b": second}), shards=shards)


def test_a_failed_shard_leaves_no_file(tmp_path, utterances):
    with pytest.raises(InputError, match="status 1"):
        build(tmp_path / "out", [*utterances, Utterance("z", "z", (), "false |")])
    assert list((tmp_path / "out").iterdir()) == []


@pytest.mark.parametrize("config", [FBANK, FeatureConfig("fbank", {"use-log-fbank": False})])
def test_the_estimate_is_near_the_size(tmp_path, utterances, config):
    many = [replace(each, id=f"{each.id}-{copy}") for each in utterances for copy in range(5)]
    size = sum(path.stat().st_size for path in build(tmp_path / "out", many, config, SPEEDS).iterdir())
    assert size <= estimate_bytes(many, config, SPEEDS) <= 1.15 * size
