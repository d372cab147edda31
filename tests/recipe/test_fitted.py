import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.cli import plan
from orchestrator.errors import KorchError
from orchestrator.options import Options
from orchestrator.options.scaling import Speech
from orchestrator.recipe.autotune import fitted_defaults, fitted_to_ramp
from orchestrator.recipe.resolve import read_config, resolve_options
from orchestrator.registry import NETWORKS
from orchestrator.staleness.run import Run
from orchestrator.train.plan import Amounts, plan_for
from tests.workflow.project import DIGITS, Project

BARE = {"train": "data/train", "test": "data/test", "exp": "exp/bare"}


def test_an4_gets_the_settings_that_were_tuned_on_it():
    assert list(fitted_defaults(Speech(0.63, 846, True, False)).values()) == [
        16,
        20_000,
        2,
        8,
        0.005,
        0.0003,
    ]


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
    options = Options(**fitted_defaults(Speech(hours, utterances, True, False)))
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


def scaled(speech, **named):
    options = Options(**{"model": "gcnn", "objective": "lfmmi"} | named)
    return Options(**{**dict(options), **NETWORKS["gcnn"].fitted(options, named, speech), **named})


@given(st.floats(-0.6, 4.5), st.floats(1, 60), st.booleans())
def test_any_corpus_and_device_get_a_gcnn_that_takes_enough_steps(log_hours, seconds, on_gpu):
    hours = 10**log_hours
    utterances = round(hours * 3600 / seconds)
    options = scaled(Speech(hours, utterances, True, on_gpu))
    plan = plan_for(options, Amounts(3 * utterances, round(3 * hours * 360_000)))
    steps_in_a_job = 3 * utterances / plan.pieces_per_epoch / options.minibatch_size
    assert 30 <= len(plan.schedule) <= 60_000 and len(plan.schedule) * steps_in_a_job > 250


def test_what_is_named_counts_for_the_options_that_follow_from_it():
    speech = Speech(5.3, 1519, True, False)
    ramps = [scaled(speech, num_jobs_initial=a, num_jobs_final=b) for a, b in [(1, 1), (2, 8), (3, 18)]]
    assert [each.minibatch_size for each in ramps] == [8, 4, 2]
    assert [each.initial_effective_lrate for each in ramps] == [0.005, 0.0025, 0.0012]
    assert scaled(speech, minibatch_size=8).initial_effective_lrate == 0.005
    assert scaled(speech, initial_effective_lrate=0.01).final_effective_lrate == 0.0002
    assert scaled(speech._replace(is_mel=False)).perturbation == 0
    assert [scaled(speech._replace(hours=hours)).kernel_size for hours in (5, 500)] == [3, 7]


@pytest.fixture
def enough_speech(project):
    """The digits twice over, which is 27 minutes."""
    texts = dict(line.split(maxsplit=1) for line in (DIGITS / "train/text").read_text().splitlines())
    rows = [
        f"{DIGITS}/train/audio/{recording.partition('-')[0]}.ogg,{texts[name]},{start},{end},{name}{copy}"
        for name, recording, start, end in map(
            str.split, (DIGITS / "train/segments").read_text().splitlines()
        )
        for copy in "ab"
    ]
    (project.directory / "twice.csv").write_text("\n".join(["path,text,start,end,id", *rows]))
    project.options = {"train": "twice.csv", "dev": "data/test", "exp": "exp/fitted"}
    return project


@pytest.mark.parametrize(
    ("named", "objective", "model"),
    [
        ({}, "lfmmi", "gcnn"),
        ({"objective": "ctc"}, "ctc", "gcnn"),
        ({"search": "greedy"}, "ctc", "gcnn"),
        ({"model": "conformer"}, "lfmmi", "conformer"),
        ({"model": "deepspeech"}, "ctc", "deepspeech"),
        ({"objective": "lfmmi", "bottleneck_dim": 8}, "lfmmi", "tdnnf"),
        ({"train": "data/train"}, "ctc", "tdnn"),
    ],
)
def test_the_best_parts_are_taken_as_far_as_the_named_options_allow(
    enough_speech, monkeypatch, named, objective, model
):
    monkeypatch.chdir(enough_speech.directory)
    options = Run(resolve_options(enough_speech.options | named), 1, 0).options
    assert (options.objective, options.model) == (objective, model)


def test_the_plan_says_what_was_chosen_which_follows_the_kind_of_slots_and_not_their_number(
    enough_speech, monkeypatch, capfd
):
    monkeypatch.chdir(enough_speech.directory)

    def chosen(*flags):
        plan.main(["--no-measure", *flags, "train=twice.csv", "dev=data/test"])
        return next(line for line in capfd.readouterr().out.splitlines() if line.startswith("defaults"))

    on_cpu, on_gpu = chosen("--cores", "1", "--resources", "gpu=0"), chosen("--resources", "gpu=1")
    assert "speech, objective=lfmmi model=gcnn" in on_cpu and "hidden_dim=128" in on_cpu
    assert "on a GPU" in on_gpu and "hidden_dim=224" in on_gpu
    assert (chosen("--cores", "64", "--resources", "gpu=0"), chosen("--resources", "gpu=8")) == (
        on_cpu,
        on_gpu,
    )


def test_an_experiment_keeps_the_chosen_parts_and_lends_its_egs(enough_speech):
    project = enough_speech
    project.options |= {"speeds": 1, "hidden_dim": 8, "num_epochs": 0.3, "num_jobs_final": 2, "wer_every": 0}
    assert "objective=lfmmi model=gcnn" in project.run("combine")
    assert project.run_here(target="combine") == []
    project.run_here(exp="exp/other", egs_dir="exp/fitted", model="tdnn", target="combine")
    theirs, ours = (read_config(project.exp.with_name(name) / "config.yaml") for name in ("fitted", "other"))
    assert [ours[name] for name in ("objective", "phone_lm_order")] == ["lfmmi", theirs["phone_lm_order"]]
