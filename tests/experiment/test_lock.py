"""Runs on two hosts. Neither sees the other's locks, or else it sees those of a dead one for ever."""

import fcntl
import os
import signal
import subprocess
import sys

import pytest

from orchestrator.errors import KorchError
from orchestrator.experiment import lock
from orchestrator.experiment.paths import Experiment

ELSEWHERE = """
import pathlib, socket, sys
from orchestrator.experiment import lock, paths
socket.gethostname, lock._PULSE_SECONDS = lambda: "login-2", 0.05
with lock.Ownership(paths.Experiment(pathlib.Path(sys.argv[1]))).own():
    print(flush=True)
    input()
"""


@pytest.fixture
def other_run(tmp_path, monkeypatch):
    monkeypatch.setenv("KORCH_RUN", "")
    monkeypatch.setattr(lock, "_PULSE_SECONDS", 0.05)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", ELSEWHERE, tmp_path], text=True, **pipes) as process:
        process.stdout.readline()
        yield process
        process.kill()


def test_a_live_run_on_another_host_is_not_taken_over(tmp_path, other_run):
    with (
        pytest.raises(KorchError, match=r"live run .* on login-2"),
        lock.Ownership(Experiment(tmp_path)).own(),
    ):
        pass
    assert "login-2" in (tmp_path / "stamps/owner").read_text() and other_run.poll() is None


def test_a_silent_one_is_though_its_locks_stay_and_it_ends_if_it_wakes(tmp_path, other_run):
    other_run.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, other_run.pid, os.WSTOPPED)
    os.utime(tmp_path / "stamps/owner", (0, 0))
    with (tmp_path / "stamps/jobs.login-2.lock").open("a") as job:
        fcntl.flock(job, fcntl.LOCK_SH)
        with lock.Ownership(Experiment(tmp_path)).own():
            other_run.send_signal(signal.SIGCONT)
            assert other_run.wait() == 1 and "was taken over" in other_run.stderr.read()
            assert str(os.getpid()) in (tmp_path / "stamps/owner").read_text()
