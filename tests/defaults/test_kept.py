"""`python -m tests.defaults.test_kept` writes orchestrator/recipe/shipped_recipes.yaml from recipes/."""

import copy
import tarfile
from collections import ChainMap
from pathlib import Path

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

from orchestrator import options as options_module
from orchestrator.errors import KorchError
from orchestrator.experiment.paths import Experiment
from orchestrator.experiment.stored_facts import read_facts, write_facts
from orchestrator.inference import Transcriber, export_model
from orchestrator.options import Options
from orchestrator.recipe import tables
from orchestrator.recipe.kept import kept_names
from orchestrator.recipe.resolve import read_config, read_lineage, resolve_options
from orchestrator.staleness.run import Run
from tests.defaults.store_release import COMMANDS
from tests.workflow.in_process import carry_out
from tests.workflow.project import ROOT


def recipes_in_the_checkout():
    names = sorted(path.name for path in ROOT.glob("recipes/*/"))
    return {name: dict(ChainMap(*read_lineage(name).values())) for name in names}


def run(options, target="report"):
    return carry_out(Run(resolve_options(options), 1), target=target)


@pytest.fixture
def released(tmp_path, monkeypatch):
    """A working directory of the first release."""
    with tarfile.open(Path(__file__).with_name("first_release.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def release(monkeypatch):
    """Installs a later korch, with other defaults and with changes to the digits recipe. None removes."""

    def install(defaults=(), recipe=()):
        for objective, values in options_module.OBJECTIVE_DEFAULTS.items():
            monkeypatch.setitem(options_module.OBJECTIVE_DEFAULTS, objective, {**values, **dict(defaults)})
        shipped = copy.deepcopy(tables.shipped_recipes()["digits"])
        shipped = {name: value for name, value in (shipped | dict(recipe)).items() if value is not None}
        monkeypatch.setitem(tables.shipped_recipes(), "digits", shipped)
        edit_recipe()

    return install


def edit_recipe(**changes):
    values = tables.shipped_recipes()["digits"] | changes
    Path("recipes/digits").mkdir(parents=True, exist_ok=True)
    text = yaml.safe_dump({name: value for name, value in values.items() if value is not None})
    Path("recipes/digits/config.yaml").write_text(text)


def test_korch_knows_its_own_recipes():
    assert tables.shipped_recipes() == recipes_in_the_checkout(), __doc__


def test_every_option_has_a_value_for_experiments_that_are_older_than_it():
    missing = set(kept_names()) - set(tables.first_defaults("ctc"))
    assert not missing, "add them to orchestrator/recipe/first.yaml"


def test_a_released_experiment_is_up_to_date_transcribes_and_exports(released, release):
    assert run(COMMANDS["finished"]) == []
    release({"dropout": 0.3, "beam": 9.0, "speeds": [1.0], "pnorm_input_dim": 600})
    assert run(COMMANDS["finished"]) == []
    assert run(read_config(Path("exp/finished/config.yaml"))) == []
    export_model("exp/finished", "exported")
    expected = [line.split() for line in Path("exp/finished/decode_test/hyp.txt").read_text().splitlines()]
    for model in ("exp/finished", "exported"):
        assert [[each.id, *each.words] for each in Transcriber(model).data_dir("data/test")] == expected


def test_a_released_experiment_resumes_to_nearly_the_model_that_the_release_made(released, release):
    """Nearly, since SpecAugment and dropout draw other numbers than they did."""
    release({"dropout": 0.3, "weight_decay": 0.0})
    start = load_file("exp/halfway/train/8.safetensors")
    assert run(COMMANDS["halfway"])[0] == "train.last"
    config = read_config(Path("exp/halfway/config.yaml"))
    assert (config["dropout"], config["weight_decay"]) == (0.1, 0.1)
    resumed, unbroken = (load_file(f"exp/{name}/final.safetensors") for name in ("halfway", "finished"))
    assert resumed.keys() == unbroken.keys()

    def distance(model):
        return np.linalg.norm(np.concatenate([(model[name] - unbroken[name]).ravel() for name in unbroken]))

    assert distance(resumed) < 0.4 * distance(start)
    assert run(COMMANDS["halfway"]) == []


def test_named_options_are_judged_against_a_released_experiment(released):
    with pytest.raises(KorchError, match="num_epochs was 10, and is now 11"):
        run({**COMMANDS["finished"], "num_epochs": 11})
    unnamed = {name: value for name, value in COMMANDS["finished"].items() if name != "hidden_dim"}
    with pytest.raises(KorchError, match="hidden_dim was 16, and is now 256"):
        run(unnamed)


def test_a_release_changes_a_recipe_for_new_experiments_only(released, release):
    release(recipe={"num_epochs": 9, "hidden_dim": None, "dropout": 0.2})

    def resolved(**more):
        options = resolve_options({**COMMANDS["recipe"], **more})
        return options.num_epochs, options.hidden_dim, options.dropout, options.num_hidden_layers

    assert resolved() == (4, 128, 0.1, 4)
    assert resolved(exp="exp/new")[:3] == (9, Options().hidden_dim, 0.2)
    edit_recipe(num_epochs=5, num_hidden_layers=None)
    assert resolved() == (5, 128, 0.1, 5)


def test_an_experiment_of_today_outlasts_two_more_releases(released, release):
    command = {**COMMANDS["recipe"], "exp": "exp/today"}
    release({"time_mask": 0.2}, {"num_epochs": 9})
    run(command, "data")
    for defaults, recipe in [({"time_mask": 0.3}, {"num_epochs": 2}), ({}, {"num_epochs": None})]:
        release(defaults, recipe)
        run({**command, "stage": "data"}, "data")
        recorded = read_config(Path("exp/today/config.yaml"))
        assert (recorded["time_mask"], recorded["num_epochs"]) == (0.2, 9)


def test_an_option_that_is_newer_than_an_experiment_behaves_as_before(released, release):
    experiment = Experiment(Path("exp/finished"))
    facts = {name: value for name, value in read_facts(experiment).items() if name != "time_mask"}
    write_facts(experiment, facts)
    release({"time_mask": 0.4})
    assert resolve_options(COMMANDS["finished"]).time_mask == 0.05
    assert run(COMMANDS["finished"]) == []


if __name__ == "__main__":
    header = f"# The recipes as korch ships them, to tell a user's edits from a release's.\n# {__doc__}\n"
    table = yaml.safe_dump(recipes_in_the_checkout(), sort_keys=False)
    Path(tables.__file__).with_name("shipped_recipes.yaml").write_text(header + table)
