import pytest
from snakemake.cli import parse_config

from orchestrator.errors import KorchError
from orchestrator.recipe.command_line import check_typed, korch_options
from orchestrator.recipe.resolve import resolve_options


def check(*words):
    check_typed(["snakemake", "--config", *words], parse_config(words))


@pytest.mark.parametrize(
    ("word", "number"),
    [("exp=2024_01", "202401"), ("exp=1.10", "1.1"), ("train=007", "7"), ("lm=1e3", "1000.0")],
)
def test_a_path_is_never_taken_for_another_that_is_the_same_number(word, number, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(KorchError, match=f"reads {word} as {number}. Write {word.replace('=', '=./')}"):
        check(word)
    check(word.replace("=", "=./"), "seed=01", "dev=7")
    (tmp_path / number).mkdir()
    check(word)


def test_a_set_that_is_named_twice_is_not_dropped_in_silence(capsys):
    check("test=a.csv", "seed=1", "test=b.csv", "seed=2", "dev=c", "dev=c")
    (line,) = capsys.readouterr().err.splitlines()
    assert "write test=a.csv,b.csv" in line


def test_an_experiment_named_alone_is_not_handed_to_the_default_recipe(finished, monkeypatch):
    monkeypatch.chdir(finished.directory)
    with pytest.raises(KorchError, match=r"not made by the digits recipe.*--configfile exp/tiny/config.yaml"):
        resolve_options({"exp": "exp/tiny", "stage": "train"})
    assert resolve_options({"exp": "exp/tiny", "recipe": "digits"}).recipe == "digits"


@pytest.mark.parametrize(
    ("code", "is_the_users"),
    [
        ('config["num_epoch"]', True),
        ("config.get( 'num_epoch', 3)", True),
        ('"train {config[num_epoch]}"', True),
        ('"num_epoch" in config', True),
        ('config["num_epochs"]', False),
        ('config["num_epoch"] = 3', False),
        ('config: {"num_epoch": 3}', False),
    ],
)
def test_a_key_is_the_users_only_if_their_code_reads_it(code, is_the_users):
    assert ("num_epoch" not in korch_options({"num_epoch": 3}, [], code)) == is_the_users


def test_a_section_leaves_a_files_other_keys_to_the_user_but_not_those_that_are_typed():
    config = {"korch": {"seed": 1, "stage": 2}, "train": "mine", "notes": "mine", "stage": 5, "sede": 3}
    assert korch_options(config, ["stage", "sede"], "") == {"seed": 1, "stage": 5, "sede": 3}
