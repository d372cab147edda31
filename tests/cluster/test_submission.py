"""What the real schedulers can do to a step, and what the driver makes of it. The steps are shell lines."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from orchestrator.base import latency
from orchestrator.cluster.queue import Queue, Site
from orchestrator.cluster.scheduler import SchedulerError, State
from orchestrator.cluster.submission import Submission
from orchestrator.errors import KorchError
from orchestrator.experiment.paths import Experiment
from tests.waiting import wait_until

# Hangs the first time that it runs, and succeeds the second.
TWICE = "test -e {0} || {{ touch {0}; sleep 900; }}"


@pytest.fixture
def submit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(latency.VARIABLE, "1")

    def submit(cluster, name, command, request="", outputs=()):
        queue = Queue(cluster.site(cpu_jobs=request), "korch-test")
        return Submission(Experiment(Path("exp")), queue, name, command, list(outputs), gpu=False)

    return submit


def outcomes(*submissions):
    """True, or the error's text, for each. They are followed side by side, as the driver does."""
    found = {}

    def all_known():
        for each in set(submissions) - set(found):
            try:
                if each.is_done():
                    found[each] = True
            except KorchError as error:
                found[each] = str(error)
        return len(found) == len(submissions)

    wait_until(all_known)
    return [found[each] for each in submissions]


def started(submission, marker):
    wait_until(lambda: submission.is_done() or (Path(marker).exists() and submission.job.host))
    return submission.job.id


def test_slurm_interrupts_and_the_step_is_submitted_again(slurm, submit, capsys):
    late = submit(slurm, "late", TWICE.format("late"), "--time=10 --nodelist=node1")
    slurm.do("scontrol", "update", f"JobId={started(late, 'late')}", "EndTime=now+2")

    victim = submit(slurm, "victim", TWICE.format("victim"), "--nodelist=node2")
    started(victim, "victim")
    slurm.preempt("node2")
    assert outcomes(victim) == [True]

    stranded = submit(slurm, "stranded", TWICE.format("stranded"), "--nodelist=node2")
    started(stranded, "stranded")
    slurm.do("scontrol", "update", "NodeName=node2", "State=DOWN", "Reason=test")
    # Its slurmd may have reported back already, and a node that is up cannot be resumed.
    with suppress(SchedulerError):
        slurm.do("scontrol", "update", "NodeName=node2", "State=RESUME")
    assert outcomes(stranded, late) == [True, True]
    said = capsys.readouterr().err
    for words in ("reached its time limit", "was pre-empted", "lost its node"):
        assert f"{words}, so it is submitted again" in said


def test_a_request_that_slurm_accepts_and_can_never_run_is_withdrawn(slurm, submit):
    (message,) = outcomes(submit(slurm, "long", "true", "--time=5-0"))
    assert "can never start (Partition" in message and not slurm.jobs()


def test_gridengine_is_tried_again_for_as_long_as_that_gets_further(gridengine, submit, capsys):
    checkpoint = "mkdir -p exp/train; n=$(ls exp/train | wc -l); touch exp/train/$n.safetensors"
    advancing = submit(gridengine, "advancing", f"{checkpoint}; [ $n -ge 3 ] || sleep 900", "-l h_rt=0:0:2")
    assert outcomes(advancing) == [True]
    assert capsys.readouterr().err.count("reached its time limit, so it is submitted again") >= 3

    stuck = submit(gridengine, "stuck", "sleep 900", "-l h_rt=1")
    parked = submit(gridengine, "parked", "true", "-wd /no/such/folder")
    too_slow, in_error = outcomes(stuck, parked)
    assert "reached its time limit, and has got no further in 3 tries" in too_slow
    assert "was in state Eqw" in in_error and "/no/such/folder" in in_error
    wait_until(lambda: not gridengine.jobs())


def test_slurm_waits_for_what_can_still_run(slurm, submit, capsys):
    slurm.do("scontrol", "create", "PartitionName=short", "Nodes=ALL", "MaxTime=10")
    slurm.do("scontrol", "update", "NodeName=node[1-2]", "State=DRAIN", "Reason=test")
    for request in ("--gres=gpu:1", "--time=60 --partition=short,main"):
        slurm.scheduler.check(request.split())
    for request, cause in [
        ("--gres=gpu:3", "configuration is not available"),
        ("--time=5-0", r"can never start \(Partition"),
        ("--time=5-0 --partition=short,main", "(?s)partition short.*partition main.*can never start"),
    ]:
        with pytest.raises(SchedulerError, match=cause):
            slurm.scheduler.check(request.split())
    assert not slurm.jobs()

    steps = [
        submit(slurm, each, "true", f"--time=60 --partition={each}") for each in ("short,main", "main,short")
    ]
    wait_until(
        lambda: all(
            each.is_done() or "(None)" not in each.job.status != "waits in the queue" for each in steps
        )
    )
    Path(slurm.env["CLUSTER_DIR"], "break-prolog").touch()
    slurm.do("scontrol", "update", "NodeName=node[1-2]", "State=RESUME")
    assert outcomes(*steps) == [True, True]
    assert "as by a failed prolog, so it is submitted again" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("reason", "partitions", "state"),
    [
        ("QOSMinGRES", "gpu", State.STOPPED),
        ("QOSMinCpuNotSatisfied", "gpu", State.STOPPED),
        ("QOSMaxGRESPerUser", "gpu", State.WAITING),
        ("PartitionTimeLimit", "long,short", State.WAITING),
    ],
)
def test_a_job_on_another_cluster_is_followed_and_cancelled_there(
    tmp_path, monkeypatch, reason, partitions, state
):
    """Such jobs and reasons need an accounting database, so the programs answer as SLURM's did with one."""
    answers = {
        "sbatch": "7;far",
        "squeue": f"CLUSTER: far\n7|far|PENDING|{reason}|{partitions}||a.b",
        "scancel": "",
    }
    for program, answer in answers.items():
        only_there = (
            f'case " $* " in *" --clusters=far "*|*" -M far "*) echo "{answer}"; echo "$@" >$0.log;; esac'
        )
        (tmp_path / program).write_text(f"#!/bin/sh\n{only_there}\n")
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    site = Site("slurm", gpu_jobs="-M far")
    job_id = Queue(site, "b").submit("a", "", gpu=True)
    assert [(each.id, each.state) for each in Queue(site, "b").members()] == [(job_id, state)]
    assert Queue(site, "b").cancel() and (tmp_path / "scancel.log").read_text().split()[-1] == "7"


def test_gridengine_jobs_outlast_a_restart_of_the_master_and_a_users_defaults(gridengine, submit, capsys):
    cluster = Path(gridengine.env["CLUSTER_DIR"])
    (cluster / "queue").write_text(gridengine.do("qconf", "-sq", "all.q").replace("all.q", "other.q"))
    gridengine.do("qconf", "-Aq", str(cluster / "queue"))
    (cluster / "default/common/sge_qstat").write_text("-s r -q other.q\n")
    held = submit(gridengine, "held", "true", "-h -q all.q")
    step = submit(gridengine, "step", "touch step; until [ -e go ]; do sleep 0.1; done", "-q all.q")
    started(step, "step")
    assert gridengine.jobs().keys() == {"held.korch-test", "step.korch-test"}
    # The host is silent for a while, as it is until it reports to a master that has restarted.
    (cluster / "global").write_text(gridengine.do("qconf", "-sconf").replace("0:0:30", "0:0:5"))
    gridengine.do("qconf", "-Mconf", str(cluster / "global"))
    os.kill(gridengine.daemon("sge_execd"), signal.SIGSTOP)
    wait_until(lambda: "all.q" in gridengine.do("qstat", "-f", "-qs", "u", "-q", "*"))
    states = {entry.id: entry.state for entry in gridengine.scheduler.entries()}
    assert states == {held.job.id: State.WAITING, step.job.id: State.RUNNING}
    os.kill(gridengine.daemon("sge_execd"), signal.SIGCONT)
    Path("go").touch()
    assert outcomes(step) == [True] and "submitted again" not in capsys.readouterr().err


def test_a_gridengine_host_that_falls_silent_is_noticed(gridengine, submit, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("orchestrator.cluster.gridengine._UNREACHABLE_SECONDS", 1)
    stranded = submit(gridengine, "stranded", "touch stranded; sleep 900")
    first = started(stranded, "stranded")
    (tmp_path / "global").write_text(gridengine.do("qconf", "-sconf").replace("0:0:30", "0:0:5"))
    gridengine.do("qconf", "-Mconf", "global")
    os.kill(gridengine.daemon("sge_execd"), signal.SIGKILL)
    wait_until(lambda: stranded.is_done() or stranded.job.id != first)
    assert "lost its node, so it is submitted again" in capsys.readouterr().err
    assert {entry.id: entry.state for entry in gridengine.scheduler.entries()}[
        stranded.job.id
    ] == State.WAITING


def test_cancelled_failed_and_late_are_told_apart(cluster, submit, monkeypatch, capsys):
    cancelled = submit(cluster, "cancelled", "touch cancelled; sleep 900", "")
    # GridEngine would park a job that exits with 100.
    failed = submit(cluster, "failed", "echo in its own words; exit 100")
    absent = submit(cluster, "absent", "true", outputs=[Path("never")])
    cluster.scheduler.cancel([started(cancelled, "cancelled")])
    messages = outcomes(cancelled, failed, absent)
    assert {"slurm": "was cancelled", "gridengine": "it was deleted"}[cluster.name] in messages[0]
    assert "exited with code 100" in messages[1] and "in its own words" in capsys.readouterr().err
    assert "never was written, but has not appeared" in messages[2] and "--latency-wait" in messages[2]

    monkeypatch.setenv(latency.VARIABLE, "600")
    late = submit(cluster, "late", "true", outputs=[Path("late")])
    wait_until(lambda: late.is_done() or (late.job.host and not cluster.jobs()))
    assert not late.is_done()
    Path("late").touch()
    assert late.is_done()


def test_a_step_is_followed_while_the_queue_cannot_be_listed(slurm, submit, monkeypatch, capsys):
    step = submit(slurm, "step", "until [ -e go ]; do sleep 0.1; done")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "/nowhere")
        wait_until(lambda: step.is_done() or "cannot list the queue" in capsys.readouterr().err)
        Path("go").touch()
        assert outcomes(step) == [True]
