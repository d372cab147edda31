import csv
import gzip
import json
import os
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.corpus.formats import parts_of, read_set, set_name
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import InputError
from orchestrator.recipe.resolve import read_inputs, resolve_options

HEADER = "wav_filename,wav_filesize,transcript\n"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "clips").mkdir()
    for name in ("a.wav", "b c.wav"):
        (tmp_path / "clips" / name).touch()
    return tmp_path


def read(folder, content, name="list"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_set([folder / name])


def jsonl(*entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries)


CLEAN = HEADER + 'clips/a.wav,1,"nan, null"\nclips/b c.wav,1,123\n'
ALIKE = {
    "clean": CLEAN,
    "unsorted, no final newline": HEADER + 'clips/b c.wav,1,123\nclips/a.wav,1,"nan, null"',
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n").replace("/", "\\"),
    "UTF-16": CLEAN.encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,\n \n"),
    "title": "sep=,\nMy corpus,,\n" + CLEAN,
    "joined": HEADER + 'clips/a.wav,1,"nan, null"\n\ufeff' + HEADER + "clips/b c.wav,1,123\n",
    "semicolons": "wav_filename;wav_filesize;transcript\nclips/a.wav;1;nan, null\nclips/b c.wav;1;123\n",
    "tabs": "wav_filename\ttranscript\nclips/a.wav\tnan,\u00a0null\nclips/b c.wav\t123\n",
    "columns": ',Transcript,id,"WAV_FILENAME"\n0,"nan,\n null",7,clips/a.wav\n1,123,8,"clips/b c.wav"\n',
    "spaces": 'wav_filename, transcript\n clips/a.wav , "nan, null" \nclips/b c.wav, 123,,\n',
    "Common Voice": "path\tsentence\tup_votes\na.wav\tnan, null\t2\nb c.wav\t123\t2\n",
    "id|text": "a|nan, null\nb c|123\n",
    "id|text with paths": "clips/a|nan, null\nb c.wav|123\n",
    "LJSpeech": "a|nan, null|nan, null\nb c|CXXIII|123\n",
    "id|text with a header": "id|text|note\na|nan, null|x\nb c|123|y\n",
    "a row twice": CLEAN + "./clips/b c.wav,1,123\n",
    "a duration alone": 'path,duration,text\na.wav,1,"nan, null"\nb c.wav,n/a,123\n',
    "a station as channel": 'path,channel,text\na.wav,BBC,"nan, null"\nb c.wav,1,123\n',
    "Hugging Face": jsonl(
        {"file_name": "clips/a.wav", "transcription": "nan, null", "id": 7, "duration": 1},
        {"audio": {"path": "clips/b c.wav"}, "sentence": "123", "recording_id": "r"},
    ),
    "an array": json.dumps(
        [{"audio": "clips/a.wav", "text": "nan, null"}, {"audio": "clips/b c.wav", "text": "123"}], indent=1
    ),
    "NeMo": jsonl(
        {"audio_filepath": "clips/a.wav", "text": "nan, null"},
        {"audio_filepath": "clips/b c.wav", "text": 123},
    ),
}


@pytest.mark.parametrize("form", ALIKE)
def test_these_read_like_a_clean_csv(folder, form):
    assert read(folder, ALIKE[form]) == [
        Utterance("a", "a", ("nan,", "null"), f"{folder}/clips/a.wav"),
        Utterance("b_c", "b_c", ("123",), f"{folder}/clips/b c.wav"),
    ]


BY_ID = {"u1": {"wav": "{data_root}/clips/a.wav", "length": 1, "spk_id": "ann", "words": "yes"}}


@pytest.mark.parametrize(
    ("content", "key"),
    [
        (jsonl({"key": "u1", "wav": "clips/a.wav", "txt": "yes", "speaker": "ann"}), "u1"),
        ("ID,duration,wav,spk_id,wrd\nu1,1.0,$data_root/clips/a.wav,ann,yes", "u1"),
        (json.dumps(BY_ID, indent=2), "u1"),
        (json.dumps(BY_ID), "u1"),
        ("audio_file|text|speaker_name\nclips/a.wav|yes|ann", "a"),
        (
            'client_id\taudio_id\taudio_file\tduration_ms\tprompt\ttranscription\nann\t1\ta.wav\t9\t"So\tyes',
            "a",
        ),
        (jsonl({"audio_filename": "clips/a.wav", "text_filepath": "a.txt", "speaker": "ann"}), "a"),
        (jsonl({"audio_filepath": "clips/a.wav", "normalized_text": "yes", "speaker": "ann"}), "a"),
        (
            jsonl(
                {
                    "audio_filepath": "clips/a.wav",
                    "utt_id": "u",
                    "sentence": "no",
                    "text": "yes",
                    "speaker_id": 1,
                    "speaker": "ann",
                }
            ),
            "a",
        ),
    ],
)
def test_other_projects_names_for_the_columns(folder, content, key):
    (folder / "a.txt").write_text("yes\n")
    assert read(folder, content) == [Utterance(key, "ann", ("yes",), f"{folder}/clips/a.wav")]


@pytest.fixture
def long(tmp_path):
    soundfile.write(tmp_path / "long.wav", np.zeros((20 * 8000, 2)), 8000)
    return tmp_path


@pytest.mark.parametrize(
    ("names", "first", "second"),
    [
        ("start;end", "0;1.5", "10;12"),
        ("Start Time (s);End Time (s)", "0;1,5", "10,0;12s"),
        ("begin_time;end_time", "0:00;00:00:01,500", "0 days 00:00:10;0:12.000"),
        ("Begin Time - hh:mm:ss.ms;End Time - ss.msec", "00:00:00.000;1.5", "00:00:10.000;12"),
        ("timestamp_start;timestamp_end", "0;1.5", "10;12"),
        ("from;to", "0;1.5", "10;12"),
        ("stime;etime;from", "0;1.5;Oslo", "10;12;Bergen"),
        ("offset;duration", "0;1.5", "10;2"),
        ("onset;offset", "0;1.5", "10;12"),
        ("startMs;endMs", "0;1500", "10000;12000"),
        ("start_sample;num_samples", "0;12000", "80000;16000"),
        ("start;stop", "0;12000", "80000;96000"),
        ("start;end;duration", "0;1500;1.5", "10000;12000;2"),
        ("duration;start;stop", "1.5;0;12000", "2.0;80000;96000"),
    ],
)
def test_times_cut_the_audio(long, names, first, second):
    rows = [f"path;{names};text", f"long.wav;{first};x", f"long.wav;{second};y"]
    entries = (dict(zip(rows[0].split(";"), row.split(";"), strict=True)) for row in rows[1:])
    for content in ("\n".join(rows), jsonl(*entries)):
        assert [(each.id, each.segment) for each in read(long, content)] == [
            ("long", (0, 1.5)),
            ("long-00010000", (10, 12)),
        ]


def test_a_unit_is_not_guessed(long):
    with pytest.raises(InputError, match=r"list:2: its times may be milliseconds or samples"):
        read(long, "path,start,end,text\nlong.wav,1000,4000,x")
    assert read(long, "path,start,end,text\nlong.wav,1000,1400,x")[0].segment == (1, 1.4)
    # One mistake leaves the others in seconds, and is for the check to report.
    rows = "path,start,end,text\nlong.wav,0,3,x\nlong.wav,3,6,x\nlong.wav,6,9000,x"
    assert [each.segment for each in read(long, rows)] == [(0, 3), (3, 6), (6, 9000)]


@pytest.mark.parametrize(
    ("times", "segment"),
    [("0,20", None), ("0.4,20.4", None), ("310.2,330.2", None), ("0.1,20", (0.1, 20)), ("5,-1", (5, -1))],
)
def test_a_clip_that_is_cut_out_already_stays_whole(long, times, segment):
    assert read(long, f"path,start,end,text\nlong.wav,{times},x")[0].segment == segment


@pytest.mark.parametrize(
    ("cells", "channels"),
    [("AB", [0, 1]), ("LR", [0, 1]), ("01", [0, 1]), ("12", [0, 1]), ("2", [None]), ("1", None)],
)
def test_a_column_chooses_the_channel(long, cells, channels):
    content = "path,channel,text\n" + "".join(f"long.wav,{cell},x\n" for cell in cells)
    if channels:
        assert [each.channel for each in read(long, content)] == channels
    else:
        with pytest.raises(InputError, match="count from 0 or from 1"):
            read(long, content)


def test_ids_and_speakers_in_two_unicode_forms_are_the_same(folder):
    one, two = "\u00e9", "e\u0301"
    rows = f"utt_id,path,speaker,text\n1,a.wav,{one},x\n{two},b c.wav,{two},y\n"
    assert [(each.id, each.speaker) for each in read(folder, rows)] == [("1", one), (two, one)]
    with pytest.raises(InputError, match=r"list:4: the id .* is also on line 3"):
        read(folder, rows + f"{one},a.wav,s,z")
    for name, lines in {
        "text": f"{two} X\nb Y\nb Y",
        "utt2spk": f"{one} {one}\nb {two}",
        "segments": f"{one} {one} 0 1\nb {two} 1 2",
        "wav.scp": f"{two} clips/a.wav",
    }.items():
        (folder / name).write_text(lines)
    assert [(each.id, each.speaker, each.segment) for each in read_set([folder])] == [
        ("b", one, (1, 2)),
        (two, one, (0, 1)),
    ]


def test_common_voice_has_speakers_and_quotes_that_never_close(folder):
    rows = 'client_id\tpath\tsentence\nann\ta.wav\t"So she\nbob\tb c.wav\t"""No"" he said"\n'
    assert [(each.speaker, each.words) for each in read(folder, rows)] == [
        ("ann", ('"So', "she")),
        ("bob", ('"No"', "he", "said")),
    ]


def test_files_of_one_name_are_told_apart_by_their_folders(folder):
    (folder / "a.wav").touch()
    assert [each.id for each in read(folder, CLEAN + "a.wav,1,x\n")] == ["a", "b_c", "clips-a"]
    with pytest.raises(InputError, match=r"list:1: a may be .*a\.wav or .*clips/a\.wav"):
        read(folder, "a|x\n")


def test_a_name_is_found_in_either_unicode_form(folder):
    (folder / "e\u0301.wav").touch()
    assert read(folder, HEADER + "é.wav,1,x\n")[0].audio == f"{folder}/e\u0301.wav"


@pytest.mark.parametrize("name", ["date |", "x\ny"])
def test_a_files_name_never_becomes_a_command_or_a_line(folder, name):
    (folder / name).touch()
    for content in (f'{HEADER}"{name}",1,x\n', jsonl({"audio_filepath": name, "text": "x"})):
        with pytest.raises(InputError, match="Rename the file"):
            read(folder, content)


def test_several_lists_make_one_set(folder):
    read(folder, "a|x\n", "one.csv")
    read(folder, "b c|y\n", "metadata.csv")
    assert [each.id for each in read_set(parts_of(Path(f"{folder}/one.csv,{folder}")))] == ["a", "b_c"]
    read(folder, "\na|y\n", "two.csv")
    with pytest.raises(InputError, match=r"two\.csv:2: the id a is also on line 1 of .*one\.csv"):
        read_set([folder / "one.csv", folder / "two.csv"])


def test_a_set_is_named_after_its_directory_or_its_file_without_the_suffix(tmp_path):
    (tmp_path / "eval.v1").mkdir()
    for name in ("test.csv", "cuts.jsonl.gz"):
        (tmp_path / name).touch()
    assert sorted(map(set_name, tmp_path.iterdir())) == ["cuts", "eval.v1", "test"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "list: it lists no utterance"),
        (HEADER, "list: it lists no utterance"),
        ("clips/a.wav,1,x\n", "list:1: expected a header"),
        ("clips/a.wav,1,x\n" + CLEAN, "list:1: this row stands above the header"),
        ("path,text,text\n", "list:1: two columns are named text"),
        ("a|ann|x\n", "list:1: it is not clear which column is the text"),
        ("a|x\nb c|y|z\n", r"list:2: expected 2 cells .* Is there a '\|' in the transcript"),
        (HEADER + "clips/a.wav,1,yes, no\n", "list:2: expected 3 cells .* Put the cell in quotes"),
        (HEADER + "clips/a.wav,yes\n", "list:2: expected 3 cells .* found 2"),
        (HEADER + 'clips/a.wav,1,"yes\nclips/b c.wav,1,no\n', "list:2: a quote is out of place"),
        (HEADER + 'clips/a.wav,1,"yes\nclips/b c.wav,1,no"\n', "list:2: a quote is not closed"),
        (HEADER + 'a.wav,1,"x\ny"\n./clips/a.wav,1,z\n', "list:4: the id a is also on line 2"),
        (HEADER.encode() + b"clips/a.wav,1,caf\xe9\n", "list:2: byte 0xe9 is not UTF-8"),
        (HEADER + "clips/gone.wav,1,x\n", "list:2: there is no file clips/gone.wav under"),
        ("gone|x\n", "list:1: there is no audio file gone in"),
        ('{"audio_filepath": "clips/a.wav"\n', "list:1: this is not JSON"),
        ('[\n{"wav": "gone.wav", "txt": "x"}\n]', "list:2: there is no file gone.wav"),
        ('[\n{"wav": "clips/a.wav", "txt": "x"},\n', "list:2: expected an array .* Is the file whole"),
        ("audio_file|said|speaker_name\na.wav|x|s", "list:1: no column is known as the text"),
        ("sound,text\na.wav,x", "list:1: no column is known as the audio, among sound, text"),
        ("path,start,end,text\na.wav,NaN,1,x", "list:2: start is missing"),
        ("path,start,end,text\na.wav,2,1,x", "list:2: the row runs from 2 to 1"),
        ("path,start_time,text\na.wav,2021-03-04,x", "list:2: start_time is 2021-03-04.* rename the column"),
        (
            "path,start,duration_ms,text\na.wav,1,1,x",
            "list:1: start and duration_ms may have different units",
        ),
        (jsonl({"audio_filepath": "clips/a.wav"}), "list:1: no key is known as the text"),
        (jsonl({"audio_filepath": "clips/a.wav", "text": None}), "list:1: text is null"),
        (jsonl({"audio_filepath": "clips/a.wav", "text": "x", "offset": -1}), "list:1: offset is -1"),
        (jsonl({"recording_id": "r"}), "list: its recordings are not beside it"),
        (jsonl({"tracks": []}), "list:1: a mixed cut"),
    ],
)
def test_faults_name_their_place(folder, content, message):
    with pytest.raises(InputError, match=message):
        read(folder, content)


def test_nemo_offsets_and_durations_are_segments(folder):
    entry = {"audio_filepath": "clips/a.wav", "text": "x", "speaker": 7, "duration": 0.2}
    assert [
        (each.id, each.speaker, each.segment) for each in read(folder, jsonl(entry, entry | {"offset": 0.1}))
    ] == [
        ("a", "7", (0, 0.2)),
        ("a-00000100", "7", (0.1, 0.3)),
    ]


def test_lhotse_cuts_and_supervisions_read_alike(folder):
    sources = [
        {"type": "file", "channels": [0], "source": "clips/a.wav"},
        {"type": "command", "channels": [1, 2], "source": "cat 'clips/b c.wav'"},
    ]
    recording = {"id": "r", "sources": sources, "duration": 4.0}
    whole = {"id": "u1", "recording_id": "r", "start": 0, "duration": 4.0, "channel": 0, "text": "x"}
    part = whole | {"id": "u2", "start": 1.5, "duration": 1, "channel": 2, "speaker": "ann"}
    expected = [
        Utterance("u1", "u1", ("x",), f"{folder}/clips/a.wav"),
        Utterance("u2", "ann", ("x",), f"cat '{folder}/clips/b c.wav' |", (1.5, 2.5), channel=1),
    ]
    (folder / "my_recordings_dev.jsonl").write_text(jsonl(recording))
    assert read(folder, jsonl(whole, part), "my_supervisions_dev.jsonl") == expected
    cuts = [
        {"start": 0, "recording": recording, "supervisions": [whole]},
        {"start": 1, "recording": recording, "supervisions": [part | {"start": 0.5}]},
    ]
    assert read(folder, jsonl(*cuts)) == expected
    overlapping = {"start": 2.00002, "recording": recording, "supervisions": [part | {"start": -0.5}]}
    assert read(folder, jsonl(*cuts, overlapping)) == expected
    with pytest.raises(InputError, match="list:3: the id u2 is also on line 2"):
        read(folder, jsonl(*cuts, overlapping | {"start": 2.1}))
    with pytest.raises(InputError, match="list:1: the recording has the transform Speed"):
        read(folder, jsonl(cuts[0] | {"recording": recording | {"transforms": [{"name": "Speed"}]}}))


def test_the_librispeech_recipe_takes_the_parts_that_are_there(tmp_path):
    for speaker, part in enumerate(["train-clean-100", "train-other-500", "dev-clean", "test-other"]):
        (chapter := tmp_path / f"{part}/{speaker}/9").mkdir(parents=True)
        (chapter / f"{speaker}-9.trans.txt").write_text(f"{speaker}-9-0000 IT'S SO\n")
        (chapter / f"{speaker}-9-0000.flac").touch()
    sets = read_inputs(resolve_options({"recipe": "librispeech", "corpus": tmp_path})).sets
    speakers = {name: [each.speaker for each in utterances] for name, utterances in sets.items()}
    assert speakers == {"train": ["0", "1"], "dev": ["2"], "test-other": ["3"]}
    assert sets["test-other"] == [Utterance("3-9-0000", "3", ("IT'S", "SO"), f"{chapter}/3-9-0000.flac")]
    with pytest.raises(InputError, match=r"Name one part, such as .*dev-clean"):
        read_set([tmp_path])
    (chapter / "3-9-0000.flac").rename(chapter / "3-9-0001.flac")
    with pytest.raises(InputError, match=r"0001.flac: it has no line.*\n.*trans.txt:1: there is no file"):
        read_set([tmp_path / "test-other"])


@pytest.mark.parametrize(
    ("wav_scp", "channels"),
    [
        ("a two.wav\nb two.wav", [0, 1]),
        ("a one.wav\nb two.wav", [None, 1]),
        ("a cat two.wav |\nb cat two.wav |", [0, 1]),
        ("a sox two.wav -t wav - remix 1 |\nb sox two.wav -t wav - remix 2 |", [None, None]),
    ],
)
def test_the_side_of_a_call_chooses_a_channel_that_is_not_chosen_yet(tmp_path, wav_scp, channels):
    soundfile.write(tmp_path / "one.wav", np.zeros(8), 8000)
    soundfile.write(tmp_path / "two.wav", np.zeros((8, 2)), 8000)
    for name, lines in {
        "text": "a X\nb Y",
        "wav.scp": wav_scp,
        "reco2file_and_channel": "a f A\nb f B",
    }.items():
        (tmp_path / name).write_text(lines)
    utterances = read_set([tmp_path])
    assert [each.channel for each in utterances] == channels


transcripts = st.text(st.sampled_from([*",;|\t\n\"' \u00a0", "é", "a", "1"]), max_size=8)


@given(
    texts=st.lists(transcripts, min_size=1, max_size=4),
    columns=st.permutations(["wav_filename", "wav_filesize", "transcript", "extra"]),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_a_csv_writer_writes_reads_back(tmp_path_factory, texts, columns, delimiter, quoting):
    folder = tmp_path_factory.getbasetemp()
    with (folder / "written.csv").open("w", newline="") as stream:
        writer = csv.DictWriter(stream, columns, delimiter=delimiter, quoting=quoting)
        writer.writeheader()
        for number, text in enumerate(texts):
            (folder / f"{number}.wav").touch()
            writer.writerow({"wav_filename": f"{number}.wav", "transcript": text, "extra": text[::-1]})
    assert [list(each.words) for each in read_set([folder / "written.csv"])] == [
        text.split() for text in texts
    ]


def reads_or_explains(folder, content):
    (folder / "a.wav").touch()
    try:
        assert all(Path(each.audio).name == "a.wav" and each.id for each in read(folder, content, "any"))
    except InputError as error:
        assert str(error).startswith(str(folder))


@given(
    start=st.sampled_from(["", HEADER, "path\tsentence\n", "a|", "{"]),
    pieces=st.lists(st.sampled_from([*',;|\t\n" /\\', "a.wav", "a", "text", "path"])),
)
def test_any_list_gives_utterances_or_a_message(tmp_path_factory, start, pieces):
    reads_or_explains(tmp_path_factory.getbasetemp(), start + "".join(pieces))


@given(
    key=st.sampled_from(
        ["id", "start", "duration", "channel", "text", "speaker", "sources", "source", "offset"]
    ),
    value=st.recursive(st.none() | st.floats() | st.integers() | transcripts, st.lists, max_leaves=3),
)
def test_any_value_in_a_manifest_gives_utterances_or_a_message(tmp_path_factory, key, value):
    fields = {"id": "u", "start": 0, "duration": 1, "text": "x", "source": "a.wav", key: value}
    recording = {"sources": [{"type": "file", "channels": [0], **fields}], **fields}
    cut = {**fields, "recording": recording, "supervisions": [fields]}
    reads_or_explains(tmp_path_factory.getbasetemp(), jsonl(cut, {"audio_filepath": "a.wav", **fields}))


def test_a_comma_in_the_text_is_not_hidden_by_an_empty_last_column(folder):
    with pytest.raises(InputError, match=r":2: expected 3 cells .* found 4\. Is there a ','"):
        read(folder, "wav_filename,transcript,notes\nclips/a.wav,yes, go on,\n")
    assert read(folder, "wav_filename,transcript,notes,\nclips/a.wav,yes,quiet,\n")[0].words == ("yes",)


@pytest.mark.parametrize("last", ["no", '"no"'])
def test_an_open_quote_hides_no_later_fault(folder, last):
    with pytest.raises(InputError) as raised:
        read(folder, HEADER + f'clips/a.wav,1,"yes\nx.wav,1,no\n\ny.wav,1,{last}\n')
    assert [(each.line, each.kind) for each in raised.value.problems] == [
        (2, "bad-line"),
        (3, "missing-file"),
        (5, "missing-file"),
    ]


def test_files_of_one_name_are_told_apart_across_the_lists_of_a_set(folder):
    (folder / "other").mkdir()
    (folder / "other/a.wav").touch()
    read(folder, HEADER + "clips/a.wav,1,x\n", "one.csv")
    read(folder, jsonl({"audio_filepath": "other/a.wav", "text": "y"}), "two.jsonl")
    assert [each.id for each in read_set([folder / "one.csv", folder / "two.jsonl"])] == [
        "clips-a",
        "other-a",
    ]


def test_what_is_no_list_gets_a_message(tmp_path):
    os.mkfifo(tmp_path / "stream")
    for name, message in {
        tmp_path / "stream": "Save it to a file",
        tmp_path: "it has no file named text",
        Path("~no such user/a.csv"): "no such file",
    }.items():
        with pytest.raises(InputError, match=message):
            read_set(parts_of(name))
