"""Scored audio that was trained or tuned on is noticed, and other recordings of the same words are not."""

import io
import json
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr

from orchestrator.check import overlap
from orchestrator.cli import check, status
from orchestrator.corpus.audio import AudioReader
from orchestrator.corpus.data_dir import read_data_dir, write_data_dir
from orchestrator.features.compute import FeatureComputer
from orchestrator.features.config import read_feature_config
from orchestrator.features.copies import CopyFinder
from orchestrator.recipe.resolve import resolve_options
from orchestrator.staleness.run import Run
from tests.workflow.project import DIGITS, ROOT

RATE = 16000


def through(rate, gain=1.0, **codec):
    def convert(samples):
        stream = io.BytesIO()
        soundfile.write(stream, soxr.resample(np.pad(gain * samples, (1105, 700)), RATE, rate), rate, **codec)
        return soxr.resample(soundfile.read(io.BytesIO(stream.getvalue()), dtype="float32")[0], rate, RATE)

    return convert


COPIES = {
    "mp3": through(22050, format="MP3"),
    "opus": through(RATE, format="OGG", subtype="OPUS", compression_level=0.9),
    "telephone": through(8000, format="WAV", subtype="ULAW"),
    "quiet": through(44100, 0.2, format="FLAC"),
    "piece": lambda samples: samples[3000 : -len(samples) // 4],
}


def samples_of(utterance):
    return AudioReader().read(utterance).resampled(RATE) / 32768


@cache
def voices():
    """All that 6 voices say, which is the same ten words over and over."""
    return list(map(samples_of, read_data_dir(DIGITS / "train")[:78]))


def features(clips, kind="fbank"):
    computer = FeatureComputer(read_feature_config(kind, ROOT / f"conf/{kind}.conf"))
    return [computer.compute(32768 * clip, str(len(clips))) for clip in clips]


def find(ours, theirs, kind="fbank"):
    return CopyFinder(ours.__getitem__, len(ours), kind).find(theirs)


@pytest.mark.parametrize("copy", COPIES)
def test_each_copy_is_traced_to_its_original(copy):
    copies = features([COPIES[copy](clip) for clip in voices()[::8]])
    assert find(copies, features(voices())) == {position: 8 * position for position in range(10)}


@pytest.mark.parametrize("kind", ["fbank", "mfcc"])
def test_one_synthetic_voice_raises_no_false_alarm(kind):
    matrices = features(voices(), kind)
    assert find(matrices[::2], matrices[1::2], kind) == {}
    assert find(features([COPIES["mp3"](voices()[3])], kind), matrices, kind) == {0: 3}


def test_one_speaker_of_the_same_words_raises_no_false_alarm(shared):
    paths = sorted((shared / "corpora/an4/wav").rglob("*.wav"))[:200]
    matrices = features([soundfile.read(path, dtype="float32")[0] for path in paths])
    assert find(matrices[::2], matrices[1::2]) == {}


def test_silence_and_blips_are_copies_of_nothing():
    constant = [np.zeros((frames, 40), np.float32) for frames in (0, 5, 300)]
    assert find(constant, constant) == {}


@pytest.fixture
def leaky(finished, monkeypatch):
    """A test set with a re-encoded training clip, one through a pipe, one of dev, and one of its own."""
    monkeypatch.chdir(finished.directory)
    train, dev, test = (read_data_dir(Path("data", name)) for name in ("train", "dev", "test"))
    soundfile.write("copy.mp3", COPIES["quiet"](samples_of(train[0])), RATE)
    utterances = [
        replace(train[0], id="a", audio=str(Path("copy.mp3").absolute())),
        replace(train[1], id="b", audio=f"cat {train[1].audio} |"),
        replace(dev[0], id="c"),
        replace(test[0], id="d"),
    ]
    write_data_dir(Path("leaky"), utterances)
    return {"train": {"a": train[0].id, "b": train[1].id}, "dev": {"c": dev[0].id}}


@pytest.mark.parametrize("seconds", [3600, 25])
def test_a_check_hears_copies_also_where_it_cannot_listen_to_all(leaky, capsys, monkeypatch, seconds):
    monkeypatch.setattr(overlap, "_MOST_SECONDS", seconds)
    assert check.main(["data/train", "dev=data/dev", "test=leaky", "--json"]) == 0
    problems = json.loads(capsys.readouterr().out)["problems"]
    assert [(each["kind"], each["message"][0]) for each in problems if "overlap" in each["kind"]] == [
        ("train-test-overlap", "a"),
        ("train-test-overlap", "b"),
        ("dev-test-overlap", "c"),
    ]


def test_it_is_said_wherever_the_wer_is(finished, leaky, capsys):
    given = {"test": "leaky,data/test"}
    finished.run_here(**given)
    exp = Path(finished.options["exp"])
    warning = (
        "flattered by audio that is also in the training data (2 of 4 utterances) "
        "and the dev set (1 of 4 utterances)"
    )
    scores = json.loads((exp / "decode_leaky/scores.json").read_text())
    assert (scores["overlap"], scores["warning"], scores["sentences"]) == (leaky, warning, 4)
    first, *_, last = (exp / "decode_leaky/wer").read_text().splitlines()
    assert first.startswith("%WER ") and first.endswith(" sub ]") and last.endswith(warning)
    assert warning in (exp / "decode_leaky/scores.txt").read_text()
    assert "flattered" not in (exp / "decode_test/wer").read_text()
    assert (exp / "report.html").read_text().count(warning) == 2

    assert finished.run_here(**given) == []
    lines = list(Run(resolve_options(finished.options | given)).results())
    assert [warning in line for line in lines] == [False, False, True, False]
    capsys.readouterr()
    for arguments in ([], [str(shutil.copytree(exp, "other"))]):
        status.main([str(exp), *arguments])
        assert "flattered" in capsys.readouterr().out
    status.main([str(exp), "--json"])
    assert json.loads(capsys.readouterr().out)["wer_warnings"] == {"leaky": warning}
