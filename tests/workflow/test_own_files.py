"""What a run removes, and what it leaves alone."""

import shutil
from pathlib import Path

import pytest

from tests.workflow.project import Project

QUICK = {"num_epochs": 1, "lm": None, "lm_weights": "1", "test": "data/test,data/extra"}
EXP = Path("exp/tiny")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = Project.create(tmp_path_factory.mktemp("trained") / "project")
    shutil.copytree(project.directory / "data/test", project.directory / "data/extra")
    project.run_here(**QUICK)
    return project


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    """Runs a copy of a finished experiment with two test sets, by default only as far as the data."""
    project = trained.copy(tmp_path / "project")
    monkeypatch.chdir(project.directory)
    return lambda target="data", **options: project.run_here(target=target, **{**QUICK, **options})


def write(path, text="mine\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    "change", [{"stage": "train"}, {"dev": "data/test"}, {"lm": "data/lm.arpa"}], ids=str
)
@pytest.mark.parametrize("at_once", [True, False])
def test_a_dropped_sets_results_last_as_long_as_they_are_true(run, change, at_once):
    if not at_once:
        run("report", test="data/test")
        assert (EXP / "decode_extra/wer").exists()
    run(test="data/test", **change)
    assert not (EXP / "decode_extra").exists() and not (EXP / "previous/files").exists()


def test_a_dropped_sets_results_go_without_what_the_user_wrote(run):
    notes, kaldis = write(EXP / "decode_extra/notes"), write(EXP / "decode_mine/wer")
    write(EXP / "decode_extra/hyp.txt")
    run("report", test="data/test", stage="train")
    assert list((EXP / "decode_extra").iterdir()) == [notes]
    assert kaldis.read_text() == (EXP / "previous/files/1/decode_extra/hyp.txt").read_text() == "mine\n"
    assert (EXP / "decode_test/wer").exists()


def test_results_whose_stamps_are_gone_are_set_aside(run):
    for stamp in EXP.glob("stamps/*.extra*"):
        stamp.unlink()
    run(test="data/test", stage="train")
    assert not (EXP / "decode_extra").exists() and (EXP / "previous/files/1/decode_extra/wer").exists()


def test_a_dropped_set_can_come_back(run):
    wer = (EXP / "decode_extra/wer").read_text()
    run(test="data/test", stage="data")
    run("report")
    assert (EXP / "decode_extra/wer").read_text() == wer and not (EXP / "previous/files").exists()
