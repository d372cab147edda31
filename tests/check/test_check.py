import json
import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import soundfile

from orchestrator.check import overlap
from orchestrator.cli import check as command
from orchestrator.cli import plan
from orchestrator.errors import KorchError
from orchestrator.kaldi.matrix import encode_matrix
from orchestrator.units.alphabet import MAX_CHARACTERS
from tests.units.spelling_rules import as_lines, make_up


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        noise(f"{name}.wav")


def noise(name, seconds=1.0, rate=16000, channels=1, **kind):
    samples = np.random.default_rng(list(name.encode())).uniform(-0.5, 0.5, (round(seconds * rate), channels))
    soundfile.write(name, samples, rate, **kind)


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def unigrams(*words):
    entries = "".join(f"-1 {word}\n" for word in ("<s>", "</s>", *words))
    return f"\\data\\\nngram 1={len(words) + 2}\n\\1-grams:\n{entries}\\end\\\n"


@pytest.fixture
def check(capsys):
    def run(*arguments):
        status = command.main([*arguments, "--json"])
        report = json.loads(capsys.readouterr().out)
        assert status == any(each["severity"] == "error" for each in report["problems"])
        return report

    return run


def assert_problems(report, *expected):
    lines = ["{severity} {kind} {file}:{line} {message}".format(**each) for each in report["problems"]]
    assert len(lines) == len(expected), lines
    for line, pattern in zip(lines, expected, strict=True):
        assert re.match(pattern, line, re.DOTALL), line


def test_audio_of_every_kind_is_counted_by_its_true_length(check):
    noise("8.wav", subtype="PCM_U8")
    noise("24.wav", rate=44100, channels=2, subtype="PCM_24")
    noise("float.wav", rate=8000, subtype="FLOAT")
    noise("f.flac")
    noise("m.mp3")
    streamed = bytearray(Path("a.wav").read_bytes())
    streamed[40:44] = struct.pack("<I", 0xFFFFFFFF)
    write(
        {
            "s.wav": bytes(streamed),
            "all.csv": "".join(f"{key}|a b\n" for key in ["8", "24", "float", "f", "m", "s"]),
        }
    )
    report = check("all.csv")
    assert [report[key] for key in ("utterances", "speakers", "seconds", "words")] == [6, 6, 6.0, 12]
    assert (report["problems"], report["sample_rate"]) == ([], 16000)


def test_segments_that_end_late_or_at_the_end_are_no_problem(check):
    write({"d/text": "u a\nv b\n", "d/wav.scp": "r a.wav\n", "d/segments": "u r 0.5 1.004\nv r 0.75 -1\n"})
    write({"d/utt2spk": "u ann\nv ann\n"})
    report = check("d")
    assert (report["speakers"], report["seconds"], report["problems"]) == (1, 0.75, [])


def test_all_problems_come_at_once_and_no_file_changes(check, tmp_path):
    for name in ("cut.wav", "cut.flac", "cut.mp3"):
        noise(name, 3)
        os.truncate(name, os.path.getsize(name) // 2)
    noise("none.wav", 0)
    sources = ["a.wav", "gone.wav", "empty.wav", "none.wav", "cut.wav", "cut.flac", "cut.mp3"]
    sources += ["echo no disk >&2; exit 3 |"]
    write(
        {
            "empty.wav": "",
            "d/wav.scp": "".join(f"r{k} {source}\n" for k, source in enumerate(sources)),
            "d/segments": "x r0 0.5 2\ny r0 0 1 1\n" + "".join(f"u{k} r{k} 0 1\n" for k in range(8)),
            "d/text": b"x a\ny caf\xe9\nx b\nz a\nu0\n" + b"".join(b"u%d a\n" % k for k in range(1, 8)),
        }
    )
    before = {path: path.stat().st_ctime_ns for path in tmp_path.rglob("*")}
    assert_problems(
        check("d"),
        r"error bad-segment d/segments:1 x: .* outside the recording, which lasts 1\.00 s",
        "error bad-channel d/segments:2 y: the audio has no channel 1",
        "error encoding d/text:2 byte 0xe9 is not UTF-8",
        "error duplicate-id d/text:3 the id x is also on line 1",
        "error unmatched-id d/text:4 z is not in d/segments",
        "error missing-file d/wav.scp:2 r1: there is no file gone.wav",
        "error bad-audio d/wav.scp:3 .*empty.wav: the audio is empty",
        "error bad-audio d/wav.scp:4 .*none.wav: the audio is empty",
        "error bad-audio d/wav.scp:5 .*cut.wav: the audio is cut short",
        "error bad-audio d/wav.scp:6 .*cut.flac: the audio is cut short",
        "error bad-audio d/wav.scp:7 .*cut.mp3: the audio is cut short",
        "error bad-audio d/wav.scp:8 .*status 3.*\n  no disk",
        "warning empty-transcript d/text:5 u0 has an empty transcript",
    )
    assert {path: path.stat().st_ctime_ns for path in tmp_path.rglob("*")} == before


def test_ready_made_features_are_counted_and_their_pipes_run(check):
    write({"m": encode_matrix(np.ones((50, 2), np.float32)), "d/text": "u a\nv a\nw a\n"})
    write({"d/feats.scp": "u m:0\nv cat m |[0:24]\nw head -c 99 m |\n"})
    report = check("d")
    assert report["seconds"] == 0.75
    assert_problems(report, "error bad-audio d/feats.scp:3 .*ends inside the matrix")


def test_too_short_counts_doubled_letters_after_subsampling(check):
    # 12 frames give 4 outputs, and a word ends with a unit of its own.
    for name in "abcd":
        noise(f"{name}.wav", (400 + 11 * 160) / 16000)
    write({"train.csv": "b|aba\na|abb\nd.wav|a\n", "test.csv": "c|abb aba abb\n"})
    report = check("train.csv", "test=test.csv")
    assert_problems(
        report, "warning too-short train.csv:2 a is too short.* 4 outputs .* 4 units need 5.*left out"
    )
    assert (report["left_out"], report["sets"]["test"]["left_out"]) == (1, 0)
    assert_problems(check("train.csv", "--frame-subsampling-factor", "2"))


def test_a_character_outside_the_alphabet_comes_with_its_look_alike(check):
    write(
        {
            "alphabet.txt": "# Letters\n \na\ne\u0301\n'\n",
            "train.csv": "a|é'a e\u0301\nb|\u0430\u2019\nc|A 7\n",
        }
    )
    report = check("train.csv", "alphabet=alphabet.txt")
    assert report["left_out"] == 2
    assert_problems(
        report,
        "error mostly-left-out train.csv",
        r"warning unknown-character train.csv:2 .*U\+0430 CYRILLIC.* like 'a' .*U\+2019.* like \"'\"",
        r"warning unknown-character train.csv:3 .*U\+0041.* like 'a' .*; '7' \(U\+0037 DIGIT SEVEN\)\. ",
    )


def test_a_word_outside_the_lexicon(check):
    write({"lexicon": "CAFE\u0301 k\nNU n\n", "train.csv": "b|CAFÉ\na|nu\nc|CAFÉ\n"})
    expected = "warning unknown-word train.csv:2 a: the lexicon lacks 'nu', but has 'NU'"
    arguments = "train.csv", "lexicon=lexicon"
    assert_problems(check(*arguments, "case_sensitive=true", "unknown_words=leave_out"), expected)
    assert_problems(check(*arguments))


def test_each_lacking_word_is_named_once_and_nothing_is_left_out(check, capsys):
    lines = [
        f"{name}|TO TO TO TO TO TO TO [noise] TOXO {word}\n"
        for name, word in zip("abc", ["VVV", "XXX", "ZZZ"], strict=True)
    ]
    write({"lexicon": as_lines(make_up(300)) + "TO T\n", "train.csv": "".join(lines)})
    report = check("train.csv", "lexicon=lexicon")
    assert report["left_out"] == 0
    assert_problems(
        report,
        "warning unknown-word train.csv:1 a: the lexicon lacks 'TOXO'. Its pronunciation is guessed",
        "warning unknown-word train.csv:1 .*'VVV'",
        r"warning noise-word train.csv:1 .*'\[noise\]'.* <spn>",
        "warning unknown-word train.csv:2 .*'XXX'",
        "warning unknown-word train.csv:3 .*'ZZZ'",
    )
    for flags, shown in (([], False), (["--all"], True)):
        command.main(["train.csv", "lexicon=lexicon", *flags])
        output = capsys.readouterr().out
        assert ("ZZZ" in output, "--all" in output) == (shown, not shown)


def test_words_that_only_case_tells_apart_are_named(check):
    write(
        {
            "lexicon": "us a s\nUS y u\npolish p o\nPolish p ou\nit i t\nIt i t\n",
            "train.csv": "a|US IT\nb|POLISH\n",
        }
    )
    write({"lm": unigrams("us", "US", "it", "polish")})
    assert_problems(
        check("train.csv", "lexicon=lexicon", "lm=lm"),
        "warning ambiguous-case train.csv:1 a has 'US'. The language .* only 'US' .* lexicon .* only 'US'",
        "warning ambiguous-case train.csv:2 b has 'POLISH'. The lexicon has 'polish' and 'Polish', and all",
    )


def test_the_report_on_mini_librispeech_fits_a_screen(shared, capsys):
    corpus = shared / "corpora/mini-librispeech"
    assert command.main(["recipe=mini_librispeech", f"corpus={corpus}", "--lists-only"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 12 and "train: 1,519 utterances, 28 speakers, 52,766 words" in lines


def test_a_language_model_in_another_case_or_with_too_few_words(check):
    write({"train.csv": "a|ja nee\n", "dev.csv": "b|ja\nc|nee nee ja\n", "lm": unigrams("JA")})
    arguments = "train.csv", "dev=dev.csv", "lm=lm", "case_sensitive=true"
    oov = (
        "warning high-oov-rate dev.csv:2 50.0% of the dev set's 4 words are not in the language model.*'nee'"
    )
    case = "warning case-mismatch dev.csv:1 50.0% .* 'ja' for 'JA'"
    assert_problems(check(*arguments[:-1]), oov)
    unspelt = "error unreadable lm:None the alphabet can spell none of its words, such as 'JA'"
    assert_problems(check(*arguments), unspelt, f"{case}. Set text_case", oov)
    write({"alphabet": "a\ne\nj\nn\n"})
    fixed = f"{case}. Write the language model in the alphabet's case"
    assert_problems(check(*arguments, "alphabet=alphabet"), unspelt, fixed, oov)
    assert_problems(check(*arguments, "text_case=upper"), oov.replace("nee", "NEE"))


def test_written_text_gets_advice(check):
    write({"train.csv": "a|Ja, ja\n"})
    assert_problems(check("train.csv"), "warning written-text .* add text_case=lower punctuation=remove")
    assert_problems(check("train.csv", "text_case=lower", "punctuation=remove"))


def test_a_control_character_does_not_become_a_unit_unnoticed(check):
    write({"train.csv": "a|ja\nb|j\x1ba\n"})
    assert_problems(check("train.csv"), r"warning odd-character train.csv:2 b has .*U\+001B")


def test_audio_that_is_trained_on_and_tested(check):
    shutil.copy("a.wav", "copy.wav")
    write({"train/text": "u a\nv a\n", "train/wav.scp": "a a.wav\nb b.wav\n"})
    write({"train/segments": "u a 0 -1\nv b 0 0.5\n", "test/text": "w a\nx a\ny a\nz a\n"})
    write({"test/wav.scp": "a copy.wav\nb b.wav\nc c.wav\n"})
    write({"test/segments": "w a 0 -1\nx b 0.1 0.6\ny b 0.45 1\nz c 0 -1\n"})
    assert_problems(
        check("train", "test=test"),
        r"warning train-test-overlap test/text:1 w of the test set has the same audio as u .*train/text:1",
        r"warning train-test-overlap test/text:2 x of the test set has the same audio as v .*train/text:2",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a " * 15_001, "too-long d/text:1 u has 15,001 words, and the limit is 15,000"),
        ("a" * 1_000_000, "unreadable d/text:1 the line has over 1,000,000 characters"),
        (
            "".join(map(chr, range(0x4E00, 0x4E01 + MAX_CHARACTERS))),
            "unreadable d/text:None it has 10,001 diff",
        ),
    ],
    ids=["words", "line", "alphabet"],
)
def test_input_past_a_limit_is_refused_from_the_lists_alone(check, text, message):
    write({"d/text": f"u {text}\n", "d/wav.scp": "u false |\n"})
    assert_problems(check("d", "--lists-only"), f"error {message}")


def test_only_a_test_utterance_may_last_over_five_minutes(check):
    noise("long.wav", 301, 100)
    write({"long.csv": "long|a\n", "train.csv": "a|a\n"})
    assert_problems(check("long.csv"), "error too-long long.csv:1 long lasts 301 s, and the limit .* 300 s")
    assert_problems(check("train.csv", "test=long.csv"))


@pytest.mark.parametrize(
    ("rate", "config", "expected"),
    [
        (8000, "", 8000),
        (48000, "", 16000),
        (8000, "--sample-frequency=16000", 16000),
        (8000, "--high-freq=7600", 16000),
    ],
)
def test_the_sample_rate_suits_the_audio_unless_the_config_decides(check, rate, config, expected):
    noise("a.wav", rate=rate)
    noise("b.wav", rate=rate)
    write({"train.csv": "a|a\nb|a\nc|a\n", "f.conf": config})
    assert check("train.csv", "feature_config=f.conf")["sample_rate"] == expected


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("seed: 1\n\nseed: 2\n", "c.yaml:3: seed is also set on line 1"),
        ("seed: 1\nbeam:\u00a09\n", "c.yaml:2: a no-break space"),
        ("sed: 1\n", "c.yaml: there is no option"),
        ('{\n\t"seed": 1,\n\t"seed": 2\n}', "c.yaml:3: seed is also set on line 2"),
        (b"seed: 1\nexp: caf\xe9\n", "c.yaml:2: byte 0xe9 is not UTF-8"),
        ("seed: 1\nexp: \x1b[0m\n", r"c.yaml:2: it has the control character U\+001B"),
        ("exp: 2024-31-01\n", "c.yaml: a value looks like a date"),
        (None, "c.yaml: no such file"),
    ],
)
@pytest.mark.parametrize("main", [command.main, plan.main], ids=["check", "plan"])
def test_a_fault_in_a_config_file_names_it(main, config, message):
    write({"c.yaml": config} if config else {})
    with pytest.raises(KorchError, match=message):
        main(["train=train.csv", "--configfile", "c.yaml"])


def test_options_mean_what_they_would_in_a_run(check):
    write({"a.csv": "a|a\n", "b.csv": "b|a\n", "c.csv": "c|a\n"})
    write({"c.json": '{\n\t"train": "a.csv",\n\t"lexicon": "gone"\n}'})
    report = check("--configfile", "c.json", "lexicon=", "test=[b.csv,c.csv]")
    assert (list(report["sets"]), report["problems"]) == (["train", "b", "c"], [])


def test_a_config_file_that_snakemake_would_not_read_gets_a_warning(capsys):
    write({"a.csv": "a|a\n", "c.yaml": "train: a.csv\n".encode("utf-16")})
    assert command.main(["--configfile", "c.yaml"]) == 0
    assert "c.yaml is in UTF-16, which Snakemake cannot read" in capsys.readouterr().err


def test_the_report_for_people_abridges_and_needs_no_utf8_locale():
    noise("é.wav")
    write({"train.csv": "é.wav|één\n" + "".join(f"é{k}|a\n" for k in range(25))})
    done = subprocess.run(
        [sys.executable, "-m", "orchestrator", "check", "train.csv"],
        env={**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout.splitlines()[-3:] == [
        "error: train.csv: 22 more of the kind missing-file",
        "train: 1 utterance, 1 speaker, 1.0 seconds, 1 word",
        "errors: 25, warnings: 0; --all lists them",
    ]


def test_leaving_out_over_half_of_the_training_data_is_an_error(check):
    write({"alphabet.txt": "a\n", "half": "a|A\nb|a\nc|a\n", "most": "a|A\nb|A\nc|a\n"})
    assert_problems(check("half", "alphabet=alphabet.txt"), "warning unknown-character")
    assert_problems(
        check("most", "alphabet=alphabet.txt"),
        "error mostly-left-out most:None 6 of 6 .*text_case",
        *["warning unknown-character"] * 2,
    )


def test_the_search_for_shared_audio_reads_and_compares_little(check):
    """The three clips have one size."""
    write({"train/wav.scp": "a a.wav\nb b.wav\n", "test/wav.scp": "a a.wav\nc c.wav\n"})
    for name, first, other in (("train", 0, "b"), ("test", 1, "c")):
        rows = [f"u{k} a {k / 100} {(k + 1) / 100}\n" for k in range(first, 100, 2)] + [f"v {other} 0 1\n"]
        write(
            {
                f"{name}/segments": "".join(rows),
                f"{name}/text": "".join(f"{row.split()[0]} a\n" for row in rows),
            }
        )
    with (
        mock.patch.object(overlap, "digest_file", wraps=overlap.digest_file) as digested,
        mock.patch.object(overlap, "_overlap", wraps=overlap._overlap) as compared,
    ):
        assert "train-test-overlap" not in {each["kind"] for each in check("train", "test=test")["problems"]}
    assert digested.call_count == 1 and compared.call_count <= 50


def test_sets_that_one_network_cannot_read_are_found_before_training(check):
    write({"m": encode_matrix(np.ones((50, 13), np.float32)), "d/text": "u a\n", "d/feats.scp": "u m:0\n"})
    write({"a.csv": "a|a\n"})
    unlike = "error unlike-features a.csv:1 "
    assert_problems(check("d", "test=a.csv"), unlike + "the a set has features of 40 dimensions, .* of 13")
    assert_problems(check("d,a.csv"), unlike + "a has only audio, and u of the same set")
    assert_problems(check("d", "test=d"), "warning train-test-overlap")


def test_one_clip_with_two_transcripts_gets_a_warning(check):
    write({"train.csv": "utt_id,path,text\nu,a.wav,a\nv,a.wav,b\n"})
    assert_problems(
        check("train.csv"), "warning shared-file train.csv:3 v has the audio of u, with other words"
    )


def test_digits_among_letters_do_not_become_units_unnoticed(check):
    write({"train.csv": "a|ja <noise2>\nb|ja 5\n"})
    assert_problems(check("train.csv"), "warning digits train.csv:2 b has digits")
    write({"train.csv": "a|1 2\nb|2 1\n"})
    assert_problems(check("train.csv"))
