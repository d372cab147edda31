"""What a run removes, and what it leaves alone."""

import shutil
from pathlib import Path

import pytest

from orchestrator.errors import KorchError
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


def contents(folder=EXP):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_refused(run, message, **options):
    before = contents()
    with pytest.raises(KorchError, match=message):
        run(**options)
    assert contents() == before


@pytest.mark.parametrize("edited", [False, True])
def test_a_result_that_is_given_as_input_is_not_replaced(run, edited):
    lm = EXP / "graph/lm.arpa"
    if edited:
        shutil.copy("data/lm.arpa", lm)
    assert_refused(run, "lm.arpa is a result of this experiment.* Copy it out", lm=lm.absolute())


def test_an_edited_result_is_kept_and_made_again(run):
    lm = EXP / "graph/lm.arpa"
    estimated = lm.read_text()
    write(lm)
    run("decode")
    assert lm.read_text() == estimated
    assert contents(EXP / "previous") == {EXP / "previous/files/1/graph/lm.arpa": b"mine\n"}


def test_an_edited_config_is_kept_and_does_not_pass_for_the_old_models(run):
    written = (EXP / "config.yaml").read_text()
    write(EXP / "config.yaml", written + "# mine\n")
    run(stage="data")
    assert (EXP / "previous/files/1/config.yaml").read_text().endswith("# mine\n")
    assert (EXP / "previous/1/config.yaml").read_text() == written


def test_a_file_where_korch_no_longer_writes_is_the_users(run):
    run(lm="data/lm.arpa")
    lm = shutil.copy("data/lm.arpa", EXP / "graph/lm.arpa")
    run("decode", lm=lm)
    assert_refused(run, "no record of writing .*graph/lm.arpa")


@pytest.mark.parametrize("has_claims", [True, False], ids=["today's", "first release's"])
@pytest.mark.parametrize("name", ["data/eval/text", "features/eval/feats.scp", "decode_eval/wer"])
def test_a_new_set_does_not_take_over_the_users_folders(run, name, has_claims):
    if not has_claims:
        (EXP / "stamps/places.json").unlink()
    shutil.copytree("data/test", "data/eval")
    mine = write(EXP / name)
    assert_refused(run, f"no record of writing {mine.parent},", test="data/eval")
    mine.unlink()
    assert "data.all" in run(test="data/eval")


@pytest.mark.parametrize(
    "name", ["train/999.safetensors", "best.safetensors", "data/test/feats.scp", "data/dev/split/0/notes"]
)
def test_the_users_files_among_korchs_stop_a_run_that_would_remove_them(run, name):
    (EXP / name).unlink(missing_ok=True)
    write(EXP / name)
    assert_refused(run, f"no record of writing {EXP / name},", stage="data")


def test_the_users_files_among_the_checkpoints_outlast_training(run):
    run("train", exp="exp/other", seed=5)
    run("train", exp="exp/half", exit_stage=1, num_epochs=3)
    folder = Path("exp/half/train")
    mine = [
        write(folder / "2.safetensors"),
        Path(shutil.copy("exp/other/train/1.safetensors", folder / "5.safetensors")),
    ]
    before, stay = [path.read_bytes() for path in mine], write(folder / "jobs/mine.safetensors")
    run("train", exp="exp/half", num_epochs=3)
    assert [Path("exp/half/previous/files/1/train", path.name).read_bytes() for path in mine] == before
    assert stay.exists() and '"iteration": 3,' in Path("exp/half/jobs.jsonl").read_text()


def test_starting_over_removes_only_korchs_logs_and_partial_files(run):
    names = ["log/train.mine.log", "log/evaluate.mine.log", ".notes.partial", "train/.notes.partial"]
    names += ["train/mine.safetensors", "other/train/.1.safetensors.0123abcd.partial"]
    mine = [write(EXP / name) for name in names]
    names = ["log/train.0.1.log", "log/evaluate.2.log", "train/.1.safetensors.0123abcd.partial"]
    korchs = [write(EXP / name) for name in names]
    run(stage="data")
    assert all(map(Path.exists, mine)) and not any(map(Path.exists, korchs))


@pytest.mark.parametrize("has_claims", [True, False], ids=["today's", "first release's"])
def test_what_a_crashed_step_wrote_is_korchs(run, has_claims):
    for stamp in EXP.glob("stamps/*.done"):
        stamp.unlink()
    if not has_claims:
        (EXP / "stamps/places.json").unlink()
    assert "data.all" in run()


@pytest.mark.parametrize(
    "names",
    [["environment.json"], ["log/check.log"], ["environment.json", "stamps/penny-black.jpg"]],
    ids=str,
)
def test_a_folder_that_is_no_experiment_yet_loses_nothing(run, names):
    for name in names:
        write(Path("mine", name))
    with pytest.raises(KorchError, match=f"mine/{names[0]}"):
        run(exp="mine")
    assert contents(Path("mine")) == {Path("mine", name): b"mine\n" for name in names}
