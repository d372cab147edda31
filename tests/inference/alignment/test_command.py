"""`korch align` with real networks and audio."""

import shutil
import tarfile
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import soundfile
from praatio import textgrid

from orchestrator.cli import align
from orchestrator.corpus.audio import AudioReader
from orchestrator.corpus.data_dir import read_data_dir, write_data_dir
from orchestrator.errors import KorchError
from orchestrator.features.store import FeatureSet
from orchestrator.inference import Aligner, format_transcript
from orchestrator.kaldi.matrix import encode_matrix, write_entry
from tests.workflow.project import Project


class Talk(NamedTuple):
    path: Path
    samples: np.ndarray
    rate: int
    clips: list
    """Each utterance, with its place in the talk as its segment."""


@pytest.fixture(scope="module")
def utterances(trained):
    return read_data_dir(trained.exp / "data/train")[:65]


@pytest.fixture(scope="module")
def aligner(trained):
    return Aligner(trained.exp)


@pytest.fixture(scope="module")
def talk(utterances, tmp_path_factory):
    """Over a minute of speech, with as much silence after its first third."""
    parts, clips, path = [], [], tmp_path_factory.mktemp("talk") / "my talk.wav"
    for place, each in enumerate(utterances):
        samples, rate = soundfile.read(each.audio, dtype="int16")
        start = sum(map(len, parts)) / rate
        clips.append(replace(each, audio=str(path), segment=(start, start + len(samples) / rate)))
        parts += [samples, np.zeros(60 * rate if place == 20 else rate // 3, np.int16)]
    soundfile.write(path, np.concatenate(parts), rate)
    return Talk(path, np.concatenate(parts), rate, clips)


def run(capfd, *arguments):
    assert align.main(list(map(str, arguments))) == 0
    output, errors = capfd.readouterr()
    return [line.split() for line in output.splitlines()], errors


def test_a_set_gives_a_ctm_textgrids_and_its_misfits_worst_first(trained, utterances, tmp_path, capfd):
    given = [replace(each, words=tuple(f"{w.title()}," for w in each.words)) for each in utterances[:13]]
    given[3] = replace(
        given[3], words=("Seven" if given[3].words[0] != "Seven," else "Two", *given[3].words[1:])
    )
    given[5] = replace(given[5], words=given[5].words * 40)
    given[-1] = replace(given[-1], id=f"{given[-1].id}/../x")
    write_data_dir(tmp_path / "data", given)
    flags = "--textgrids", tmp_path / "grids", "--misfits", tmp_path / "misfits.tsv"
    ctm, errors = run(capfd, trained.exp, tmp_path / "data", *flags)
    assert [(row[0], row[1], row[4]) for row in ctm] == [(u.id, "1", word) for u in given for word in u.words]
    assert "the text does not fit the audio in 2 places" in errors
    rows = [line.split("\t") for line in (tmp_path / "misfits.tsv").read_text().splitlines()]
    assert [row[0] for row in rows[:3]] == ["id", given[5].id, given[3].id] and given[3].words[0] in rows[2][
        4
    ]
    assert len(list((tmp_path / "grids").iterdir())) == len(given)
    words, phones = textgrid.openTextgrid(str(tmp_path / f"grids/{given[0].id}.TextGrid"), False).tiers
    own = [row for row in ctm if row[0] == given[0].id]
    assert [(f"{a:.2f}", f"{b - a:.2f}", text) for a, b, text in words.entries] == [
        tuple(r[2:5]) for r in own
    ]
    assert "".join(each.label for each in phones.entries) == "".join(utterances[0].words)
    assert words.maxTimestamp == pytest.approx(soundfile.info(given[0].audio).duration, abs=0.001)
    assert min(float(row[5]) for row in own) > 0.3
    with pytest.raises(KorchError, match="grids already exists"):
        run(capfd, trained.exp, tmp_path / "data", *flags)
    with pytest.raises(KorchError, match="is no list of misfits"):
        run(capfd, trained.exp, tmp_path / "data", "--misfits", tmp_path / "data/text")


def test_a_long_recording_is_cut_into_a_directory_that_trains(trained, talk, tmp_path, capfd):
    """Six of its clips have no text."""
    told = talk.clips[:40] + talk.clips[46:]
    (tmp_path / "said.txt").write_text("\n".join(" ".join(each.words) for each in told))
    ctm, errors = run(capfd, trained.exp, talk.path, tmp_path / "said.txt", "--segments", tmp_path / "cut")
    spans = np.array([each.segment for each in told for _ in each.words])
    starts, durations = np.array([row[2:4] for row in ctm], float).T
    is_inside = (starts >= spans[:, 0] - 0.15) & (starts + durations <= spans[:, 1] + 0.15) & (durations > 0)
    assert {row[0] for row in ctm} == {"my_talk"} and is_inside.mean() > 0.98 and "segments, with" in errors
    segments = read_data_dir(tmp_path / "cut")
    untold = talk.clips[41].segment[0], talk.clips[44].segment[1]
    assert all(each.segment[1] < untold[0] or each.segment[0] > untold[1] for each in segments)
    assert sum(len(each.words) for each in segments) > 0.9 * len(ctm)
    project = Project.create(tmp_path / "project", train=slice(0, 1), test=slice(0, 1))
    options = {"num_epochs": 1, "samples_per_iter": 20000, "num_jobs_initial": 1, "num_jobs_final": 1}
    project.run_here(target="combine", train=str(tmp_path / "cut"), dev=None, test=None, **options)
    assert (project.exp / "final.safetensors").exists()


def test_a_long_segment_of_a_pipe_has_times_from_its_own_start(aligner, talk, tmp_path):
    clips = talk.clips[18:24]
    start, end = clips[0].segment[0], clips[-1].segment[1]
    words = tuple(word for each in clips for word in each.words)
    whole = replace(clips[0], words=words, audio=f"cat '{talk.path}' |", segment=(start, end))
    write_data_dir(tmp_path, [whole])
    (piped,) = aligner.data(tmp_path)
    samples = talk.samples[round(start * talk.rate) : round(end * talk.rate)]
    given = aligner.samples(samples, talk.rate, " ".join(words))
    assert piped.seconds == given.seconds == pytest.approx(end - start)
    assert np.allclose([word[1:3] for word in piped.words], [word[1:3] for word in given.words], atol=0.1)
    assert piped.words[-1].end == pytest.approx(end - start, abs=0.4)
    assert words[0] in format_transcript(piped.transcript, "srt")
    with pytest.raises(KorchError, match="lies outside the recording"):
        list(AudioReader().blocks_of(replace(whole, segment=(start, 9999)), 10))


def test_recordings_need_only_their_texts_beside_them(aligner, utterances, tmp_path):
    (tmp_path / "ann").mkdir()
    for name, each in zip(("ann/1.txt", "2.lab"), utterances, strict=False):
        shutil.copy(each.audio, (tmp_path / name).with_suffix(".wav"))
        (tmp_path / name).write_text(" ".join(each.words))
    found = [(each.id, each.utterance.speaker, each.utterance.words) for each in aligner.data(tmp_path)]
    assert found == [("2", "2", utterances[1].words), ("ann-1", "ann", utterances[0].words)]
    assert [each.id for each in aligner.data(tmp_path / "2.wav")] == ["2"]
    (tmp_path / "2.lab").unlink()
    with pytest.raises(KorchError, match=r"2\.wav: it has no transcript"):
        aligner.data(tmp_path)


@pytest.mark.parametrize("noise", [0, 3])
def test_long_silences_in_a_set_move_no_word_of_any_clip(aligner, utterances, tmp_path, noise):
    samples, rate = soundfile.read(utterances[0].audio, dtype="int16")
    silence = np.random.default_rng(0).normal(0, noise, 10 * rate).astype(np.int16)
    (tmp_path / "ann").mkdir()
    for name, parts in {"padded": [silence, samples, silence], "plain": [samples], "void": [silence]}.items():
        soundfile.write(tmp_path / f"ann/{name}.wav", np.concatenate(parts), rate)
        (tmp_path / f"ann/{name}.txt").write_text(" ".join(utterances[0].words))
    padded, plain, void = aligner.data(tmp_path)
    # The clip's own noise stands out from the silence, so the outer words may take it.
    times = [np.ravel([word[1:3] for word in each.words])[1:-1] for each in (padded, plain)]
    assert np.allclose(times[0] - 10, times[1], atol=0.1) and max(padded.misfit, plain.misfit) < 10
    assert not any(word.confidence or word.end - word.start for word in void.words)


@pytest.mark.parametrize("length", [0, 50, 16000])
def test_silence_has_none_of_its_words_and_speech_may_have_no_text(aligner, utterances, length):
    silence = aligner.samples(np.zeros(length, np.int16), 16000, "one two")
    assert [word.confidence < 0.1 for word in silence.words] == [True, True] and silence.misfit > 10
    untold = aligner.file(utterances[0].audio, "")
    assert not untold.words and untold.misfit > 10 and untold.phones[0].text == "<spn>"


def test_ready_made_features_need_no_audio(aligner, trained, tmp_path):
    utterances, features = (
        read_data_dir(trained.exp / "data/test"),
        FeatureSet(trained.exp / "features/test", "none"),
    )
    with (tmp_path / "feats.ark").open("wb") as stream:
        offsets = [
            write_entry(stream, key, encode_matrix(features[row])) for row, key in enumerate(features.ids)
        ]
    places = [f"{tmp_path}/feats.ark:{offset}" for offset in offsets]
    write_data_dir(
        tmp_path, [replace(u, audio=None, features=at) for u, at in zip(utterances, places, strict=True)]
    )
    one, other = (
        np.array([word[1:3] for each in aligner.data(path) for word in each.words])
        for path in (tmp_path, trained.exp / "data/test")
    )
    assert np.mean(abs(one - other) < 0.055) > 0.85


def test_the_first_releases_models_align_unless_they_are_kaldis(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parents[2] / "experiment/release_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    for model in ("exp/ctc", "export/lfmmi"):
        for each in Aligner(model).data("data/test"):
            assert [word.text for word in each.words] == list(each.utterance.words)
            times = [0, *(time for word in each.words for time in word[1:3]), each.seconds + 0.001]
            assert all(one <= other for one, other in pairwise(times))
            assert len(each.phones) >= 2 * len(each.words)
    for model in ("exp/nnet2", "export/nnet2"):
        with pytest.raises(KorchError, match="one of Kaldi's nnet2 or chain models"):
            Aligner(model)


def test_an_unsaid_passage_in_a_clip_gets_no_time_and_moves_no_word(aligner, utterances):
    clip = max(utterances, key=lambda each: len(each.words))
    first, *rest = clip.words
    unsaid = [word for word in ("SIX", "SEVEN", "ZERO", "EIGHT", "TWO") if word not in (first, rest[0])][
        :3
    ] * 3
    right = aligner.file(clip.audio, " ".join(clip.words)).words
    found = aligner.file(clip.audio, " ".join([first, *unsaid, *rest])).words
    assert [word.start == word.end for word in found] == [False, *[True] * 9, *[False] * len(rest)]
    assert [each.start for each in found[10:]] == pytest.approx([each.start for each in right[1:]], abs=0.05)
