import json
import os
import pty
import re
import shutil
import subprocess
import time
from itertools import groupby

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from orchestrator.base.records import read_records, write_records
from orchestrator.cli.status import main
from orchestrator.errors import KorchError
from orchestrator.monitor.events import EventLog
from orchestrator.monitor.publisher import Publisher
from orchestrator.monitor.report import render_report
from orchestrator.monitor.run_state import look_at
from orchestrator.monitor.status import RunState, Status
from orchestrator.stages.step import Step
from tests.monitor.long_experiment import fabricate
from tests.slots.processes import KORCH
from tests.waiting import wait_until
from tests.workflow.project import kill

WHOLE = list(range(1, 13))


@pytest.fixture
def status(capsys, tmp_path):
    """What `--json` says, once the text and the page have been made too. The text is its `shown`."""

    def look(*experiments):
        names = list(map(str, experiments))
        capsys.readouterr()
        assert main([*names, *(["--report", str(tmp_path / "page.html")] if len(names) == 1 else [])]) == 0
        shown = capsys.readouterr().out
        assert main([*names, "--json"]) == 0
        return {**json.loads(capsys.readouterr().out), "shown": shown}

    return look


def steps_of(exp, tag="train/objective"):
    """Of every event in every file: this reader, unlike TensorBoard's accumulator, hides no duplicate."""
    files = (LegacyEventFileLoader(str(path)) for path in (exp / "tensorboard").iterdir())
    return [
        event.step for file in files for event in file.Load() for v in event.summary.value if v.tag == tag
    ]


def test_a_finished_run(reference, status):
    before = reference.snapshot()
    found, records = status(reference.exp), reference.records()
    assert reference.snapshot() == before
    assert [found[key] for key in ("state", "stage", "iteration", "seconds_left")] == [
        "finished",
        None,
        12,
        0,
    ]
    assert found["wer"]["test"] == pytest.approx(reference.wer(), abs=0.01)
    assert found["objective"] == pytest.approx(sum(each["objective"] for each in records[-4:]) / 4)
    assert sum(slot["jobs"] for slot in found["slots"]) == len(records) and not found["estimated"]
    assert f"korch: {found['verdict']}\n" in reference.output
    assert " ".join(found["verdict"].split()) in " ".join(found["shown"].split())
    # By the file system's clock, from the end of the step before training to the last checkpoint.
    times = [
        (reference.exp / name).stat().st_mtime for name in ("stamps/train.schedule.done", "iterations.jsonl")
    ]
    slot_seconds = sum(found["slot_seconds"].values()) / len(found["slots"])
    assert slot_seconds == pytest.approx(times[1] - times[0], rel=0.02)
    assert steps_of(reference.exp) == WHOLE


def test_a_run_with_a_slow_reader_is_watched_killed_and_resumed_with_more_readers(
    finished, reference, status
):
    exp = finished.exp
    (old_events,) = (exp / "tensorboard").iterdir()
    finished.inject(jobs={"9.1": ["pause"]}, reading=0.3)
    finished.start(stage=8)
    wait_until((finished.directory / "fault.9.1.0").exists)
    wait_until(lambda: "train.9.1" in [slot["doing"] for slot in look_at(exp).slots])
    found = status(exp)
    assert [found[key] for key in ("state", "stage", "iteration", "wer")] == ["alive", "train", 9, {}]
    assert found["seconds_left"] > 0 and "train.9.1, 0:" in found["shown"]
    assert sum(slot["seconds"].get("input", 0) for slot in look_at(exp).accounts[8]["slots"]) > 2
    wait_until(lambda: not old_events.exists())
    assert "alive, in stage train" in (exp / "report.html").read_text()

    ours, theirs = pty.openpty()
    watcher = subprocess.Popen(
        [*KORCH, "status", exp, "--watch"],
        stdout=theirs,
        env={**os.environ, "TERM": "xterm", "COLUMNS": "400", "LINES": "60"},
    )
    os.close(theirs)
    try:
        screen = bytearray()
        wait_until(lambda: screen.extend(os.read(ours, 1 << 16)) or b"alive, in stage train" in screen)
        kill(finished.processes())
        wait_until(lambda: screen.extend(os.read(ours, 1 << 16)) or b"it was killed" in screen)
        assert watcher.wait(timeout=180) == 0
    finally:
        watcher.kill()
        os.close(ours)
    assert status(exp)["state"] == "dead"

    finished.inject(reading=0.3)
    finished.run(num_readers=4)
    assert finished.tensors() == reference.tensors() and status(exp)["state"] == "finished"
    accounts = list(read_records(exp / "iterations.jsonl"))
    assert steps_of(exp) == WHOLE == [each["iteration"] + 1 for each in accounts]
    assert [len(list(same)) for _, same in groupby(each["run"] for each in accounts)] == [8, 1, 3]
    assert "of the time since iteration 9" in status(exp)["verdict"]


def test_each_stage_before_the_end(project, status):
    (project.exp / "stamps").mkdir(parents=True)
    assert [status(project.exp)[key] for key in ("stage", "time_shares", "cause")] == ["data", {}, "unknown"]
    for options, stage, iteration in (
        ({"target": "features"}, "egs", 0),
        ({"exit_stage": 0, "target": "train"}, "train", 0),
        ({"exit_stage": 3, "wer_every": 1}, "train", 3),
        ({"target": "combine"}, "decode", 12),
    ):
        project.run_here(**options)
        found = status(project.exp)
        assert [found[key] for key in ("state", "stage", "iteration")] == ["stopped", stage, iteration]
    assert found["dev"]["iteration"] == 3 and f"{found['dev']['wer']:.2f}% after 3" in found["shown"]


def test_a_card_that_waits_for_its_host_is_nowhere_shown_as_busy(tmp_path, status):
    experiment = fabricate(tmp_path / "exp", slots=1, pieces=35, busy=0.33)
    found = status(experiment.root)
    assert found["time_shares"]["compute"] > 0.9 and found["gpu_busy"] == pytest.approx(0.31, abs=0.01)
    assert (found["cause"], found["advice"]) == ("gpu_underused", {"jobs_per_gpu": "auto"})
    for shown in (found["shown"], render_report(look_at(experiment.root)).partition("<main>")[2]):
        assert "host-bound steps" in shown and not re.search(r"[ >]9\d(\.\d)?%", shown)


def test_iterations_whose_records_are_lost_are_estimated_from_their_jobs(tmp_path, status):
    exp = fabricate(tmp_path / "exp", pieces=70).root
    exact = status(exp)
    (exp / "iterations.jsonl").unlink()
    found, shares = status(exp), exact["time_shares"]
    assert found["estimated"] and (found["cause"], found["advice"]) == (exact["cause"], exact["advice"])
    # The fourth GPU left no trace of the first iterations, which had three jobs.
    in_jobs = shares["compute"] + shares["input"] + shares["save"]
    assert found["time_shares"] == pytest.approx(
        {**shares, "compute": in_jobs, "input": 0, "save": 0}, abs=0.01
    )
    assert found["objective"] == pytest.approx(exact["objective"])


def test_the_time_left_is_near_what_the_rest_then_takes(tmp_path):
    half, whole = (look_at(fabricate(tmp_path / str(done), pieces=140, done=done).root) for done in (0.5, 1))
    assert half.seconds_left == pytest.approx(whole.usage.wall_seconds - half.usage.wall_seconds, rel=0.05)


def test_a_run_on_another_host_is_judged_by_its_pulse(finished, status):
    stamps = finished.exp / "stamps"
    for step in ("train.last", "report.all"):
        (stamps / f"{step}.done").unlink()
    orders = json.loads((stamps / "orders.json").read_text())
    (stamps / "orders.json").write_text(json.dumps({**orders, "enrolment": {"family": "korch-1"}}))
    (stamps / "owner").write_text("process 7 on login-2.example since 2020-01-01 00:00:00")
    wait_until(lambda: look_at(finished.exp).verdict.cause == "slot_wait")
    found = status(finished.exp)
    assert (found["state"], found["reason"]) == ("alive", None) and "for the queue" in found["verdict"]
    os.utime(stamps / "owner", (0, time.time() - 600))
    found = status(finished.exp)
    assert found["state"] == "dead" and "login-2.example" in found["reason"] and "0:10:" in found["reason"]
    (stamps / "train.last.error").write_text("every job of iteration 3 diverged")
    assert "dead, in stage train\nevery job of iteration 3 diverged" in status(finished.exp)["shown"]


def test_several_experiments_are_compared(finished, reference, status):
    finished.run_here(beam=9)
    found = status(reference.exp, finished.exp)
    assert found["differing_options"] == ["beam"] and len(found["experiments"]) == 2
    rows = [line.split() for line in found["shown"].splitlines()]
    assert ["beam", "16.0", "9.0"] in rows and ["state", "finished", "finished"] in rows


def test_events_grow_in_one_file_until_the_past_changes(tmp_path):
    experiment = fabricate(tmp_path, pieces=35)
    log, names = EventLog(experiment), []
    for reached in (10, 15, 7):
        shutil.rmtree(experiment.models)
        experiment.models.mkdir()
        (experiment.models / f"{reached}.safetensors").touch()
        log.update(look_at(tmp_path))
        assert steps_of(tmp_path) == steps_of(tmp_path, "time_shares/input") == list(range(1, reached + 1))
        assert steps_of(tmp_path, "dev/wer") == list(range(5, reached + 1, 5))
        names += os.listdir(tmp_path / "tensorboard")
    assert names[0] == names[1] < names[2]


def test_torn_and_missing_files_cost_only_what_they_held(finished, status):
    for name in ("iterations.jsonl", "config.yaml", "environment.json", "decode_dev/scores.json"):
        os.truncate(finished.exp / name, (finished.exp / name).stat().st_size // 3)
    shutil.rmtree(finished.exp / "train")
    found = status(finished.exp)
    assert (found["iteration"], list(found["wer"]), found["estimated"]) == (12, ["test"], True)


def test_the_verdict_is_about_the_latest_run(tmp_path, status):
    experiment = fabricate(tmp_path / "exp", slots=1, pieces=35)
    accounts = list(read_records(experiment.iterations))
    for account in accounts[:15]:
        account["slots"][0]["seconds"]["input"] += 1000

    def verdict(resumed_at):
        write_records(
            experiment.iterations, [{**a, "run": 1 + (a["iteration"] >= resumed_at)} for a in accounts]
        )
        return status(experiment.root)["verdict"]

    assert re.match(r"Healthy: the GPUs compute \d+% of the time since iteration 15\.", verdict(15))
    assert re.match(r"Slots wait for input \d+% of the time:", verdict(19))  # one iteration shows too little


def test_a_checkpoint_that_is_ahead_of_its_record_makes_no_run_an_estimate(tmp_path):
    experiment = fabricate(tmp_path, slots=1, pieces=35)
    write_records(experiment.iterations, list(read_records(experiment.iterations))[:-1])
    found = look_at(tmp_path)
    assert len(found.accounts) == 20 and found.verdict.text.startswith("Healthy: the GPUs compute")


def test_time_is_left_while_an_earlier_stage_is_redone_in_the_midst_of_training(tmp_path):
    experiment = fabricate(tmp_path, pieces=35, done=0.5)
    left = [Status(experiment, RunState("alive", stage)).seconds_left for stage in ("train", "features")]
    assert left[0] == left[1] > 0


def test_a_run_that_stopped_early_says_so_and_names_the_checkpoint_that_is_kept(tmp_path, status):
    experiment = fabricate(tmp_path / "exp", pieces=35, done=0.75)
    experiment.config.write_text("early_stopping: 5")
    experiment.final.touch()
    measured = list(read_records(experiment.evaluations))
    tied = [
        {**e, "wer": 0.0, "errors": 0, "objective": o} for e, o in zip(measured, (-3, -1, -2), strict=True)
    ]
    write_records(experiment.evaluations, tied)
    found = status(experiment.root)
    assert "15 of 20" in found["shown"] and "stopped early" in found["shown"]
    assert (found["best_dev"]["iteration"], found["seconds_left"]) == (10, 0)


@pytest.mark.parametrize("config", ["objective: lfm", "num_jobs_final:", "num_jobs_initial: many", ""])
def test_spoilt_options_do_not_end_the_command(tmp_path, status, config):
    experiment = fabricate(tmp_path / "exp", pieces=35)
    experiment.config.write_text(config)
    assert status(experiment.root)["cause"] == "unfilled_wave"


def test_the_users_text_does_not_steer_the_terminal(tmp_path, status):
    exp = tmp_path / "[red]a\x1b[2J\udcff"
    (exp / "stamps").mkdir(parents=True)
    (exp / "stamps/data.all.error").write_text("the word \x1b]0;title\x07 has no pronunciation")
    assert "[red]a?[2J?: dead, in stage data\nthe word ?]0;title? has" in status(exp)["shown"]
    assert "[red]a?[2J?" in status(exp, exp)["shown"]


def test_a_watch_for_programs_gives_a_line_for_each_look_until_the_run_ends(tmp_path, capsys, monkeypatch):
    (tmp_path / "stamps").mkdir()
    owner = tmp_path / "stamps/owner"
    owner.write_text("process 7 on login-2.example since 2020-01-01 00:00:00")
    monkeypatch.setattr("orchestrator.cli.status.time.sleep", lambda _: owner.unlink(missing_ok=True))
    assert main([str(tmp_path), "--watch", "--json"]) == 0
    assert [json.loads(line)["state"] for line in capsys.readouterr().out.splitlines()] == [
        "alive",
        "stopped",
    ]


def test_a_run_ends_with_its_verdict_even_if_the_page_cannot_be_written(tmp_path, capsys):
    experiment = fabricate(tmp_path, slots=1, pieces=35)
    experiment.report.mkdir()
    with Publisher(experiment, Step("report.all", "report", list), trains=True):
        pass
    verdict, warning = capsys.readouterr().err.splitlines()
    assert verdict.startswith("korch: Healthy") and "the report cannot be refreshed" in warning


def test_what_is_no_experiment_is_refused(reference):
    with pytest.raises(KorchError, match=r"exp is not a korch experiment. Did you mean .*exp/tiny\?"):
        main([str(reference.exp.parent)])
    with pytest.raises(KorchError, match="absent does not exist"):
        main([str(reference.exp), "absent"])
