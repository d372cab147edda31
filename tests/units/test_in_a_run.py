"""Words that the lexicon lacks, or has in another case, on their way through a run."""

import re
from pathlib import Path
from unittest import mock

import pytest

from orchestrator.egs.index import read_egs
from orchestrator.errors import InputError
from orchestrator.experiment import migrate
from orchestrator.experiment.paths import Experiment
from orchestrator.experiment.stamps import read_facts, write_facts
from orchestrator.inference import export_model
from orchestrator.units import g2p
from tests.units.spelling_rules import as_lines, make_up, pronounce

DIGITS = ["ZERO", "ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX", "SEVEN", "EIGHT", "NINE", "OH"]


@pytest.fixture
def project(project, monkeypatch):
    """Its lexicon is in lower case, and lacks SEVEN."""
    monkeypatch.chdir(project.directory)
    entries = make_up(300) | {word: pronounce(word) for word in DIGITS if word != "SEVEN"}
    Path("data/lexicon.txt").write_text(as_lines({word.lower(): way for word, way in entries.items()}))
    project.options |= {"num_epochs": 1, "stress_marks": "remove"}
    return project


def edit(path, pattern, replacement, count=0):
    text, changes = re.subn(pattern, replacement, Path(path).read_text(), count=count)
    assert changes
    Path(path).write_text(text)


def left_out(project):
    return "".join(path.read_text() for path in project.exp.glob("egs/*.left_out.tsv"))


def guesses(project):
    return dict(line.split(" ", 1) for line in Experiment(project.exp).guesses.read_text().splitlines())


def decodable(graph):
    return set(Path(graph, "words.txt").read_text().split()[::2])


@pytest.mark.parametrize("network", [{}, {"objective": "lfmmi", "model": "tdnn"}], ids=["ctc", "lfmmi"])
def test_every_utterance_is_trained_on_and_the_export_knows_the_guesses(project, network):
    edit("data/dev/text", " ", " TOXO ", 1)
    edit("data/test/text", " ", " TESTO ", 1)
    edit("data/lm.arpa", "ZERO", "CECO")
    Path("data/lm.arpa").write_text(
        re.sub("[A-Z]+", lambda word: word[0].lower(), Path("data/lm.arpa").read_text())
    )
    with mock.patch.object(g2p, "G2p", wraps=g2p.G2p) as trained:
        project.run_here(**network)
        assert project.run_here(**network) == []
    assert trained.call_count == 1 and left_out(project) == ""
    assert guesses(project) == {"SEVEN": "S EH V EH N", "TOXO": "T AO K S AO", "CECO": "S EH K AO"}
    export_model(project.exp, "exported")
    assert {"SEVEN", "CECO", "ONE"} <= decodable("exported/graph")


def test_an_estimated_model_knows_the_training_words_but_not_those_of_the_dev_set(project):
    edit("data/dev/text", " ", " TOXO ", 1)
    project.run_here(target="train", exit_stage=1, lm=None)
    words = decodable(project.exp / "graph")
    assert {"SEVEN", *make_up(300)} <= words and "TOXO" not in words


def test_a_change_elsewhere_in_the_lexicon_keeps_the_guesses_that_were_trained_on(project):
    project.run_here(target="egs")
    before = guesses(project)["SEVEN"]
    edit("data/lexicon.txt", r"(?m)^(?!five)(.*) V\b", r"\1 F")
    assert project.run_here(target="egs") == ["data.guesses"]
    project.run_here(target="train", exit_stage=1, exp="exp/borrower", egs_dir=project.exp)
    assert guesses(project)["SEVEN"] == before
    assert f"SEVEN {before}\n" in Path("exp/borrower/guessed_lexicon.txt").read_text()
    project.run_here(target="data", exp="exp/new")
    assert f"SEVEN {before}\n" not in Path("exp/new/guessed_lexicon.txt").read_text()

    edit("data/lexicon.txt", "^", "seven S EH N\n")
    assert "egs.all" in project.run_here(target="egs")


@pytest.mark.parametrize(("entry", "unit"), [("", "<spn>"), ("<UNK> SPN\n", "SPN")])
def test_what_cannot_be_guessed_is_trained_as_noise(project, entry, unit):
    edit("data/lexicon.txt", "^", entry)
    edit("data/train/text", " ", " [noise] ÉÉN ", 1)
    project.run_here(target="egs")
    egs = read_egs(project.exp / "egs", "train")
    assert left_out(project) == "" and [egs.units[label - 1] for label in egs.labels_of(0)[:2]] == [unit] * 2


def test_noise_in_the_dev_set_alone_adds_no_unit(project):
    project.run_here(target="train", exit_stage=1)
    edit("data/dev/text", " ", " [noise] ", 1)
    assert not any(step.startswith("train") for step in project.run_here(target="train", exit_stage=1))
    assert left_out(project) == "" and "<spn>" not in read_egs(project.exp / "egs", "dev").units


def test_a_lexicon_for_other_words_is_refused(project):
    Path("data/lexicon.txt").write_text(as_lines(make_up(300) | {"ONE": pronounce("ONE")}))
    with pytest.raises(InputError, match=r"lexicon.txt: it lacks \d\d% of the \d+ training words, such as"):
        project.run_here()


def test_an_experiment_from_before_guessing_keeps_its_egs_and_lends_them(project):
    edit("data/lexicon.txt", "(?m)^(?!six)[a-z]+", lambda word: word[0].upper())
    edit("data/lexicon.txt", "^", "SEVEN S EH1 V N\n")
    del project.options["stress_marks"]
    project.run_here(target="egs", unknown_words="leave_out", case_sensitive=True)
    assert "the lexicon lacks 'SIX'" in left_out(project)
    facts = read_facts(Experiment(project.exp))
    for name in ("unknown_words", "case_sensitive", "stress_marks"):
        del facts[migrate.DEFAULTS]["options"][name]
    facts[migrate._MARK_OF_VERSION_1] = 2
    write_facts(Experiment(project.exp), facts)
    assert project.run_here(target="egs") == []
    assert "train.last" in project.run_here(target="train", exit_stage=1, exp="exp/new", egs_dir=project.exp)
    assert "egs.all" in project.run_here(target="egs", case_sensitive=False)
    assert left_out(project) == ""
