import random
import signal

import pytest

from orchestrator.monitor.run_state import look_at
from orchestrator.options import STAGES
from tests.waiting import wait_until
from tests.workflow.killing import run_with_kills
from tests.workflow.project import Project, cleaning_up, kill


def test_a_run_killed_in_every_stage_ends_with_the_same_model(reference, tmp_path):
    kills = []
    for seed in range(4):
        with cleaning_up(Project.create(tmp_path / str(seed))) as project:
            kills += run_with_kills(project, random.Random(seed))
            assert project.tensors() == reference.tensors(), kills
            for name in ("decode_test/hyp.txt", "decode_test/wer"):
                assert (project.exp / name).read_text() == (reference.exp / name).read_text()
            assert not list(project.exp.rglob("*.partial"))
        # A kill can come too late for a short stage.
        if len(kills) >= 10 and {stage for stage, _ in kills} >= set(STAGES[:-1]):
            return
    pytest.fail(f"too few kills hit: {kills}")


def paused_at(project, job, *arguments, long=(), **options):
    project.inject(jobs={job: ["pause"], **{each: ["long"] for each in long}})
    driver = project.start(*arguments, **options)
    wait_until((project.directory / f"fault.{job}.0").exists)
    return driver


def test_stage_n_killed_half_way_loses_only_the_short_jobs_of_one_iteration(finished, reference):
    before = len(finished.records())
    # Snakemake locks the output of a user's rule, which must not stand in the way either.
    finished.add_rules('rule mine:\n input: "exp/tiny/final.safetensors"\n output: touch("mine")')
    driver = paused_at(finished, "9.4", "mine", stage=8, cores=1, long=["9.1", "9.3"])
    wait_until(lambda: (finished.records()[-1]["iteration"], finished.records()[-1]["job"]) == (9, 3))
    wait_until((finished.exp / "train/9.safetensors").exists)
    driver.kill()
    wait_until(lambda: not finished.processes(), 30)
    assert not (finished.exp / "final.safetensors").exists()

    assert "training carries on from iteration 9" in finished.run("mine")
    assert (finished.directory / "mine").exists()
    redone = sorted((record["iteration"], record["job"]) for record in finished.records()[before:])
    once = [(r["iteration"], r["job"]) for r in reference.records() if r["iteration"] >= 8]
    assert redone == sorted([*once, (9, 2)])
    assert finished.tensors() == reference.tensors()


def test_a_second_run_is_refused_but_other_experiments_and_dry_runs_go_on(finished):
    driver = paused_at(finished, "11.1", "train", stage=11)
    output = finished.run(status=1)
    assert f"exp/tiny is in use by a live run (process {driver.pid} on " in output
    assert "train.last" in finished.run("-n")
    finished.run("data", exp="exp/other")
    assert driver.poll() is None

    kill([driver.pid], signal.SIGTERM)
    assert driver.wait(timeout=60) == 128 + signal.SIGTERM
    assert "stopped. The same command carries on" in driver.output.read_text()
    run = look_at(finished.exp).run
    assert run.state == "stopped" and "SIGTERM" in run.reason
    wait_until(lambda: not finished.processes(), 30)
