"""The parts of a folder for sherpa-onnx. `tests/test_install.py` runs a whole one, from audio."""

import random
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnx.parser
import pytest
import soundfile
import soxr
import torch

from orchestrator.corpus.text import split_unspaced
from orchestrator.decode.graph import build_graph
from orchestrator.decode.search import Weights
from orchestrator.decode.searchers import Search
from orchestrator.decode.symbols import read_symbols
from orchestrator.decode.vocabulary import prepare_search
from orchestrator.errors import KorchError
from orchestrator.features.cmvn import subtract_sliding_mean
from orchestrator.features.config import FeatureConfig
from orchestrator.inference import export_model
from orchestrator.inference.sherpa import search as sherpa_search
from orchestrator.inference.sherpa.audio import Features, standardised
from orchestrator.options import Options
from orchestrator.registry import FRONT_ENDS
from orchestrator.units import Spelling
from orchestrator.units.lexicon import Lexicon
from tests.decode.test_open_vocabulary import CHARACTERS, SUBWORDS, TEXT
from tests.decode.test_search import TRICKY, arpa_text, random_model, spoken, unigram_graph
from tests.inference import sherpa
from tests.workflow.project import DIGITS

NAME = Path("exp/mine")
WIDE = Search("beam", 1000, 7000)
SPEECH = soundfile.read(DIGITS / "test/audio/f3-02.ogg")[0] / 4


def hearing(directory, search, weights):
    """Gives a function from a network's scores to what the real sherpa-onnx prints for them."""
    made, folder = sherpa_search.SherpaSearch(directory, search, weights, NAME), directory / "sherpa"
    folder.mkdir(exist_ok=True)
    (folder / "graph.fst").write_bytes(b"".join(made.graph().encode()))
    (folder / "tokens.txt").write_bytes(b"".join(made.tokens()))

    def hear(scores):
        given = made.scores()(torch.from_numpy(scores)).numpy()
        model = onnx.parser.parse_model(
            '<ir_version: 9, opset_import: ["": 18]> constant (float[1, n] samples) => '
            f"(float{list(given.shape)} scores) {{ scores = Identity(given) }}"
        )
        model.graph.initializer.append(onnx.numpy_helper.from_array(given, "given"))
        onnx.save(model, folder / "model.onnx")
        return sherpa.load(folder)(SPEECH[:1600], 16000)

    return hear


def assert_same_words(directory, search, columns):
    rng = np.random.default_rng(0)
    for weights in (Weights(0.4, -1), Weights(2.5, 2)):
        hear, searcher, lengths = hearing(directory, search, weights), search.open(directory), []
        for frames in (2, 17, 60):
            # A column often stays high for some frames.
            scores = rng.normal(0, 5, (frames, columns)).repeat(rng.integers(1, 4, frames), 0)
            scores = (scores + rng.normal(0, 1, scores.shape)).astype(np.float32)
            (words,) = searcher.decode(scores, [weights])
            assert hear(scores).split() == words
            lengths.append(len(words))
        assert max(lengths) > 1


@pytest.fixture(params=[2, 5], ids="{} text frames".format)
def any_size(request, monkeypatch):
    """As with a vocabulary so large that words are cut into pieces."""
    monkeypatch.setattr(sherpa_search, "_MOST_TEXT_FRAMES", request.param)
    monkeypatch.setattr(sherpa_search, "_FRAME_COST", -(10**6))


@pytest.fixture
def released(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "experiment/release_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_homophones_and_words_that_begin_others_come_out_as_in_korch(tmp_path):
    (tmp_path / "lm.arpa").write_text(arpa_text(random_model(random.Random(0), 3), 3))
    build_graph(TRICKY, tmp_path / "lm.arpa", tmp_path)
    assert_same_words(tmp_path, WIDE, 4)


@pytest.mark.parametrize("objective", ["ctc", "lfmmi"])
@pytest.mark.parametrize("spelling", [CHARACTERS, SUBWORDS], ids=["characters", "bpe"])
def test_an_open_vocabulary_comes_out_as_in_korch(tmp_path, objective, spelling, any_size):
    prepare_search(Options(objective=objective), spelling, None, TEXT, tmp_path)
    assert_same_words(tmp_path, WIDE, len(read_symbols(tmp_path / "tokens.txt")) // 2)


@pytest.mark.parametrize(("name", "kind", "labels"), [("lfmmi", "beam", 2), ("nnet2", "hmm", 1)])
def test_graphs_of_phones_and_of_kaldi_give_korchs_words(released, name, kind, labels):
    graph = released / "export" / name / "graph"
    assert_same_words(graph, Search(kind, 1000, 7000), len(read_symbols(graph / "tokens.txt")[1:]) // labels)


@pytest.mark.parametrize("spelling", [CHARACTERS, SUBWORDS], ids=["characters", "bpe"])
def test_a_greedy_search_stays_greedy(tmp_path, spelling):
    prepare_search(Options(objective="ctc", search="greedy"), spelling, None, TEXT, tmp_path)
    assert_same_words(tmp_path, Search("greedy", 16, 7000), len(spelling.lexicon([]).units) + 1)


def test_words_that_mean_something_to_sherpa_onnx_stay_as_they_are(tmp_path, any_size):
    words = ["BRSIL", "abc</s>", "a▁b▁", "▁", "<blk>", "12", "Ærø", "ǆ\u0186", "aaaaaaaaa", "<0x41>"]
    lexicon = Lexicon({word: [(f"p{number}",)] for number, word in enumerate(words)})
    unigram_graph(tmp_path, lexicon, **dict.fromkeys(words, -1))
    scores = spoken(lexicon, " ".join(f"p{number} - p{number}" for number in range(len(words))))
    assert hearing(tmp_path, WIDE, Weights(1, 0))(scores) == " ".join(f"{word} {word}" for word in words)


def test_text_without_spaces_gets_them_only_before_other_scripts(tmp_path):
    lexicon = Lexicon({"你": [("n",)], "好": [("h",)], "ok": [("o",)]})
    unigram_graph(tmp_path, lexicon, **dict.fromkeys(lexicon.pronunciations, -1))
    text = hearing(tmp_path, Search("beam", 16, 7000, True), Weights(1, 0))(spoken(lexicon, "n h o - o n"))
    assert text == "你好 ok ok你" and len(split_unspaced(text)) == 5


def test_speech_that_is_cut_off_in_a_word_keeps_its_other_words(tmp_path):
    lexicon = Lexicon({"A": [("a",)], "LONG": [tuple("bcdefghijklmnopqrstuvwxyz")]})
    unigram_graph(tmp_path, lexicon, A=-1, LONG=-1)
    scores = spoken(lexicon, "a - a b c d e f g h i j k l m n o p q r s t")
    assert hearing(tmp_path, Search("beam", 16, 7000), Weights(1, 0))(scores).startswith("A A")


def features_of(samples, config, cmvn="none", norm_vars=False):
    return Features(config, cmvn, norm_vars, NAME)(torch.from_numpy(standardised(samples))).numpy()


@pytest.mark.parametrize("seed", range(20))
def test_the_features_are_korchs_for_any_config_and_level(seed):
    rng = random.Random(seed)
    kind = rng.choice(["fbank", "mfcc"])
    switches = ["snip-edges", "htk-compat", "raw-energy", "remove-dc-offset", "use-energy", "use-power"]
    settings = {name: rng.random() < 0.5 for name in (*switches, "use-log-fbank", "round-to-power-of-two")}
    settings |= {
        "dither": 0.0,
        "window-type": rng.choice(["povey", "hamming", "rectangular"]),
        "frame-shift": rng.choice([10.0, 12.5]),
        "high-freq": rng.choice([0.0, -400.0]),
        "energy-floor": rng.choice([0.0, 1e6]),
    }
    samples = SPEECH[: rng.choice([400, 9999, 30000])]
    samples = (samples + np.random.default_rng(seed).normal(0, 1e-3, len(samples))) * rng.choice([1, 0.03])
    samples -= samples.mean()
    config = FeatureConfig(kind, settings)
    expected = config.computer().compute(32768 * samples.astype(np.float32), "")
    np.testing.assert_allclose(features_of(samples, config), expected, rtol=2e-3, atol=2e-2)


@pytest.mark.parametrize("kind", FRONT_ENDS)
@pytest.mark.parametrize(("length", "gain"), [(400, 1), (30000, 1), (16159, 0.01)])
def test_every_front_end_of_korchs_is_traceable(kind, length, gain):
    samples = gain * (SPEECH[:length] + np.random.default_rng(0).normal(0, 1e-3, length))
    samples -= samples.mean()
    config = FeatureConfig(kind, {"dither": 0.0})
    expected = config.computer().compute(32768 * samples.astype(np.float32), "")
    tolerance = 1e-3 * abs(expected).max()
    np.testing.assert_allclose(features_of(samples, config), expected, atol=tolerance, strict=True)


@pytest.mark.parametrize("rate", [8000, 11025])
def test_a_model_of_a_lower_rate_gets_its_features(rate):
    config = FeatureConfig("fbank", {"sample-frequency": rate, "dither": 0.0, "high-freq": -400.0})
    samples = SPEECH + np.random.default_rng(0).normal(0, 1e-3, len(SPEECH))
    expected = config.computer().compute(32768 * soxr.resample(samples, 16000, rate).astype(np.float32), "")
    np.testing.assert_allclose(features_of(samples, config), expected, atol=0.05)


def test_digital_silence_gets_the_dither_and_a_few_samples_get_a_frame():
    config, samples = FeatureConfig("fbank"), np.concatenate([SPEECH - SPEECH.mean(), np.zeros(48000)])
    expected = config.computer().compute(32768 * samples.astype(np.float32), "")
    np.testing.assert_allclose(features_of(samples, config)[-290:].mean(0), expected[-290:].mean(0), atol=0.4)
    for edges in (True, False):
        assert np.isfinite(features_of(SPEECH[:3], FeatureConfig("mfcc", {"snip-edges": edges}))).sum() == 13


def test_each_kind_of_cmvn():
    config, samples = FeatureConfig("mfcc"), np.concatenate([SPEECH] * 3 + [SPEECH / 9] * 3)
    plain = features_of(samples, config)
    centred = plain - plain.mean(0)
    np.testing.assert_allclose(features_of(samples, config, "utterance"), centred, atol=1e-3)
    np.testing.assert_allclose(
        features_of(samples, config, "speaker", True), centred / plain.std(0), atol=1e-3
    )
    subtract_sliding_mean(plain)
    np.testing.assert_allclose(features_of(samples, config, "sliding"), plain, atol=1e-3)
    assert not np.allclose(plain, centred, atol=1)


def test_what_sherpa_onnx_cannot_run_is_refused_and_leaves_nothing(released):
    with pytest.raises(KorchError, match=r"ready-made features.*--mfcc-config"):
        export_model(released / "exp/nnet2", released / "out/model", sherpa_onnx=True)
    assert not list((released / "out").iterdir())
    with pytest.raises(KorchError, match=r"exp/mine hears audio at 22050 Hz.*--sample-frequency=16000"):
        features_of(SPEECH, FeatureConfig("fbank", {"sample-frequency": 22050.0}))
    with (
        mock.patch.object(FeatureConfig, "computer"),
        pytest.raises(KorchError, match="cannot write as ONNX"),
    ):
        features_of(SPEECH, FeatureConfig("fbank"))
    phones = Spelling("phones", path=str(DIGITS / "lexicon.txt"))
    prepare_search(Options(objective="ctc", search="greedy"), phones, None, [["ONE"]], released / "out")
    with pytest.raises(KorchError, match="with search=beam"):
        hearing(released / "out", Search("greedy", 16, 7000), Weights(1, 0))
