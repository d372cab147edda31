"""The pool on stand-in GPUs."""

import itertools
import json
import os
import signal
import sys
from pathlib import Path

import pytest

from tests.slots.processes import PATIENCE, TOY_WORKER, is_alive, words_in
from tests.slots.standin import EXCLUSIVE, GIB, LOST, NO_LIBRARY, PROHIBITED, VERSION_MISMATCH, Card
from tests.waiting import wait_until


class Run:
    def __init__(self, box, variables=None, **request):
        script = Path(__file__).with_name("toy_run.py")
        self.process = box.start([sys.executable, script, json.dumps(request)], **(variables or {}))
        self.said = self.process.said

    def submit(self, *payloads):
        print(json.dumps(payloads), file=self.process.stdin, flush=True)

    def outcomes(self):
        line = self.process.stdout.readline()
        assert line, self.said()
        return json.loads(line)

    def iterate(self, *payloads):
        self.submit(*payloads)
        return self.outcomes()

    def together(self, name, count, **payload):
        """Jobs that can end only if all of them run at once."""
        return self.iterate(*[{"meet": [name, count], **payload}] * count)

    def end(self, status=0):
        self.process.communicate(timeout=PATIENCE)
        assert self.process.returncode == status, self.said()
        assert "Traceback" not in self.said()
        return self.said()


def devices(outcomes):
    return sorted(outcome["device"] for outcome in outcomes)


def ramp(run, trouble=lambda iteration, job: {}):
    model, history = 0.0, []
    for jobs in range(3, 19):
        outcomes = run.iterate(
            *({"model": model, "piece": jobs * n, **trouble(jobs, n)} for n in range(jobs))
        )
        assert [outcome["index"] for outcome in outcomes] == list(range(jobs))
        model = sum(outcome["value"] for outcome in outcomes) / jobs
        history += outcomes
    return model, history


def expected_model():
    model = 0.0
    for jobs in range(3, 19):
        model = sum(model * 0.5 + (jobs * n) ** 0.5 for n in range(jobs)) / jobs
    return model


def test_a_ramp_from_3_to_18_runs_on_2_slots(host):
    box = host(3)
    run = Run(box, gpus=2)
    run.together("both", 2)
    model, history = ramp(run)
    assert model == expected_model()
    assert set(devices(history)) == set(box.gpus.uuids[:2])
    assert len({outcome["pid"] for outcome in history}) == 2
    for slot in 0, 1:
        spans = sorted((outcome["start"], outcome["end"]) for outcome in history if outcome["slot"] == slot)
        assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(spans))
    assert run.end() == "korch: the slots are 2 GPUs (Stand-in 24GB)\n"
    assert not list(box.gpus.lock_dir.glob("*.notice"))


def test_a_ramp_survives_every_fault_with_the_same_model(host):
    box = host(2)
    faults = {5: ["kill"], 7: ["busy", "busy", "busy", "bug"], 14: ["lost"]}

    def trouble(iteration, job):
        memory = {"memory": 0.6} if iteration >= 10 else {}
        return {"name": iteration, "faults": faults.get(iteration), **memory} if job == 1 else memory

    run = Run(box, {"TOY_START_FAULTS": "busy exit"}, jobs_per_gpu=2)
    model, history = ramp(run, trouble)
    assert model == expected_model()
    assert {outcome["splits"] for outcome in history} == {1}
    assert len(set(devices(history[-18:]))) == 1
    for news in (
        "busy or unavailable",
        "signal 9",
        "now runs 1 job at a time",
        "it was lost (fell off the bus)",
    ):
        assert news in run.said()


def test_jobs_spread_over_cards_then_share_one_process_on_each(host):
    box = host([Card(mode=EXCLUSIVE)] * 4)
    run = Run(box, jobs_per_gpu=3)
    assert devices(run.together("wide", 4)) == box.gpus.uuids
    deep = run.together("deep", 12)
    assert devices(deep) == sorted(box.gpus.uuids * 3)
    assert len({outcome["pid"] for outcome in deep}) == 4
    assert len({(outcome["pid"], outcome["thread"]) for outcome in deep}) == 12
    assert all(outcome["visible"] == outcome["device"] for outcome in deep)


def test_a_job_is_not_blamed_for_its_neighbours_crashes(host):
    run = Run(host(1), jobs_per_gpu=2)
    outcomes = run.iterate({"name": "a", "faults": ["kill"] * 2}, {"name": "b", "seconds": 0.3})
    assert outcomes[0]["attempts"] == 3
    assert outcomes[1]["attempts"] <= 2


def test_out_of_memory_lowers_sharing_then_splits_minibatches(host):
    run = Run(host(1), jobs_per_gpu=3)
    run.together("fits", 3, memory=0.3)
    assert [outcome["splits"] for outcome in run.iterate(*[{"memory": 3}] * 3)] == [4, 4, 4]
    assert [(outcome["splits"], outcome["attempts"]) for outcome in run.iterate({"memory": 3})] == [(4, 1)]
    steps = ["runs 2 jobs at a time", "runs 1 job at a time", "in 2 parts", "in 4 parts"]
    assert all(step in line for step, line in zip(steps, run.said().splitlines()[1:], strict=True))
    run.submit({"memory": 1000})
    assert "does not fit in the memory of GPU 0, even alone and with its minibatches in 64" in run.end(1)


def test_auto_shares_while_it_pays_and_memory_lasts(host):
    run = Run(host([Card(total=10 * GIB, used=GIB)]), jobs_per_gpu="auto")
    run.iterate(*[{"seconds": 0.02, "report": {"work": 1, "peak_memory": 4 * GIB}}] * 4)
    # Far more work in each shared job, so that the verdict does not depend on this machine's load.
    for number in range(6):
        run.together(f"pair{number}", 2, seconds=0.1, report={"work": 1e6, "peak_memory": 8 * GIB})
    assert "GPU 0 runs 2 jobs at a time; another job of 4.0 GiB would not fit in 10.0 GiB" in run.end()


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"error": LOST}, "GPU is lost"), ({"ecc_errors": 7}, "2 new uncorrected memory errors")],
)
def test_a_job_moves_off_a_card_that_fails_under_it(host, tmp_path, change, reason):
    box = host([Card(ecc_errors=5)] * 2)
    run = Run(box, gpus=1)
    run.submit({"touch": "started", "until": "go"})
    pid, first = words_in(tmp_path / "started")
    box.gpus.change(0, **change)
    wait_until(lambda: not is_alive(pid))
    (tmp_path / "go").touch()
    assert [first, *devices(run.outcomes())] == box.gpus.uuids
    assert reason in run.end()


def test_losing_the_last_card_is_an_error(host):
    run = Run(host(1))
    run.submit({"name": "a", "faults": ["lost"]})
    assert "no GPU can be used:\n  GPU 0" in run.end(1)


def test_a_card_that_stays_busy_is_given_up(host):
    run = Run(host(1), {"TOY_START_FAULTS": "busy " * 99}, busy_timeout=0.3)
    run.submit({})
    assert "it stayed busy or unavailable for 0.3 s" in run.end(1)


def test_a_card_whose_workers_never_start_is_left_out(host):
    box = host(2)
    run = Run(box, {"TOY_START_FAULTS": "exit " * 99, "TOY_SICK_DEVICE": box.gpus.uuids[0]}, gpus=1)
    assert devices(run.iterate({})) == box.gpus.uuids[1:]
    assert "its worker failed to start 3 times" in run.end()


def test_a_card_on_which_cuda_does_not_start_costs_only_its_slot(host):
    box = host(2)
    run = Run(box, {"TOY_START_FAULTS": "unusable", "TOY_SICK_DEVICE": box.gpus.uuids[0]}, gpus=1)
    assert devices(run.iterate({})) == box.gpus.uuids[1:]
    assert "is left out: the driver is too old. Update it." in run.end()


@pytest.mark.parametrize("use_gpu", [None, "wait", "optional"])
def test_where_cuda_starts_on_no_card_only_optional_takes_the_cpu(host, use_gpu):
    run = Run(host(2), {"TOY_START_FAULTS": "unusable unusable"}, use_gpu=use_gpu)
    run.submit({})
    if use_gpu == "optional":
        assert devices(run.outcomes()) == ["cpu"]
    reasons = run.end(0 if use_gpu == "optional" else 1).partition("no GPU can be used:")[2]
    assert reasons.count("the driver is too old. Update it.") == 2


@pytest.mark.parametrize(
    ("cards", "init_error", "asked", "device", "message"),
    [
        (0, NO_LIBRARY, {"gpus": 2}, "cpu", "korch: no NVIDIA driver, so the slots are 1 CPU core\n"),
        (0, NO_LIBRARY, {"use_gpu": "yes"}, None, "use_gpu=yes needs a GPU: no NVIDIA driver"),
        (0, 0, {"use_gpu": "wait"}, None, "use_gpu=wait needs a GPU"),
        (1, VERSION_MISMATCH, {}, None, "the NVIDIA driver does not answer"),
        (1, VERSION_MISMATCH, {"use_gpu": "no"}, "cpu", "use_gpu=no, so the slots are"),
        ([Card(mode=PROHIBITED)], 0, {}, None, "its compute mode is 'prohibited'"),
        ([Card(mode=PROHIBITED)], 0, {"use_gpu": "optional"}, "cpu", "warning: going on without a GPU"),
        (
            [Card(processes=[4242])],
            0,
            {"use_gpu": "yes"},
            None,
            "GPU 0 is held by another program (pid 4242)",
        ),
        ([Card(processes=[4242])], 0, {"use_gpu": "optional"}, "cpu", "no GPU came free in 2 s"),
        (1, 0, {"gpus": 4}, "GPU", "gpu=4 is more than can be used here, so the slots are 1 GPU"),
    ],
)
def test_the_choice_between_gpu_cpu_and_error(host, cards, init_error, asked, device, message):
    run = Run(host(cards, init_error=init_error), **asked)
    run.submit({})
    if device:
        assert devices(run.outcomes())[0].startswith(device)
    assert message in run.end(0 if device else 1)


def test_a_run_starts_with_what_is_free_and_picks_up_more(host):
    box = host([Card(processes=[4242]), Card()])
    run = Run(box)
    assert set(devices(run.iterate({}, {}))) == {box.gpus.uuids[1]}
    box.gpus.change(0, processes=[])
    assert devices(run.together("both", 2)) == box.gpus.uuids


def test_two_runs_that_want_every_gpu_split_them(host, tmp_path):
    box = host(4)
    first = Run(box, label="exp/first")
    first.together("all", 4)
    second = Run(box, label="exp/second")
    second.submit(*[{"until": "go"}] * 4)
    wait_until(lambda: "waiting for GPU 3, which is held by" in second.said())
    assert "exp/first" in second.said()
    kept = {*devices(first.iterate(*[{"seconds": 0.1}] * 4))}
    wait_until(lambda: [len(gpu["holders"]) for gpu in box.overview()["gpus"]] == [1] * 4)
    holders = {gpu["uuid"]: gpu["holders"][0]["label"] for gpu in box.overview()["gpus"]}
    assert sorted(holders.values()) == ["exp/first"] * 2 + ["exp/second"] * 2
    assert {holders[uuid] for uuid in kept} == {"exp/first"}
    (tmp_path / "go").touch()
    assert {holders[uuid] for uuid in devices(second.outcomes())} == {"exp/second"}
    second.end()
    assert devices(first.together("again", 4)) == box.gpus.uuids


def test_a_run_gives_its_only_gpu_to_a_waiting_command_and_gets_it_back(host, tmp_path):
    box = host(1)
    run = Run(box)
    [before] = run.iterate({})
    command = box.korch("run", "--gpu", "1", "log", "touch", "ran")
    wait_until(lambda: run.iterate({}) and (tmp_path / "ran").exists())
    assert command.wait(PATIENCE) == 0
    assert run.iterate({})[0]["pid"] != before["pid"]
    assert "giving GPU 0 to a run that waits for it" in run.end()


@pytest.mark.parametrize(
    ("death", "suspended"), [(signal.SIGKILL, False), (signal.SIGKILL, True), (signal.SIGTERM, False)]
)
def test_no_worker_outlives_its_run(host, tmp_path, death, suspended):
    box = host(1)
    run = Run(box)
    run.submit({"touch": "started", "until": "never"})
    pid = int(words_in(tmp_path / "started")[0])
    if suspended:
        os.kill(pid, signal.SIGSTOP)
    run.process.send_signal(death)
    wait_until(lambda: not is_alive(pid))
    box.finish("run", "--gpu", "1", "log", "true")


def test_a_worker_exits_in_mid_job_when_its_input_ends(host, tmp_path):
    """All that a worker on another node learns of its pool's death."""
    worker = host(1).start(TOY_WORKER)
    job = {"id": 0, "lane": 0, "splits": 1, "log": "log", "payload": {"touch": "started", "until": "never"}}
    print(json.dumps({"korch": "job", "hang_timeout": 600, **job}), file=worker.stdin, flush=True)
    words_in(tmp_path / "started")
    worker.stdin.close()
    assert worker.wait(PATIENCE) == 0
