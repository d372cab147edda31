import shlex
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.corpus.data_dir import read_data_dir, source_files, write_data_dir
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import InputError, KorchError

CLEAN = {"text": "b NO\na YES nan\n", "wav.scp": "a a.wav\nb b.wav\n", "utt2spk": "a ann\nb bob\n"}


def make(directory, changes=()):
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in {"a.wav": "", "b.wav": "", **CLEAN, **dict(changes)}.items():
        if content is not None:
            (directory / name).write_text(content)
    return directory


def test_reads_sorted_with_absolute_paths(tmp_path):
    assert read_data_dir(make(tmp_path)) == [
        Utterance("a", "ann", ("YES", "nan"), str(tmp_path / "a.wav")),
        Utterance("b", "bob", ("NO",), str(tmp_path / "b.wav")),
    ]


@pytest.mark.parametrize(
    "changes",
    [
        {"text": "\ufeffa\tYES\u00a0 nan \r\n\r\nb  NO"},
        {"wav.scp": 'b\t"b.wav"\r\na .\\a.wav\r\n'},
        {"utt2spk": None, "spk2utt": "ann a\nbob b\n"},
        {"wav.scp": "x a.wav\ny b.wav\n", "segments": "a x 0 -1\nb y 0.0 -1.0\n"},
    ],
)
def test_other_spellings_read_alike(tmp_path, changes):
    clean = read_data_dir(make(tmp_path))
    (tmp_path / "utt2spk").unlink()
    assert read_data_dir(make(tmp_path, changes)) == clean


def test_without_speakers_each_utterance_is_its_own(tmp_path):
    utterances = read_data_dir(make(tmp_path, {"utt2spk": None, "text": "a\nb NO\n"}))
    assert [(each.speaker, each.words) for each in utterances] == [("a", ()), ("b", ("NO",))]


def test_files_in_a_pipe_become_absolute_and_are_its_sources(tmp_path):
    pipes = "a sox 'my a.wav' -t wav /dev/stdout speed 0.9 |\nb cat <b.wav|\n"
    data = make(tmp_path / "it's here", {"my a.wav": "", "wav": "", "wav.scp": pipes})
    first, second = read_data_dir(data)
    assert first.audio == f"sox {shlex.quote(str(data / 'my a.wav'))} -t wav /dev/stdout speed 0.9 |"
    assert source_files(first) == [data / "my a.wav"]
    assert source_files(second) == [data / "b.wav"]


def test_ready_made_features_need_no_audio(tmp_path):
    changes = {"f.ark": "", "feats.scp": "a f.ark:2\nb f.ark:90[3:8]\n", "wav.scp": "a /gone/a.wav\n"}
    utterances = read_data_dir(make(tmp_path, changes))
    assert [each.features for each in utterances] == [f"{tmp_path}/f.ark:2", f"{tmp_path}/f.ark:90[3:8]"]
    assert source_files(utterances[1]) == [tmp_path / "f.ark"]
    write_data_dir(tmp_path / "copy", utterances)
    assert read_data_dir(tmp_path / "copy") == utterances


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"text": None}, "it has no file named text"),
        ({"text": "\n"}, "text: it is empty"),
        ({"wav.scp": None}, "neither wav.scp nor feats.scp"),
        ({"text": "a X\nb Y\n\na Z\n"}, "text:4: the id a is also on line 1"),
        ({"text": "a X\nb Y\nc Z\nd Z\n"}, r"text:3: c is not in .*utt2spk(.*\n)+.*text:4: d is not in"),
        ({"text": "a X\n", "utt2spk": None}, r"wav.scp:2: b is not in .*text"),
        ({"wav.scp": "a a.wav\n"}, r"text:1: b is not in .*wav.scp"),
        ({"wav.scp": "a a.wav\nb c.wav\n"}, "wav.scp:2: b: there is no file c.wav"),
        ({"wav.scp": "a\nb b.wav\n"}, "wav.scp:1: a: the file name is missing"),
        ({"utt2spk": "a ann lee\nb bob\n"}, "utt2spk:1: a: expected one speaker"),
        ({"utt2spk": None, "spk2utt": "ann a b\nbob b\n"}, "spk2utt:2: b also belongs to ann"),
        ({"segments": "a a 0 1\nb c 0 1\n"}, "segments:2: b: its recording c is not in"),
        ({"segments": "a a 0,5 1\n"}, "segments:1: a: expected `RECORDING START END`"),
        ({"segments": "a a 2 1\n"}, "segments:1: a: the segment runs from 2 to 1"),
        ({"segments": "a a 0 nan\n"}, "segments:1: a: the segment runs from 0 to nan"),
        ({"segments": "a a 0 1 A\n"}, "segments:1: a: `A` is not a channel"),
        ({"feats.scp": "a gone.ark:2\n"}, "feats.scp:1: a: there is no file gone.ark"),
        ({"feats.scp": "a | cat a.mat\n"}, "feats.scp:1: a: a command that gives features ends in"),
        ({"feats.scp": "a a.wav:2[5:1]\n"}, "feats.scp:1: a: `5:1` is not a range"),
        ({"feats.scp": "a a.wav:2\n"}, r"text:1: b is not in .*feats.scp"),
    ],
)
def test_faults_name_their_place(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        read_data_dir(make(tmp_path, changes))


def test_written_files_are_in_c_order_and_replace_older_ones(tmp_path):
    segments = [
        Utterance("b-1", "b", ("X",), "/r.wav", (1.5, -1)),
        Utterance("B-1", "B", (), "/r.wav", (0, 1.5)),
        Utterance("b-0", "b", ("Y", "Z"), "/q.wav"),
    ]
    assert {path.name: path.read_text() for path in write_data_dir(tmp_path, segments)} == {
        "text": "B-1\nb-0 Y Z\nb-1 X\n",
        "utt2spk": "B-1 B\nb-0 b\nb-1 b\n",
        "spk2utt": "B B-1\nb b-0 b-1\n",
        "wav.scp": "B-1 /r.wav\nb-0 /q.wav\n",
        "segments": "B-1 B-1 0 1.5\nb-0 b-0 0.0 -1.0\nb-1 B-1 1.5 -1\n",
    }
    assert sorted(write_data_dir(tmp_path, segments[2:])) == sorted(tmp_path.iterdir())


def test_a_set_with_only_some_features_is_refused(tmp_path):
    with pytest.raises(KorchError, match="only 1 of 2"):
        write_data_dir(
            tmp_path, [Utterance("a", "a", (), "/a.wav"), Utterance("b", "b", (), features="/f:1")]
        )


names = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=6)
segments = st.none() | st.tuples(st.floats(0.001, 5), st.floats(6, 1e5) | st.just(-1.0))
AUDIO_NAMES = ["plain.wav", "two words.wav", 'it\'s "é".wav', "back\\slash.wav"]
rows = st.tuples(names, st.lists(names, max_size=3), st.sampled_from(AUDIO_NAMES), st.booleans(), segments)


@given(st.dictionaries(names, rows, min_size=1, max_size=4))
def test_what_is_written_reads_back(tmp_path_factory, entries):
    directory = tmp_path_factory.getbasetemp() / "round trip"
    directory.mkdir(exist_ok=True)
    utterances = []
    for key, (speaker, words, name, piped, segment) in sorted(entries.items()):
        (path := directory / name).touch()
        audio = f"cat {shlex.quote(str(path))} |" if piped else str(path)
        utterances.append(Utterance(key, speaker, tuple(words), audio, segment))
        assert source_files(utterances[-1]) == [path]
    write_data_dir(directory, reversed(utterances))
    assert read_data_dir(directory) == utterances


@given(
    name=st.sampled_from(["text", "wav.scp", "utt2spk", "segments", "feats.scp"]),
    pieces=st.lists(st.sampled_from([*"ab \n|'\"\\:[],~-1.", "a.wav", "inf"])),
)
def test_any_list_gives_utterances_or_a_message(tmp_path_factory, name, pieces):
    directory = make(tmp_path_factory.mktemp("any"), {name: "a " + "".join(pieces)})
    try:
        assert [each.id for each in read_data_dir(directory)] == ["a", "b"]
    except InputError as error:
        assert str(error).startswith(str(directory))


def test_what_runs_at_each_start_imports_no_numpy():
    modules = ["corpus.data_dir", "corpus.holdout", "corpus.download", "features.config", "staleness.job"]
    script = "".join(f"import orchestrator.{name}; " for name in modules)
    subprocess.run(
        [sys.executable, "-c", script + "import sys; sys.exit('numpy' in sys.modules)"], check=True
    )
