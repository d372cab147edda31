import re

import pytest

from tests.waiting import wait_until
from tests.workflow.project import kill


def jobs_of(records):
    return sorted((record["iteration"], record["job"]) for record in records)


def planned_rules(output):
    return set(re.findall(r"^(?:local)?rule (\S+\.\S+|graph):", output, re.MULTILINE))


def test_a_dry_run_shows_what_stage_would_redo_and_changes_nothing(finished):
    before = finished.snapshot()
    output = finished.run("-n", stage=6)
    assert "redoing train, combine, decode, score, report: stage=6" in output
    assert "before iteration 6 was cleaned up, so training goes on from iteration 4" in output
    assert {"train.last", "combine.all", "score.test"} <= planned_rules(output)
    assert not {"egs.all", "train.schedule"} & planned_rules(output)
    assert planned_rules(finished.run("egs", "-n", "--forcerun", "egs")) == {"egs.all"}
    assert finished.snapshot() == before


def test_stage_n_in_blocks_starts_from_the_nearest_model_and_exit_stage_stops_it(finished, reference):
    before, stamps = len(finished.records()), finished.stamp_times()
    finished.run(stage=6, exit_stage=7, num_blocks=2)
    assert {record["iteration"] for record in finished.records()[before:]} == {4, 5, 6}
    assert not (finished.exp / "final.safetensors").exists()
    assert "Nothing to be done" in finished.run(exit_stage=7, num_blocks=2)

    finished.run("combine", num_blocks=2)
    assert jobs_of(finished.records()[before:]) == jobs_of(
        r for r in reference.records() if r["iteration"] >= 4
    )
    assert finished.redone_since(stamps) == {"train.1_of_2", "train.last", "combine.all"}
    assert finished.tensors() == reference.tensors()
    assert "Nothing to be done" in finished.run("combine", num_blocks=3)


def test_stage_egs_killed_half_way_redoes_exactly_that_much(finished, reference):
    stamps = finished.stamp_times()
    finished.inject(jobs={"5.2": ["pause"]})
    finished.start(stage="egs")
    wait_until((finished.directory / "fault.5.2.0").exists)
    kill(finished.processes())
    finished.run()
    untouched = {name for name in stamps if name.startswith(("data.", "features.", "cmvn."))}
    assert finished.redone_since(stamps) == set(stamps) - untouched
    assert set(jobs_of(finished.records())) == set(jobs_of(reference.records()))
    assert finished.tensors() == reference.tensors()


def test_changed_options_are_refused_until_a_stage_says_how_to_go_on(finished, reference):
    before = finished.snapshot()
    output = finished.run(status=1, final_effective_lrate=0.001)
    assert "final_effective_lrate was 0.0003, and is now 0.001" in output
    assert "stage=N" in output and "another exp=" in output
    assert finished.snapshot() == before

    count = len(finished.records())
    output = finished.run("combine", final_effective_lrate=0.001, stage=11)
    assert {record["iteration"] for record in finished.records()[count:]} == {11}
    assert finished.tensors() != reference.tensors()
    kept = finished.exp / "previous/1/final.safetensors"
    assert "kept in exp/tiny/previous/1" in output
    assert kept.read_bytes() == (reference.exp / "final.safetensors").read_bytes()
    assert "Nothing to be done" in finished.run("combine", final_effective_lrate=0.001)


def test_going_back_further_than_the_run_goes_on_loses_no_model(finished, reference):
    before = finished.snapshot()
    assert "Give a later exit_stage" in finished.run(stage="train", exit_stage="egs", status=1)
    assert finished.snapshot() == before
    finished.run("data", "--forceall")
    kept = finished.exp / "previous/1/final.safetensors"
    assert kept.read_bytes() == (reference.exp / "final.safetensors").read_bytes()


def test_egs_dir_shares_features_and_egs_that_fit(finished, reference):
    finished.options["exp"] = "exp/borrower"
    output = finished.run(status=1, egs_dir="exp/tiny", speeds="0.9,1")
    assert "do not fit" in output and "speeds was 1.0, and is now 0.9,1.0" in output
    assert "not an experiment with finished egs" in finished.run(status=1, egs_dir="exp/none")

    finished.run("combine", egs_dir="exp/tiny/egs")
    assert finished.tensors() == reference.tensors()
    assert [path.name for path in (finished.exp / "features").iterdir()] == ["test"]
    assert not (finished.exp / "egs").exists()


@pytest.mark.parametrize(
    ("target", "has", "lacks"),
    [
        ("data", "data.all", "features.train.0"),
        ("features", "cmvn.test", "egs.all"),
        ("decode", "hyp.test", "score.test"),
        ("report", "report.all", None),
    ],
)
def test_a_stage_is_a_target(project, target, has, lacks):
    planned = planned_rules(project.run(target, "-n"))
    assert has in planned and lacks not in planned
    assert not project.exp.exists()
