"""A user's lists on their way through a run."""

import csv
import gc
import gzip
import shutil
import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile

from orchestrator.base.files import digest_file
from orchestrator.corpus.data_dir import read_data_dir, write_data_dir
from orchestrator.corpus.problems import Problems
from orchestrator.corpus.utterance import Utterance
from orchestrator.egs.index import read_egs
from orchestrator.errors import InputError
from orchestrator.experiment.paths import Experiment
from orchestrator.features.config import FeatureConfig
from orchestrator.features.extract import write_shard
from orchestrator.features.store import FeatureSet, gather
from orchestrator.kaldi.matrix import encode_matrix
from orchestrator.recipe.resolve import read_inputs, resolve_options
from orchestrator.stages.facts import audio
from orchestrator.stages.reading import tell_warnings
from orchestrator.staleness import run as run_module


@pytest.fixture
def project(project, monkeypatch):
    monkeypatch.chdir(project.directory)
    return project


def write_csv(path, utterances):
    with path.open("w", newline="") as stream:
        rows = ([each.audio, 0, " ".join(each.words), each.speaker, each.id] for each in reversed(utterances))
        csv.writer(stream).writerows(
            [["wav_filename", "wav_filesize", "transcript", "speaker", "utt_id"], *rows]
        )
    return path


def replace_in(paths, old, new):
    for path in paths:
        path.write_text(path.read_text().replace(old, new))


def test_an4_as_csv_and_as_kaldi_directory_gives_the_same_features_and_labels(project, shared):
    an4 = read_inputs(resolve_options({"recipe": "an4", "corpus": shared / "corpora/an4"})).listed
    write_data_dir(project.directory / "kaldi", an4.sets["train"])
    write_csv(project.directory / "an4.csv", an4.sets["train"])
    options = dict.fromkeys(["dev", "test", "lexicon", "lm"]) | {"search": "greedy", "target": "egs"}
    made = []
    for train in ("kaldi", "an4.csv"):
        project.run_here(train=train, exp=f"exp/{train}", **options)
        exp = project.directory / "exp" / train
        files = [*exp.glob("features/*/*.ark"), *exp.glob("egs/*.safetensors")]
        made.append({path.relative_to(exp): digest_file(path) for path in files})
    assert made[0] == made[1] and {path.suffix for path in made[0]} == {".ark", ".safetensors"}
    assert sum(len(read_egs(exp / "egs", name).rows) for name in ("train", "dev")) == 948


def test_csv_files_give_a_model_and_every_test_utterance_is_scored(project, capsys):
    soundfile.write("data/audio/blip.wav", np.zeros(80), 16000)
    odd = Utterance("blip", "blip", ("ÜBER", "ONE"), "data/audio/blip.wav")
    for name, extra in (("train", [replace(odd, words=("ONE",))]), ("test", [odd])):
        write_csv(project.directory / f"{name}.csv", read_data_dir(project.directory / "data" / name) + extra)
    given = {"train": "train.csv", "test": "test.csv", "text_case": "lower", "num_epochs": 1}
    project.run_here(**given, **dict.fromkeys(["dev", "lexicon", "lm"]))
    assert "train.csv:2: blip is too short for its transcript" in capsys.readouterr().err
    assert "test.csv:2: blip: the alphabet lacks" in (project.exp / "log/check.log").read_text()
    assert "blip\tits audio is too short" in "".join(
        path.read_text() for path in project.exp.glob("egs/*.tsv")
    )
    assert "blip über one\n" in (project.exp / "data/test/text").read_text()
    assert " / 13, " in (project.exp / "decode_test/wer").read_text()


def test_faults_of_lists_and_audio_stop_a_run_together_and_before_it_writes(project):
    first, second, *_ = read_data_dir(project.directory / "data/train")
    (project.directory / first.audio).unlink()
    (project.directory / second.audio).write_bytes(b"")
    with pytest.raises(InputError, match=r"wav.scp:1: .*there is no file.*\n.*wav.scp:2: .*audio is empty"):
        project.run_here()
    assert not project.exp.exists()


def test_a_resumed_run_does_not_open_the_audio_again(project, monkeypatch):
    heard, check = [], run_module.Run._check
    monkeypatch.setattr(run_module.Run, "_check", lambda run, sets: heard.append(sets) or check(run, sets))
    project.run_here(target="features")
    project.run_here(target="train", exit_stage=1)
    project.run_here(target="train", exit_stage=2)
    assert heard == [["train", "dev", "test"], []]


def test_lexicon_and_language_model_meet_the_text_in_any_unicode_form(project):
    data = project.directory / "data"
    replace_in(data.glob("*/text"), "ONE", "ÉÉN")
    replace_in([data / "lexicon.txt", data / "lm.arpa"], "ONE", unicodedata.normalize("NFD", "ÉÉN"))
    project.run_here(target="train", exit_stage=1)
    assert (project.exp / "egs/train.left_out.tsv").read_text() == ""
    assert "ÉÉN" in (project.exp / "graph/words.txt").read_text().split()


def stored(directory, files):
    directory.mkdir()
    for name, content in files.items():
        (directory / name).write_text(content)
    write_data_dir(directory / "copy", read_data_dir(directory))
    write_shard(read_data_dir(directory / "copy"), FeatureConfig("fbank", {"dither": 0.0}), [1], directory, 0)
    gather(directory, 1)
    return FeatureSet(directory, "none")


def test_the_channel_column_chooses_the_audio(tmp_path):
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, (8000, 2))
    for name, channels in {"both": samples, "right": samples[:, 1]}.items():
        soundfile.write(tmp_path / f"{name}.wav", channels, 16000)
    files = {"text": "a X\nb X\nc X\n", "segments": "a both 0 -1 0\nb both 0 -1 1\nc right 0 -1\n"}
    features = stored(tmp_path / "d", files | {"wav.scp": "both ../both.wav\nright ../right.wav\n"})
    assert np.array_equal(features[1], features[2]) and not np.array_equal(features[0], features[2])


def test_features_from_a_pipe_are_stored(tmp_path):
    matrix = np.arange(12, dtype=np.float32).reshape(4, 3)
    (tmp_path / "m.gz").write_bytes(gzip.compress(encode_matrix(matrix)))
    files = {"text": "a X\nb X\n", "feats.scp": "a gunzip -c ../m.gz |\nb gunzip -c ../m.gz |[1:2]\n"}
    features = stored(tmp_path / "d", files)
    (tmp_path / "m.gz").unlink()
    assert np.array_equal(features[0], matrix) and np.array_equal(features[1], matrix[1:3])


@pytest.mark.parametrize("count", [3, 4])
def test_a_run_names_the_log_if_it_leaves_a_warning_unsaid(tmp_path, capsys, count):
    problems = Problems()
    for line in range(1, count + 1):
        problems.warn("too-short", "train.csv", line, "it is short.")
    tell_warnings(problems, Experiment(tmp_path))
    assert ("check.log has every warning" in capsys.readouterr().err) == (count == 4)


@pytest.mark.parametrize(("form", "slash"), [("{}", "//"), ("cat {} |", "/./")])
def test_new_audio_is_noticed_however_its_path_is_spelt(project, form, slash):
    data = project.directory / "data"
    first, second, *_ = utterances = read_data_dir(data / "test")

    def fact(slash):
        spelt = [replace(each, audio=form.format(f"{data}{slash}audio/{each.id}.wav")) for each in utterances]
        write_data_dir(data / "test", spelt)
        return run_module.Run(resolve_options(project.options), 1).survey().facts[audio("test")]

    before = fact(slash)
    assert fact("/") == before
    shutil.copy(second.audio, first.audio)
    assert fact(slash) != before


def test_a_run_that_has_planned_holds_no_utterance(project):
    run = run_module.Run(resolve_options(project.options), 1)
    run.experiment.stamps.mkdir(parents=True)
    run.prepare(run.survey(), None, None)

    def held():
        lists = (each.listed_in for each in gc.get_objects() if type(each) is Utterance)
        return sum(path in (Path("data/train/text"), Path("data/test/text")) for path in lists)

    gc.collect()
    before = held()
    run.forget_corpus()
    assert before - held() == 28 and list(run.results()) == []
