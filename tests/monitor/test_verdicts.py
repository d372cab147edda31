"""Each situation is produced by real processes. Its cause is far larger than what a loaded machine adds."""

import os
import re

import pytest

from orchestrator.monitor.run_state import look_at
from orchestrator.slots.cpus import usable_cores
from tests.monitor import paced_run
from tests.needs import require
from tests.slots.processes import Launcher
from tests.slots.standin import GIB, Card, StandIn
from tests.waiting import wait_until


@pytest.fixture
def train(tmp_path):
    """Gives the status, having checked that the causes add up to the time on a separate clock."""
    require(usable_cores() >= 2, "needs two cores, for two slots")

    def run(**arguments):
        seconds = paced_run.run(tmp_path / "exp", **arguments)
        status = look_at(tmp_path / "exp").as_json()
        assert sum(status["time_shares"].values()) == pytest.approx(1)
        assert sum(status["slot_seconds"].values()) == pytest.approx(seconds * len(status["slots"]), rel=0.02)
        assert status["wall_seconds"] == pytest.approx(seconds, rel=0.02)
        assert len(re.findall(r"\.(?: |$)", status["verdict"])) <= 2 and "%" in status["verdict"]
        return status

    return run


def share(status, *causes):
    shares = status["time_shares"]
    return sum(shares[cause] for cause in causes) / (1 - shares["startup"])


def test_a_healthy_run_is_called_healthy(train):
    status = train(pace={"compute": 2.5}, frames=6000)
    assert status["cause"] == "healthy" and status["verdict"].startswith("Healthy: slots compute")
    assert status["slot_seconds"]["compute"] == pytest.approx(6 * 2.5, rel=0.05)


def test_a_slow_reader(train):
    status = train(pace={"compute": 0.2, "read": 1.2}, frames=6000)
    assert status["cause"] == "input" and share(status, "input") > 0.5
    assert status["verdict"].startswith(
        f"Slots wait for input {status['time_shares']['input']:.0%} of the time"
    )
    assert f"Set num_readers={status['advice']['num_readers']}" in status["verdict"]


def test_three_jobs_on_two_slots(train):
    status = train(pace={"compute": 1}, frames=9000, num_jobs_initial=3, num_jobs_final=3)
    assert status["cause"] == "unfilled_wave" and 0.15 < share(status, "unfilled_wave") < 0.3
    assert "3 jobs cannot be split evenly among 2 slots" in status["verdict"]
    assert status["advice"] == {"num_jobs_initial": 4, "num_jobs_final": 4}


def test_more_slots_than_jobs(train):
    status = train(pace={"compute": 0.7}, frames=2000, num_jobs_initial=1, num_jobs_final=1)
    assert status["cause"] == "unfilled_wave" and "1 job cannot fill 2 slots" in status["verdict"]


def test_iterations_so_short_that_merging_dominates(train):
    status = train(pace={"compute": 0.002}, frames=20_000, megabytes=20)
    assert status["cause"] == "merge" and share(status, "merge", "save") > 0.5
    assert status["advice"] == {"samples_per_iter": 10_000}  # all the data, for two jobs


def test_one_slow_slot(train):
    status = train(pace={"compute": 0.3, "slow_by": 4}, frames=24_000)
    slowest = min(status["slots"], key=lambda slot: slot["frames_per_second"])
    factor = re.search(rf"{slowest['name']} takes (\S+) times as long", status["verdict"])
    assert status["cause"] == "slow_slot" and float(factor[1]) == pytest.approx(4, rel=0.15)


def test_oversubscribed_cores(train):
    core = min(os.sched_getaffinity(0))
    with paced_run.hogs([core] * 3):
        status = train(pace={"spin": 0.12, "core": core}, frames=4000)
    assert status["cause"] == "core_wait" and "oversubscribed" in status["verdict"]
    assert 0.5 * 4 * 0.12 < status["slot_seconds"]["compute"] < status["slot_seconds"]["core_wait"]


def test_a_gpu_held_by_another_process(train, tmp_path):
    gpus = StandIn(tmp_path, [Card(), Card(processes=[4242])])
    status = train(environment=gpus.environment(), gpus=2, pace={"compute": 0.8}, frames=4000)
    assert status["cause"] == "slot_wait" and status["time_shares"]["slot_wait"] > 0.4
    assert "GPU 1 is held by another program (pid 4242)" in status["verdict"]


def test_gpus_that_jobs_hardly_use_are_sampled_and_named(train, tmp_path):
    gpus = StandIn(tmp_path, [Card(used=GIB // 2)])
    status = train(environment=gpus.environment(), gpus=1, pace={"compute": 1.2}, frames=4000)
    (slot,) = status["slots"]
    assert (slot["device"], slot["gpu_utilisation"], slot["gpu_memory"]) == (gpus.uuids[0], 0, GIB // 2)
    assert status["cause"] == "gpu_underused" and status["advice"] == {"jobs_per_gpu": "auto"}


def test_jobs_that_share_a_gpu_share_its_seconds(train, tmp_path):
    environment = StandIn(tmp_path, 1).environment()
    status = train(environment=environment, gpus=1, jobs_per_gpu=2, pace={"compute": 1.5}, frames=4000)
    assert status["slot_seconds"]["compute"] == pytest.approx(2 * 1.5, rel=0.4)  # and not 4 * 1.5


def test_a_run_that_has_no_gpu_yet_says_who_has_it(tmp_path):
    gpus, exp = StandIn(tmp_path, [Card(processes=[4242])]), tmp_path / "exp"
    launcher = Launcher(tmp_path, gpus.environment())
    try:
        run = launcher.start(paced_run.command(exp, gpus=1, pace={}, frames=2000), cwd=paced_run.ROOT)
        wait_until(lambda: (exp / "stamps").exists() and look_at(exp).verdict.cause == "slot_wait")
        status = look_at(exp).as_json()
        assert (status["state"], status["iteration"], status["time_shares"]["slot_wait"]) == ("alive", 0, 1)
        assert re.match(
            r"The run has waited .* GPU 0 is held by another program \(pid 4242\)", status["verdict"]
        )
        assert status["slots"][0]["doing"] == "waiting for a GPU or the queue"
        gpus.change(0, processes=[])
        assert run.wait(timeout=180) == 0
    finally:
        launcher.close()
    assert look_at(exp).usage.seconds["slot_wait"] >= 2 and "pid 4242" in look_at(exp).verdict.text
