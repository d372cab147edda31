"""`lm_text`, from the user's files to the graph."""

import gzip
from pathlib import Path

import pytest

from orchestrator.corpus import lm_text
from orchestrator.decode.ngram_model import NgramModel
from orchestrator.errors import KorchError
from orchestrator.options import Options
from orchestrator.recipe.command_line import paths_read
from orchestrator.recipe.resolve import resolve_options
from orchestrator.stages.preflight import Preflight
from orchestrator.units import Spelling
from orchestrator.units.lm_words import read_lm_text
from tests.staleness.test_pins import CHANGED, before_step
from tests.units.spelling_rules import as_lines, make_up, pronounce
from tests.units.test_in_a_run import DIGITS, decodable, guesses
from tests.workflow.project import DIGITS as DATA


@pytest.fixture
def project(project, monkeypatch):
    monkeypatch.chdir(project.directory)
    Path("a.txt").write_text("Toxo, one!\n\n* * *\n" * 5)
    Path("b.gz").write_bytes(gzip.compress(b"<s> two testo </s>\r\n"))
    project.options |= {"num_epochs": 1, "lm": None, "lm_text": "a.txt,b.gz"}
    return project


@pytest.mark.parametrize(
    ("trained", "spelling", "expected"),
    [
        (["IT'S"], {"case": "upper"}, "<s> IT'S [noise] CAFÉ </s> <s> 你好 </s>"),
        (["Oh,", "yes"], {"case": "keep"}, "<s> It's, [noise] café. </s> <s> ... </s> <s> 你好 </s>"),
        (["好"], {"unspaced": True}, "<s> It's [noise] café </s> <s> 你 好 </s>"),
    ],
)
def test_the_text_is_written_as_the_transcripts_are(tmp_path, monkeypatch, trained, spelling, expected):
    monkeypatch.setattr(lm_text, "_MOST_REMEMBERED", 2)
    (tmp_path / "text").write_text("\ufeffIt's, [noise] cafe\u0301.\n...\n你好")
    words, numbers = read_lm_text(Options(lm_text=tmp_path / "text"), Spelling(**spelling), trained)
    assert " ".join(words[number] for number in numbers) == expected


def test_its_words_are_guessed_a_change_retrains_nothing_and_fine_tuning_keeps_them(project):
    Path("data/lexicon.txt").write_text(as_lines(make_up(300) | {word: pronounce(word) for word in DIGITS}))
    project.run_here()
    assert guesses(project).keys() == {"TOXO", "TESTO"} < decodable("exp/tiny/graph")
    after_toxo = NgramModel.read(Path("exp/tiny/graph/lm.arpa")).score([["TOXO", "ONE"], ["TOXO", "SIX"]])
    assert after_toxo[1] > after_toxo[4] + 0.3

    Path("b.gz").rename("moved")
    assert project.run_here(lm_text="moved,a.txt") == []
    project.options["lm_text"] = "a.txt"
    edit = before_step("graph", lambda: Path("a.txt").write_text("one toxo\n"))
    with edit, pytest.raises(KorchError, match=f"a.txt {CHANGED}"):
        project.run_here()
    redone = {name.partition(".")[0] for name in project.run_here()}
    assert "graph" in redone and redone.isdisjoint({"features", "egs", "train", "combine"})
    assert "TESTO" not in decodable("exp/tiny/graph")

    tuning = {"init_model": "exp/tiny", "exp": "exp/tuned", "lexicon": None, "num_epochs": 0}
    project.run_here(**tuning, lm_text="moved", target="combine")
    assert {"TOXO", "TESTO"} < decodable("exp/tuned/graph")


def test_a_given_model_is_mixed_in_and_the_result_has_the_size(project):
    Path("data/lm.arpa").write_text(Path("data/lm.arpa").read_text().replace("ZERO", "zoo"))
    Path("a.txt").write_text("Ten, one!\n")
    given = {"lexicon": None, "lm": "data/lm.arpa", "lm_order": 2, "target": "train", "exit_stage": 1}
    project.run_here(**given, lm_size=20)
    assert {"ZOO", "TEN", "TESTO", "ZERO"} < decodable("exp/tiny/graph")
    model = NgramModel.read(Path("exp/tiny/graph/lm.arpa"))
    assert model.order == 2 and 10 < model.size <= 20
    assert "graph" in project.run_here(**given)


@pytest.mark.parametrize(
    ("path", "content", "told"),
    [
        ("nowhere", None, "error unreadable nowhere: no such file"),
        (".", None, "error unreadable .: lm_text takes files"),
        ("bad", b"made by hand\n\\data\\\n", "bad:2: this is a language model"),
        ("bad", b"\n...\n", "error unreadable bad: it has no words"),
        ("bad", b"one\ncaf\xe9\n", "error unreadable bad:2: byte 0xe9 is not UTF-8"),
        ("bad", gzip.compress(b"one\n" * 9, mtime=0)[:-6], "cut short"),
        ("bad", b"one two\n" * 51, "bad:51: the text passes 100 words"),
        ("bad", b"hello\n", "error unusable-text bad: 100.0%"),
        ("bad", b"utt1 one two\n", "warning unusable-text bad: 33.3%"),
    ],
)
def test_a_bad_text_is_told_before_any_job(tmp_path, monkeypatch, path, content, told):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lm_text, "MAX_TEXT_WORDS", 100)
    if content:
        Path(path).write_bytes(content)
    given = {"train": DATA / "test", "lexicon": DATA / "lexicon.txt", "lm_text": path}
    read = Preflight(resolve_options(given), opens_audio=False)
    read.check([])
    found = [f"{each.severity} {each.kind} {each}" for each in read.problems.errors + read.problems.warnings]
    assert any(told in line for line in found), found


def test_rules_that_make_the_files_run_first():
    assert [path.name for path, _ in paths_read({"lm_text": "a.txt,b.gz"})] == ["a.txt", "b.gz"]
