import fcntl
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from orchestrator.errors import KorchError
from orchestrator.slots import spare
from tests.monitor.paced_run import hogs
from tests.slots.processes import TOY_WORKER, is_alive, words_in
from tests.waiting import wait_until

OWNER = """
import sys, time
from pathlib import Path
from orchestrator.slots import spare
worker = spare.SpareWorker(sys.argv[1:], Path("worker.log"), 600)
worker.begin({"touch": "pid", "seconds": 3600}, Path("job.log"))
time.sleep(3600)
"""


@pytest.fixture
def hire(tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_STATE", str(tmp_path))
    hired = []

    def hire(hang_timeout=600):
        hired.append(spare.SpareWorker(TOY_WORKER, tmp_path / "worker.log", hang_timeout))
        return hired[-1]

    yield hire
    for worker in hired:
        worker.close()


def test_it_comes_behind_the_slots_for_the_cores_and_first_for_the_oom_killer(hire):
    pid = hire()._process.pid
    assert os.getpriority(os.PRIO_PROCESS, pid) == min(19, os.getpriority(os.PRIO_PROCESS, 0) + 5)
    assert Path(f"/proc/{pid}/oom_score_adj").read_text() == "1000\n"


def test_on_busy_cores_it_gets_time_from_each_in_turn(tmp_path):
    allowed = os.sched_getaffinity(0)
    cores, visited = sorted(allowed)[:2], set()
    os.sched_setaffinity(0, cores)
    worker = spare.SpareWorker(["sh", "-c", "while :; do :; done"], tmp_path / "worker.log", 600)

    def has_been_on_each():
        visited.add(tuple(os.sched_getaffinity(worker._process.pid)))
        return visited >= {(core,) for core in cores}

    try:
        with hogs(cores):
            wait_until(lambda: has_been_on_each() and worker.cpu_seconds() > 0.1)
    finally:
        worker.close()
        os.sched_setaffinity(0, allowed)


def test_it_sees_no_gpu_holds_no_lock_and_is_not_waited_for(hire, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-0")
    with (tmp_path / "gpu.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.set_inheritable(lock.fileno(), True)
        worker = hire()
    worker.begin({"touch": str(tmp_path / "pid"), "until": str(tmp_path / "go")}, tmp_path / "job.log")
    pid = int(words_in(tmp_path / "pid")[0])
    with (tmp_path / "gpu.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert worker.result() is None
    (tmp_path / "go").touch()
    assert wait_until(worker.result)["visible"] == ""
    worker.close()
    wait_until(lambda: not is_alive(pid))


@pytest.mark.parametrize(
    ("fault", "message"), [("kill", "died"), ("bug", "ZeroDivision"), ("hang", "no progress")]
)
def test_a_fault_is_named(hire, tmp_path, fault, message):
    worker = hire(hang_timeout=0.5 if fault == "hang" else 600)
    worker.begin({"name": "job", "faults": [fault]}, tmp_path / "job.log")
    with pytest.raises(KorchError, match=message):
        while worker.result() is None:
            time.sleep(0.01)


def test_it_dies_with_its_owner(tmp_path):
    owner = subprocess.Popen([sys.executable, "-c", OWNER, *TOY_WORKER], cwd=tmp_path)
    try:
        pid = int(words_in(tmp_path / "pid")[0])
    finally:
        owner.kill()
        owner.wait()
    wait_until(lambda: not is_alive(pid))
