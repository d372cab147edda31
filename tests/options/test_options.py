import re
from pathlib import Path

import pytest

from orchestrator.errors import KorchError
from orchestrator.options import Options, names_in, option_fields
from orchestrator.recipe.resolve import read_inputs, resolve_options
from orchestrator.stages.run_plan import plan_steps
from orchestrator.stages.step import Outline


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def own_recipe(content):
    Path("recipes/mine").mkdir(parents=True)
    Path("recipes/mine/config.yaml").write_bytes(content)


def test_the_user_overrides_the_recipe_which_overrides_the_defaults():
    own_recipe(b"\xef\xbb\xbfnum_epochs: 3\r\nseed: 4\r\nfinal_effective_lrate: 1e-5\r\nuse_gpu: no\r\n")
    options = resolve_options({"recipe": "mine", "seed": 5})
    assert (options.num_epochs, options.seed, options.beam) == (3, 5, Options().beam)
    assert (options.exp, options.final_effective_lrate, options.use_gpu) == (Path("exp/mine"), 1e-5, "no")


def test_the_default_recipe_gives_way_to_own_data():
    assert resolve_options({}).exp == Path("exp/digits")
    assert resolve_options({"train": "data/train"}).recipe is None


def test_values_are_read_as_snakemake_hands_them_over():
    options = resolve_options({"exp": 7, "test": "a, b", "speeds": 1, "stage": "137", "use_gpu": True})
    assert (options.exp, options.test, options.speeds) == (Path("7"), [Path("a"), Path("b")], [1.0])
    assert (options.stage, options.use_gpu) == (137, "yes")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"num-jobs-final": 3}, "Did you mean num_jobs_final?"),
        (
            {"num_epochs": "many"},
            "num_epochs=many is not valid: it should be a valid integer, or a valid number.",
        ),
        ({"num_epochs": 0}, "it should be greater than or equal to 1."),
        ({"beam": float("nan")}, "it should be a finite number."),
        ({"model": "deepspeech", "conv_channels": 8}, "=8 has no meaning with model=deepspeech. Set it to 0"),
        ({"bottleneck_dim": 8}, "no meaning with model=tdnn. Set it to 64, or set model=tdnnf."),
        ({"train_pronunciations": "A"}, "it should be a word and its phones."),
        ({"stage": "feats"}, "'score' or 'report', or a valid integer."),
        ({"exp": None}, "exp has no value: it should be a path."),
        ({"early_stopping": True}, "early_stopping=True is not valid: it should be a number."),
        ({"speeds": "1,1.0"}, "repeats a speed"),
        ({"speeds": None}, "one value or more"),
        ({"recipe": "an5"}, "The recipes are: an4, an4_chain, "),
    ],
)
def test_a_bad_option_is_named_with_its_fix(given, message):
    with pytest.raises(KorchError, match=re.escape(message)):
        resolve_options(given)


def test_a_fault_in_a_recipe_names_its_file():
    own_recipe(b"seed: 1\nnum_epochs: [3\n")
    with pytest.raises(KorchError, match=r"recipes/mine/config.yaml:3: "):
        resolve_options({"recipe": "mine"})


def test_a_misspelt_option_in_a_recipe_names_its_file():
    own_recipe(b"sed: 1\n")
    with pytest.raises(KorchError, match=r"recipes/mine/config.yaml: there is no option 'sed'.*seed"):
        resolve_options({"recipe": "mine"})


def test_a_recipes_ramp_is_judged_together_with_the_users():
    own_recipe(b"num_jobs_initial: 10\n")
    assert resolve_options({"recipe": "mine", "num_jobs_final": 12}).num_jobs_initial == 10


def test_test_sets_need_names_of_their_own(project):
    given = {name: project.directory / project.options[name] for name in ("train", "lexicon", "lm")}
    with pytest.raises(KorchError, match="both named 'test'"):
        read_inputs(resolve_options({**given, "test": "a/test,b/test"}))
    with pytest.raises(KorchError, match="'dev' names the dev set"):
        read_inputs(resolve_options({**given, "test": project.directory / "data/dev"}))


def test_every_option_that_changes_a_result_makes_some_step_stale():
    watched = {fact for step in plan_steps(Options(), Outline()) for fact in step.facts}
    assert set(option_fields()) - watched == set(names_in("input", "running"))


def test_yamls_lists_and_dates_are_paths():
    own_recipe(b"train: [a.csv, b.csv]\ndev: []\nexp: 2024-01-15\n")
    options = resolve_options({"recipe": "mine"})
    assert (options.train, options.dev, options.exp) == (Path("a.csv,b.csv"), None, Path("2024-01-15"))
