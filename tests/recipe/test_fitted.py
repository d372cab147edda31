import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.cli import plan
from orchestrator.errors import KorchError
from orchestrator.options import Options
from orchestrator.recipe.autotune import fitted_defaults, fitted_to_ramp
from orchestrator.recipe.resolve import read_config
from orchestrator.train.plan import Amounts, plan_for
from tests.workflow.project import DIGITS, Project

BARE = {"train": "data/train", "test": "data/test", "exp": "exp/bare"}


def test_an4_gets_the_settings_that_were_tuned_on_it():
    assert list(fitted_defaults(0.63, 846).values()) == [16, 20_000, 2, 8, 0.005, 0.0003]


@pytest.mark.parametrize(
    ("jobs", "utterances", "size", "rate"),
    [
        ((1, 1), 12, 16, 0.005),
        ((2, 8), 846, 10, 0.0035),
        ((3, 18), 846, 5, 0.0021),
        ((3, 18), 100, 4, 0.0018),
        ((3, 18), 30_000, 16, 0.005),
    ],
)
def test_minibatches_shrink_only_where_a_ramp_would_leave_few_steps(jobs, utterances, size, rate):
    options = Options(num_jobs_initial=jobs[0], num_jobs_final=jobs[1], num_epochs=20)
    fitted = fitted_to_ramp(options.model_copy(update={"initial_effective_lrate": 0.005}), utterances)
    assert (fitted["minibatch_size"], fitted["initial_effective_lrate"]) == (size, rate)


@pytest.mark.parametrize(
    ("named", "expected"),
    [({}, (4, 0.0018)), ({"minibatch_size": 3}, (3, 0.005)), ({"initial_effective_lrate": 0.01}, (16, 0.01))],
)
def test_the_minibatch_and_the_rates_are_fitted_together_or_not_at_all(project, named, expected):
    project.options = {**BARE, "num_jobs_initial": 4, "num_epochs": 2, **named}
    project.run_here(target="data")
    recorded = read_config(project.exp / "config.yaml")
    assert (recorded["minibatch_size"], recorded["initial_effective_lrate"]) == expected


@given(st.floats(-3, 4.5), st.floats(1, 60))
def test_any_corpus_gets_a_schedule_of_a_useful_length(log_hours, seconds):
    hours = 10**log_hours
    utterances = max(1, round(hours * 3600 / seconds))
    options = Options(**fitted_defaults(hours, utterances))
    schedule = plan_for(options, Amounts(3 * utterances, round(3 * hours * 360_000))).schedule
    assert 50 <= len(schedule) <= 60_000


def test_a_dozen_utterances_train_and_the_defaults_follow_the_data(tmp_path, capfd, monkeypatch):
    project = Project.create(tmp_path, train=slice(0, 12))
    project.options = {**BARE, "hidden_dim": 16, "num_hidden_layers": 1, "wer_every": 0}
    monkeypatch.chdir(tmp_path)
    plan.main(["--no-measure", *(f"{name}={value}" for name, value in project.options.items())])
    planned = capfd.readouterr().out
    assert "seconds of training speech, num_epochs=100 samples_per_iter=20000" in planned
    assert "iterations of 1 job, " in planned and " 1 in an iteration" in planned and "1 to 1" not in planned

    project.run_here()
    assert "num_epochs=100 samples_per_iter=20000 num_jobs_initial=1" in capfd.readouterr().err
    assert read_config(project.exp / "config.yaml")["num_jobs_final"] == 1
    assert project.records()[-1]["objective"] > project.records()[0]["objective"] / 2
    assert project.run_here() == []
    with pytest.raises(KorchError, match="num_epochs was 100, and is now 7"):
        project.run_here(num_epochs=7)

    project.run_here(train=DIGITS / "train", target="data")
    assert read_config(project.exp / "config.yaml")["num_epochs"] < 30
    assert (project.exp / "previous/1/final.safetensors").exists()


def test_half_a_ramp_is_not_fitted_around(project):
    project.options = {**BARE, "num_jobs_initial": 4, "num_epochs": 2}
    project.run_here(target="data")
    recorded = read_config(project.exp / "config.yaml")
    assert [recorded[name] for name in ("num_jobs_initial", "num_jobs_final", "num_epochs")] == [4, 8, 2]
