"""A pool whose workers come through a real scheduler. The workers are toys."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from orchestrator.cluster.allocation import AllocationSlots, reaches_other_hosts
from orchestrator.cluster.job import Tail
from orchestrator.cluster.queue import Queue
from orchestrator.cluster.workers import QueueSlots
from orchestrator.experiment.lock import Ownership
from orchestrator.experiment.paths import Experiment
from orchestrator.slots.inventory import UnusableGpusError
from orchestrator.slots.local import LocalSlots
from orchestrator.slots.pool import Job, Pool, SlotRequest
from tests.cluster.throwaway import WITH_CLUSTER, throwaway
from tests.waiting import wait_until

TOY = [sys.executable, str(Path(__file__).parent.parent / "slots/toy_worker.py")]
RELAY = [sys.executable, "-P", "-m", "orchestrator.cluster.relay"]


@pytest.fixture
def experiment(tmp_path, monkeypatch):
    for name, value in {"TOY_STATE": tmp_path, "KORCH_LOCK_DIR": tmp_path / "locks", "KORCH_RUN": ""}.items():
        monkeypatch.setenv(name, str(value))
    owned = Experiment(tmp_path / "exp")
    with Ownership(owned).own():
        yield owned


@contextmanager
def queue_pool(experiment, site, workers, relay=RELAY, **settings):
    request = SlotRequest(None, workers, "no", max_jobs=workers, **settings)
    queue, command = Queue(site, "korch-test"), [*relay, str(experiment.root)]
    source = QueueSlots(request, queue, command, TOY, mail=experiment.mail, logs=experiment.queue_logs)
    with Pool(TOY, request, experiment.logs, source) as pool:
        yield pool


def jobs(experiment, *payloads):
    return [Job(payload, experiment.logs / f"job.{index}.log") for index, payload in enumerate(payloads)]


def test_a_worker_in_the_queue_that_crashes_or_hangs_is_replaced(slurm, experiment, tmp_path):
    with queue_pool(experiment, slurm.site(), 2, hang_timeout=5) as pool:
        met = list(pool.run(jobs(experiment, *[{"meet": ["both", 2]}] * 2)))
        assert {outcome.host for outcome in met} == {"localhost", "node1"}
        # The first job keeps the pool's own worker busy, so the second's faults all fall in the queue.
        done = str(tmp_path / "done")
        faulty = {"name": "faulty", "faults": ["kill", "hang"], "touch": done}
        outcomes = {outcome.index: outcome for outcome in pool.run(jobs(experiment, {"until": done}, faulty))}
    assert outcomes[1].attempts == 3 and outcomes[1].host != "localhost"
    assert "in commit" in (experiment.queue_logs / "worker1.try2.log").read_text()
    wait_until(lambda: not slurm.jobs())
    assert not experiment.mail.exists()


def test_jobs_go_on_when_no_worker_can_be_had(slurm, experiment, capsys):
    with queue_pool(experiment, slurm.site(cpu_jobs="--partition=closed"), 3) as pool:
        assert len(list(pool.run(jobs(experiment, {}, {}, {})))) == 3
    assert capsys.readouterr().err.count("invalid partition specified: closed") == 1

    said = []
    with queue_pool(experiment, slurm.site(), 2, relay=["/no/such/python"]) as pool:

        def has_given_up():
            list(pool.run(jobs(experiment, {}, {})))
            said.append(capsys.readouterr().err)
            return "going on without worker1" in said[-1]

        wait_until(has_given_up)
    assert "/no/such/python" in said[-1] and "".join(said).count("submitting worker1 again") == 2


def test_a_step_whose_own_gpu_is_unusable_goes_on_while_any_slot_is_left(slurm, experiment, monkeypatch):
    def refuse(source, wanted):
        raise UnusableGpusError("the driver is too old")

    monkeypatch.setattr(LocalSlots, "acquire", refuse)
    with queue_pool(experiment, slurm.site(), 2) as pool:
        assert [outcome.host for outcome in pool.run(jobs(experiment, {}))] == ["node1"]
    with queue_pool(experiment, slurm.site(), 1) as pool, pytest.raises(UnusableGpusError, match="too old"):
        list(pool.run(jobs(experiment, {})))


def test_a_worker_on_another_host_leaves_when_its_driver_falls_silent(tmp_path):
    experiment = Experiment(tmp_path)
    mailbox = experiment.mail / "0"
    mailbox.mkdir(parents=True)
    for name in ("to-worker", "to-pool"):
        (mailbox / name).touch()
    owner, name = experiment.stamps / "owner", "process 1 on another-host since today"
    owner.write_text(name)
    impatient = (
        "import sys; from orchestrator.cluster import relay\n"
        "from orchestrator.experiment import lock\n"
        "lock._PULSE_SECONDS, lock._SILENCE_SECONDS = 0.1, 3\n"
        "sys.exit(relay.main(*sys.argv[1:]))"
    )
    command = [sys.executable, "-c", impatient, tmp_path, mailbox, *TOY]
    with subprocess.Popen(command, env={**os.environ, "KORCH_RUN": name}) as relay:
        try:
            wait_until(lambda: owner.touch() or "ready" in (mailbox / "to-pool").read_text())
            for _ in range(20):
                owner.touch()
                with pytest.raises(subprocess.TimeoutExpired):
                    relay.wait(0.2)
            assert relay.wait(120) == 130
        finally:
            relay.kill()


def test_the_driver_shows_a_pulse(experiment):
    owner = experiment.stamps / "owner"
    first = owner.stat().st_mtime_ns
    wait_until(lambda: owner.stat().st_mtime_ns != first)


def test_from_the_shell_of_salloc_workers_reach_every_node(slurm, experiment, monkeypatch):
    assert not reaches_other_hosts()
    shell = ["salloc", "--nodes=2", "--cpus-per-task=2", "sh", "-c", "env | grep ^SLURM_; echo; cat"]
    with subprocess.Popen(shell, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as salloc:
        for line in iter(lambda: salloc.stdout.readline().strip(), ""):
            monkeypatch.setenv(*line.split("=", 1))
        assert reaches_other_hosts()
        request = SlotRequest(None, 8, max_jobs=8)
        with Pool(TOY, request, experiment.logs, AllocationSlots(request)) as pool:
            outcomes = list(pool.run(jobs(experiment, *[{"meet": ["all", 4]}] * 4)))
            assert sorted(outcome.host for outcome in outcomes) == ["node1", "node1", "node2", "node2"]
            (again,) = pool.run(jobs(experiment, {"name": "crash", "faults": ["kill"]}))
            assert again.attempts == 2
        wait_until(lambda: not slurm.do("squeue", "--steps", "--noheader"))


def test_a_step_gets_all_gpus_of_its_node_however_the_job_asked_for_them(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUS_PER_NODE", "2")
    program = (
        "from subprocess import run; from orchestrator.cluster.allocation import allocated, step_on\n"
        "for node, gpus in sorted(allocated()[1].items()):\n"
        "    run([*step_on(node, gpus), 'sh', '-c', 'echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES'])"
    )
    requests = ["--gpus=4", "--ntasks=4 --gpus-per-task=1", "--gpus=4 --ntasks-per-gpu=1", "-N2 --gres=gpu:2"]
    with throwaway("slurm", monkeypatch) as slurm:
        for request in requests:
            shown = slurm.do("salloc", "--quiet", *request.split(), sys.executable, "-c", program)
            assert shown.splitlines() == ["node1 0,1", "node2 0,1"], request


def test_only_whole_lines_that_have_arrived_are_read(tmp_path):
    path = tmp_path / "file"
    tail = Tail(path)
    path.write_bytes(b"one\nt\0\0\0three\n")
    assert tail.read() == b"one\n"
    path.write_bytes(b"one\ntwo\nthree\nfo")
    assert (tail.read(), tail.read()) == (b"two\nthree\n", b"")


def test_with_cluster_has_only_loopback_and_leaves_nothing(slurm):
    script = "ls /proc/sys/net/ipv4/conf; echo $CLUSTER_DIR; readlink /proc/self/ns/pid; exit 7"
    done = subprocess.run([WITH_CLUSTER, "slurm", "sh", "-c", script], capture_output=True, text=True)
    *interfaces, directory, namespace = done.stdout.split()
    assert (done.returncode, interfaces) == (7, ["all", "default", "lo"])
    assert not os.path.exists(directory)
    links = (os.path.realpath(path) for path in Path("/proc").glob("[0-9]*/ns/pid"))
    assert not any(link.endswith(namespace) for link in links)
