import json
import random
import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.cli.score import main
from orchestrator.errors import KorchError
from orchestrator.scoring.alignment import MAX_WORDS, align, count
from orchestrator.scoring.scorecard import Scorecard


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*flags, **files):
        for name, text in files.items():
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        assert main([*(name for name in files if name != "utt2spk"), *flags]) == 0
        return capsys.readouterr()

    return run


def test_a_corpus_list_as_the_reference_gets_the_file_to_give(run):
    with pytest.raises(KorchError, match=r"test\.csv: if this is a corpus's list.*EXP/data/SET/text"):
        run(**{"test.csv": "wav_filename,transcript\na.wav,yes no\n", "hyp": "a yes no\n"})


def as_text(transcripts):
    return "".join(f"{key} {' '.join(words)}\n" for key, words in transcripts.items())


def noisy_systems(*error_rates):
    rng = random.Random(0)
    truth = {f"u{n:03}": rng.choices(["to", "two", "é", "four"], k=rng.randint(1, 12)) for n in range(300)}
    systems = [
        {key: ["x" if rng.random() < rate else word for word in words] for key, words in truth.items()}
        for rate in error_rates
    ]
    return [truth, *systems]


def test_the_whole_report(run):
    shown = run(
        *("--utt2spk", "utt2spk", "--worst", "2"),
        ref="a1 the cat sat\na2 yes\nb1 東京 is big\nb2\n",
        hyp="b2\na1 the bat sat down\na2 yes\nb1 is big\n",
        utt2spk="a1 ann\na2 ann\nb1 bo\nb2 bo\nunscored cy\n",
    )
    assert shown.err == ""
    assert re.sub(r"WER: .*", "WER: …", shown.out) == (
        "%WER 42.86 [ 3 / 7, 1 ins, 1 del, 1 sub ]\n"
        "%SER 50.00 [ 2 / 4 ]\n"
        "Scored 4 sentences, 0 not present in hyp.\n"
        "%CER 36.84 [ 7 / 19, 4 ins, 2 del, 1 sub ]\n"
        "95% interval of the WER: …\n"
        "\nBy speaker:\n"
        "ann  %WER 50.00 [ 2 / 4, 1 ins, 0 del, 1 sub ]\n"
        "bo   %WER 33.33 [ 1 / 3, 0 ins, 1 del, 0 sub ]\n"
        "\na1  %WER 66.67 [ 2 / 3, 1 ins, 0 del, 1 sub ]\n"
        "  ref the cat sat ***\n"
        "  hyp the bat sat down\n"
        "          S       I\n"
        "\nb1  %WER 33.33 [ 1 / 3, 0 ins, 1 del, 0 sub ]\n"
        "  ref 東京 is big\n"
        "  hyp ***  is big\n"
        "      D\n"
    )


def test_json_has_no_infinity(run):
    fields = json.loads(run("--json", "--worst", "1", ref="u\n", hyp="u oh\n").out)
    assert (fields["format_version"], fields["wer"], fields["cer"], fields["errors"]) == (1, None, None, 1)
    assert fields["worst"][0]["alignment"] == [["", "oh"]]


def test_no_reference_words_means_no_interval(run):
    files = {"ref": "u1\nu2\n", "hyp": "u1 a\nu2 x y\n"}
    assert run(**files).out.endswith("There are no reference words, so there is no interval.\n")
    fields = json.loads(run("--json", **files, other="u1\nu2\n").out)
    assert fields["first"]["interval"] is fields["comparison"] is None


def test_a_marker_is_one_character(run):
    assert "%CER 28.57 [ 2 / 7," in run(ref="u1 yes [noise] go <unk>\n", hyp="u1 yes go\n").out


def test_turkish_needs_no_flag_of_its_own(run):
    shown = run("--text-case", "lower", ref="u1 KIZ\n", hyp="u1 k\u0131z\n")
    assert shown.out.startswith("%WER 0.00")


@pytest.mark.parametrize("ref", ["我用ok打电话。", "我 用 ok 打 电 话", "我用、ok、打、电话"])
def test_text_without_spaces_is_judged_by_its_characters(run, ref):
    flags = "--punctuation", "remove", "--utt2spk", "utt2spk"
    files = {"ref": f"u1 {ref}\n", "hyp": "u1 我 用on 打电\n", "utt2spk": "u1 ann\n"}
    rate = "%CER 28.57 [ 2 / 7, 0 ins, 1 del, 1 sub ]"
    lines = run(*flags, **files).out.splitlines()
    assert (lines[0], lines[-1]) == (rate, f"ann  {rate}")
    assert lines[3:5] == [
        "%WER 33.33 [ 2 / 6, 0 ins, 1 del, 1 sub ]",
        "95% interval of the CER: 28.57 to 28.57",
    ]
    assert json.loads(run(*flags, "--json", **files).out)["measure"] == "CER"


def test_chinese_that_is_cut_into_words_keeps_its_wer(run):
    assert run(ref="u1 今天 天气 很 好\n", hyp="u1 今天 天 很 好\n").out.startswith("%WER 25.00")


@pytest.mark.parametrize(
    ("ref", "hyp"),
    [
        ("yes go (s1-u1)\nno stop now (s1-u2)\n", "no stop now (s1-u2)\nyes no (s1-u1)\n"),
        (";; by hand\n<s> yes go </s> (a1)\n<s> no stop now </s> (a2)\n", "a1 yes no\na2 no stop now\n"),
        ("u1 yes go\nu2 no stop now\n", "yes no (u1 -2041)\nno stop now (u2 -3012)\n"),
        ("u1 yes (sighs)\nu2 no stop (laughs)\n", "u1 no (sighs)\nu2 no stop (laughs)\n"),
        ("yes go\nyes stop now\n\n", "yes no\nyes stop now"),
        ("yes go\nno stop now\n", "no go\nno stop now\n"),
        ("yes\nno stop now go\n", "\nno stop now go\n"),
        ("ann yes go\nbo no stop now\n", "bo no stop now\nann yes no\n"),
    ],
    ids=["trn", "sphinx-ref", "sphinx-hyp", "remarks", "repeats", "unmatched", "blank", "reordered"],
)
def test_each_format_is_told_by_its_content(run, ref, hyp):
    assert run(ref=ref, hyp=hyp).out.startswith("%WER 20.00 [ 1 / 5,")


def test_first_words_that_may_be_ids_are_not_guessed_at(run):
    files = {"ref": "the cat sat\na dog ran\n", "hyp": "the cat sit\na dog ran\n"}
    with pytest.raises(KorchError, match=r"'the', 'a', which may be ids or words.*--format lines"):
        run(**files)
    assert run("--format", "lines", **files).out.startswith("%WER 16.67 [ 1 / 6,")
    assert run("--format", "text", **files).out.startswith("%WER 25.00 [ 1 / 4,")


def test_an_accented_letter_is_one_character(run):
    assert "%CER 25.00 [ 1 / 4," in run(ref="u cafe\u0301\n", hyp="u cafe\n").out


def test_files_from_windows_score_alike(run):
    plain = run(ref="u a b\nv c\n", hyp="u a x\nv\n")
    assert run(ref="\ufeffv\tc \r\n\r\nu\ta  b", hyp="v \r\nu a x\r\n".encode("utf-16")) == plain


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"ref": "u a\nv b\n", "hyp": "u a\n"}, "ref:2: v is not in hyp. .* an id alone is an empty"),
        ({"ref": "u a\n", "hyp": "u a\nu b\n"}, "hyp:2: the id u is also on line 1"),
        ({"ref": "a (u1)\nb (u2)\nc\n", "hyp": "a (u1)\n"}, "ref:3: a line of sclite's trn format ends"),
        ({"ref": "{ a / b } (u1)\n", "hyp": "a (u1)\n"}, "ref:1: .* sclite's choice"),
        ({"ref": "go on\ngo\n", "hyp": "go on\n"}, "hyp: it has 1 line.*, and ref has 2"),
        ({"ref": "u a\n", "hyp": "u 1 0.10 0.50 a 0.9\n"}, "hyp: this is a CTM"),
        ({"ref": ";; made by hand\nu A ann 0.0 1.5 <o,f0> a\n", "hyp": "u a\n"}, "ref: this is an STM"),
        ({"ref": '#!MLF!#\n"*/u.lab"\na\n.\n', "hyp": "u a\n"}, "ref: this is HTK's MLF"),
        ({"ref": "\n", "hyp": "u a\n"}, "ref: it is empty"),
        ({"ref": "u a\n", "hyp": b"u caf\xe9\n"}, "hyp:1: byte 0xe9 is not UTF-8"),
        ({"ref": "u a\n", "hyp": "u a\n", "utt2spk": "v s\n"}, "ref:1: u is not in utt2spk"),
        ({"ref": "u" + " a" * (MAX_WORDS + 1), "hyp": "u a\n"}, "u has 15,001 words.* Cut it"),
    ],
)
def test_bad_files_are_named(run, files, message):
    with pytest.raises(KorchError, match=message):
        run(*["--utt2spk", "utt2spk"] * ("utt2spk" in files), **files)


def test_what_looks_like_a_slip_is_pointed_out(run):
    shown = run(ref="u yes no\n", hyp="u YES no\nv no\n")
    assert "hyp:2: v is not in ref" in shown.err and "such as 'YES' and 'yes'" in shown.err
    assert shown.out.startswith("%WER 50.00 [ 1 / 2,")


def test_two_systems_are_told_apart_only_if_they_differ(run):
    truth, good, alike, bad = map(as_text, noisy_systems(0.2, 0.2, 0.3))
    assert run(ref=truth, bad=bad, good=good).out.endswith("100.0% of the draws. good is better.\n")
    assert run(ref=truth, good=good, bad=bad).out.endswith(" 0.0% of the draws. good is better.\n")
    assert run(ref=truth, good=good, alike=alike).out.endswith("The gap may be chance.\n")
    same = json.loads(run("--json", ref=truth, good=good, copy=good).out)["comparison"]
    assert same == {"interval": [0, 0], "second_is_better": 0, "is_significant": False}


def test_intervals_and_characters_agree_with_kaldi(run, tmp_path, kaldi_env):
    def kaldi(*command):
        return subprocess.run(command, env=kaldi_env, capture_output=True, text=True, check=True).stdout

    systems = dict(zip(["ref", "one", "two"], noisy_systems(0.2, 0.19), strict=True))
    ours = json.loads(run("--json", **{name: as_text(each) for name, each in systems.items()}).out)
    theirs = kaldi("compute-wer-bootci", "ark:ref", "ark:one", "ark:two")
    low, high = map(float, re.search(r"\[ *(\S+), *(\S+) *\]", theirs).groups())
    assert ours["first"]["interval"] == pytest.approx([low, high], abs=0.1)
    assert 0.02 < ours["comparison"]["second_is_better"] < 0.98
    assert ours["comparison"]["second_is_better"] == pytest.approx(float(theirs.split()[-1]) / 100, abs=0.02)

    for name, each in systems.items():
        (tmp_path / f"{name}.chars").write_text(as_text({key: "".join(words) for key, words in each.items()}))
    by_character = kaldi("compute-wer", "--text", "ark:ref.chars", "ark:one.chars").splitlines()[0]
    assert by_character.replace("WER", "CER") in Scorecard(systems["ref"], systems["one"], {}, 0).text()


sentences = st.lists(st.sampled_from(["a", "b", "***", "<eps>"]), max_size=8)


@given(sentences, sentences)
def test_an_alignment_holds_both_texts_and_has_the_fewest_edits(reference, hypothesis):
    edits = align({"u": reference}, {"u": hypothesis})["u"]
    assert [edit.reference for edit in edits if edit.reference] == reference
    assert [edit.hypothesis for edit in edits if edit.hypothesis] == hypothesis
    row = list(range(len(hypothesis) + 1))
    for word in reference:
        above, row = row, [row[0] + 1]
        for k, other in enumerate(hypothesis):
            row.append(min(above[k] + (word != other), above[k + 1] + 1, row[k] + 1))
    assert count([edits]).errors == row[-1]
