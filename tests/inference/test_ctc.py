"""One small model that does recognise digits. It is trained from characters, with no lexicon and no LM."""

import json
import multiprocessing
import os
import re
import shutil
import sys
import tracemalloc
from contextlib import chdir, nullcontext

import numpy as np
import onnxruntime
import pytest
import soundfile
import soxr
import srt
import torch
from safetensors.numpy import load_file

from orchestrator.cli import export, transcribe
from orchestrator.corpus.table import read_table
from orchestrator.decode.posteriors import read_shard
from orchestrator.errors import KorchError
from orchestrator.features.store import FeatureSet
from orchestrator.inference import Transcriber, export_model, recogniser
from orchestrator.runtime.device import Device
from orchestrator.scoring.alignment import score
from orchestrator.slots.protocol import DeviceUnusableError


@pytest.fixture(scope="module")
def transcriber(trained):
    return Transcriber(trained.exp)


def clips(project, speaker):
    return sorted(project.directory.glob(f"data/audio/{speaker}-*.wav"))


def hypotheses(project):
    return read_table(project.exp / "decode_test/hyp.txt", str.split)


def test_it_has_learnt_the_digits_and_is_scored_in_full(trained):
    assert trained.wer() < 25
    scores = json.loads((trained.exp / "decode_test/scores.json").read_text())
    assert list(scores["speakers"]) == ["f3", "linda"] and round(scores["wer"], 2) == trained.wer()
    assert "%CER" in (trained.exp / "decode_test/scores.txt").read_text()


def test_an_export_gives_the_experiments_hypotheses_after_the_experiment_is_gone(trained, tmp_path, capfd):
    copy = trained.copy(tmp_path / "copy")
    export.main([str(copy.exp), str(tmp_path / "out"), "--onnx"])
    shutil.rmtree(copy.exp)
    model = (tmp_path / "out").rename(tmp_path / "moved")
    assert all("learning how the units sound" in line for line in capfd.readouterr().err.splitlines())
    (copy.directory / "data/test/text").unlink()
    transcribe.main([str(model), str(copy.directory / "data/test")])
    expected = (trained.exp / "decode_test/hyp.txt").read_text()
    assert capfd.readouterr().out == expected
    for speaker in ("f3", "linda"):
        transcribe.main([str(model), "--same-speaker", *map(str, clips(trained, speaker))])
    assert capfd.readouterr().out == expected

    session = onnxruntime.InferenceSession(model / "model.onnx")
    features = FeatureSet(trained.exp / "features/test", "speaker")
    for key, scores in read_shard(trained.exp / "decode_test/shards", 0, 1):
        (found,) = session.run(["scores"], {"features": features[features.ids.index(key)]})
        np.testing.assert_allclose(found, scores, atol=1e-3)
    assert os.fsencode(torch.__path__[0]) not in (model / "model.onnx").read_bytes()


def test_greedy_search_needs_no_forward_pass_and_is_exported(trained, tmp_path):
    copy = trained.copy(tmp_path / "copy")
    copy.options = dict(trained.options)
    assert not {"forward.test", "train.last"} & set(copy.run_here(search="greedy"))
    assert [path.name for path in (copy.exp / "graph").iterdir()] == ["spellings.json"]
    assert json.loads((copy.exp / "decode_test/scores.json").read_text())["cer"] < 30
    export_model(copy.exp, tmp_path / "out")
    found = Transcriber(tmp_path / "out").data_dir(copy.directory / "data/test")
    assert {each.id: each.words for each in found} == hypotheses(copy)


def test_the_best_checkpoint_is_exported_without_its_optimiser(trained, tmp_path):
    export_model(trained.exp, tmp_path / "out", best=True)
    exported, best = (
        load_file(tmp_path / "out/model.safetensors"),
        load_file(trained.exp / "best.safetensors"),
    )
    assert exported.keys() == trained.tensors().keys() < best.keys()
    assert all(np.array_equal(tensor, best[name]) for name, tensor in exported.items())


def test_any_rate_and_format_gives_the_same_words(trained, transcriber, tmp_path):
    samples, rate = soundfile.read(clips(trained, "linda")[1])
    (words,) = (each.words for each in transcriber.files(clips(trained, "linda")[1]))
    (tmp_path / "b").mkdir()
    paths = [tmp_path / name for name in ("a b.flac", "same.wav", "b/same.wav")]
    for path, other in zip(paths, (44100, 48000, 22050), strict=True):
        soundfile.write(path, np.column_stack([soxr.resample(samples, rate, other)] * 2), other)
    found = list(transcriber.files(paths))
    assert len(words) > 2 and [each.words for each in found] == [words] * 3
    assert [each.id for each in found] == ["a_b", str(paths[1]), str(paths[2])]
    assert transcriber.samples(samples, rate).words == words
    assert transcriber.samples((samples * 32768).astype(np.int16), rate).text == " ".join(words)
    assert transcriber.samples(samples[:0], rate).words == transcriber.samples(samples[:99], rate).words == []


def test_a_long_recording_keeps_its_words_and_their_times_in_flat_memory(
    trained, transcriber, tmp_path, capfd
):
    parts = [soundfile.read(path, dtype="int16")[0] for path in clips(trained, "linda")]
    texts = [
        read_table(trained.directory / "data/test/text", str.split)[p.stem] for p in clips(trained, "linda")
    ]
    peaks = {}
    for repeats in (8, 20):
        soundfile.write(tmp_path / f"{repeats}.wav", np.concatenate(parts * repeats), 16000)
        tracemalloc.start()
        transcribe.main([str(trained.exp), str(tmp_path / f"{repeats}.wav"), "--ctm", "--cores", "1"])
        peaks[repeats] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        lines = [line.split() for line in capfd.readouterr().out.splitlines()]
    assert peaks[20] < 1.2 * peaks[8]
    ends = np.cumsum([len(part) / 16000 for part in parts * 20])
    heard = {clip: [] for clip in range(len(ends))}
    for key, channel, start, duration, word in lines:
        assert (key, channel) == ("20", "1") and 0 < float(duration) < 1
        heard[int(np.searchsorted(ends, float(start) + float(duration) / 2))].append(word)
    assert ends[-1] > 300 and score(dict(enumerate(texts * 20)), heard).wer < 25


@pytest.mark.parametrize(("hiss", "quietest"), [(0, 1), (3e-4, 1), (0, 0.05)])
def test_clips_that_are_joined_with_pauses_are_heard_as_well_as_alone(trained, transcriber, hiss, quietest):
    random, paths = np.random.default_rng(0), clips(trained, "f3") + clips(trained, "linda")
    texts = read_table(trained.directory / "data/test/text", str.split)
    sounds = []
    for path in paths:
        pause = random.normal(0, hiss, random.integers(2 * 16000, 4 * 16000))
        sounds += [pause, soundfile.read(path)[0] * quietest ** random.random()]
    found = transcriber.samples(np.concatenate(sounds), 16000, times=True)
    bounds = np.cumsum([len(sound) / 16000 for sound in sounds])
    heard = {path.stem: [] for path in paths}
    for word, times in zip(found.words, found.times, strict=True):
        sound = np.searchsorted(bounds, np.mean(times))
        assert sound % 2, f"{word} lies in a pause"
        heard[paths[sound // 2].stem].append(word)
    alone = {each.id: each.words for each in transcriber.files(paths)}
    assert score(texts, heard).wer < score(texts, alone).wer + 5


def printed(capfd, trained, *arguments, said=""):
    assert transcribe.main([str(trained.exp), *map(str, arguments)]) == 0
    output = capfd.readouterr()
    assert output.err == said
    return output.out


@pytest.fixture(scope="module")
def talks(trained, tmp_path_factory):
    """A recording of over a minute, a clip, and one with no sound."""
    folder = tmp_path_factory.mktemp("talks")
    parts = [soundfile.read(path, dtype="int16")[0] for path in clips(trained, "linda")]
    soundfile.write(folder / "a talk.WAV", np.concatenate(parts * 4), 16000)
    (folder / "more").mkdir()
    soundfile.write(folder / "more/clip.flac", parts[1], 16000)
    soundfile.write(folder / "quiet.wav", np.zeros(16000), 16000)
    for name in ("._a talk.wav", "notes.txt"):
        (folder / name).write_text("no audio")
    return folder


def test_the_output_is_the_same_for_any_number_of_cores(trained, talks, capfd):
    flags = "--format", "json", "--nbest", 3, "--same-speaker"
    alone, shared = (printed(capfd, trained, talks, *flags, "--cores", cores) for cores in (1, 3))
    talk, clip, quiet = json.loads(alone)
    assert alone == shared and [talk["id"], clip["id"], quiet["id"]] == ["a_talk", "clip", "quiet"]
    assert len(talk["segments"]) > 2 and len({each["text"] for each in talk["nbest"]}) == 3
    assert talk["text"] == talk["nbest"][0]["text"] == " ".join(each["word"] for each in talk["words"])
    assert 0.7 < np.median([each["confidence"] for each in talk["words"]]) <= 1
    expected = (trained.exp / "decode_test/hyp.txt").read_text()
    assert printed(capfd, trained, trained.directory / "data/test", "--cores", 3) == expected


def test_each_recording_gets_its_subtitles_and_none_are_overwritten(trained, talks, tmp_path, capfd):
    silent = "korch: warning: no words were heard in quiet, so it has no subtitles\n"
    assert printed(capfd, trained, talks, "--format", "srt", "-o", tmp_path, said=silent) == ""
    names = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.srt"))
    assert names == ["a talk.srt", "more/clip.srt", "quiet.srt"]
    clip = talks / "more/clip.flac"
    ctm = [line.split() for line in printed(capfd, trained, clip, "--format", "ctm").splitlines()]
    assert [line.split() for line in printed(capfd, trained, clip, "--ctm").splitlines()] == [
        row[:5] for row in ctm
    ]
    cues = list(srt.parse((tmp_path / "more/clip.srt").read_text()))
    assert " ".join(cue.content for cue in cues).split() == [word for *_, word, _ in ctm] != []
    with pytest.raises(KorchError, match=r"a talk\.srt already exists"):
        printed(capfd, trained, talks, "--format", "srt", "-o", tmp_path)
    with pytest.raises(KorchError, match="3 recordings needs its own subtitles"):
        printed(capfd, trained, talks, "--format", "vtt")
    (tmp_path / "more/clip.srt").write_text("")
    whole = (gone := tmp_path / "a talk.srt").read_text()
    gone.unlink()
    for _ in range(2):
        printed(capfd, trained, talks, "--format", "srt", "-o", tmp_path, "--skip-existing")
    assert gone.read_text() == whole and not (tmp_path / "more/clip.srt").read_text()
    printed(capfd, trained, clip, "--format", "srt", "-o", tmp_path / "more", "--overwrite")
    assert list(srt.parse((tmp_path / "more/clip.srt").read_text())) == cues


def test_a_terminal_gets_a_progress_bar(trained, talks, capfd, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    transcribe.main([str(trained.exp), str(talks / "more"), str(talks / "quiet.wav")])
    output = capfd.readouterr()
    shares = [int(each) for each in re.findall(r"(\d+)%", output.err)]
    assert shares == sorted(shares) and 0 < shares[0] < shares[-1] == 100 and output.out.endswith("\nquiet\n")


def test_workers_finish_the_files_before_a_bad_one_and_then_end(trained, talks):
    found = Transcriber(trained.exp, cores=2).files([talks, talks / "notes.txt"])
    assert [next(found).id for _ in range(3)] == ["a_talk", "clip", "quiet"]
    with pytest.raises(KorchError, match=r"notes\.txt: cannot decode"):
        next(found)
    assert not multiprocessing.active_children()


def test_a_gpu_gets_a_process_of_its_own_and_is_done_without_if_it_fails(
    trained, transcriber, talks, monkeypatch, capfd, tmp_path
):
    """A CPU stands in for it."""

    def device(kind):
        if os.environ["CUDA_VISIBLE_DEVICES"] == "GPU-bad":
            raise DeviceUnusableError("its driver is too old.")
        (tmp_path / kind).write_text(str(os.getpid()))
        return Device("cpu")

    monkeypatch.setattr(recogniser, "Device", device)
    expected = list(transcriber.files(talks))
    for card in ("GPU-good", "GPU-bad"):
        monkeypatch.setattr(
            recogniser, "held_gpu", lambda _, card=card: nullcontext({"CUDA_VISIBLE_DEVICES": card})
        )
        assert list(Transcriber(trained.exp, cores=2, use_gpu="optional").files(talks)) == expected
    assert int((tmp_path / "cuda").read_text()) != os.getpid()
    assert capfd.readouterr().err.count("Going on without it") == 1
    with pytest.raises(KorchError, match="driver is too old"):
        list(Transcriber(trained.exp, use_gpu="yes").files(talks))


def test_listed_words_come_out_of_an_export_that_lacks_them(trained, transcriber, tmp_path, capfd):
    export_model(trained.exp, tmp_path / "out")
    (tmp_path / "words").write_text("\ufeff7th\tseven\r\n\r\nfive six\r\n")
    paths = clips(trained, "linda")
    transcribe.main(
        [str(tmp_path / "out"), *map(str, paths), "--words", str(tmp_path / "words"), "--boost=30"]
    )
    found, plain = (
        capfd.readouterr().out.split(),
        [word for each in transcriber.files(paths) for word in each.words],
    )
    assert found.count("7th") >= plain.count("SEVEN") > 0 == found.count("SEVEN") and "five" not in found


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["one", "\u4e2d"], "words:2: the model cannot tell how '\u4e2d' is said"),
        (["a b\tone"], "words:1: only a single word"),
        (["", " "], "the list is empty"),
        (["one " * 99], "over 200 characters"),
        (["one"] * 10_001, "words:10001: the list has over"),
    ],
)
def test_a_bad_list_of_words_is_explained(trained, lines, message):
    with pytest.raises(KorchError, match=message):
        Transcriber(trained.exp, words=lines)


def test_the_callers_torch_is_left_as_it_was(trained):
    threads, state = torch.get_num_threads(), torch.get_rng_state()
    torch.set_num_threads(2)
    try:
        Transcriber(trained.exp).samples(np.zeros(1600), 16000)
        assert torch.get_num_threads() == 2 and torch.equal(torch.get_rng_state(), state)
    finally:
        torch.set_num_threads(threads)


def test_mistakes_are_named(trained, transcriber, tmp_path):
    def refused(message, call, *arguments, **keywords):
        with chdir(tmp_path), pytest.raises(KorchError, match=message):
            list(call(*arguments, **keywords))

    (tmp_path / "cut.wav").write_bytes(clips(trained, "f3")[0].read_bytes()[:-999])
    (tmp_path / "notes.txt").write_text("no audio here")
    refused("cut.wav: the audio is cut short", transcriber.files, ["cut.wav"])
    refused("notes.txt: cannot decode", transcriber.files, ["notes.txt"])
    refused("No such file", transcriber.files, ["touch ran |"])
    refused("Give one channel", transcriber.samples, np.zeros((9, 2)), 16000)
    refused("between -1 and 1", transcriber.samples, np.full(9, 20000.0), 16000)
    refused("the rate is 0", transcriber.samples, np.zeros(9), 0)
    refused("nowhere: no such directory", Transcriber, "nowhere")
    other = trained.directory / "conf/mfcc.conf"
    refused("knows how its features are computed", Transcriber, trained.exp, mfcc_config=other)
    Transcriber(trained.exp, fbank_config=trained.directory / "conf/fbank.conf")
    (tmp_path / "early/stamps").mkdir(parents=True)
    refused("has not decoded its dev set", export_model, "early", "out")
    refused("already exists", export_model, trained.exp, ".")

    export_model(trained.exp, tmp_path / "out")
    refused("is an export, which has one model", Transcriber, "out", best=True)
    os.truncate(tmp_path / "out/model.safetensors", 999)
    refused("model.safetensors is damaged", Transcriber, "out")
    (tmp_path / "out/graph/words.txt").write_text("<eps> 0\n")
    refused("words.txt is damaged", Transcriber, "out")
    (tmp_path / "out/model.json").write_text('{"format_version": 2}')
    refused("Upgrade korch", Transcriber, "out")
