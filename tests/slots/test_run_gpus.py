"""`korch run` and `korch gpus` on stand-in GPUs, with real locks."""

import collections
import fcntl
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from tests.slots.processes import PATIENCE, Launcher, words_in
from tests.slots.standin import (
    EXCLUSIVE,
    GIB,
    INVALID,
    LOST,
    NO_LIBRARY,
    NO_PERMISSION,
    PROHIBITED,
    Card,
    StandIn,
    card_uuid,
    instance_uuid,
)
from tests.waiting import wait_until

# Each job notes its coming and going in one file, and stays until that has $2 lines.
VISIT = """echo 1 $CUDA_VISIBLE_DEVICES $PWD >> $1
until [ $(wc -l < $1) -ge $2 ]; do sleep 0.05; done
sleep 0.05
echo -1 $CUDA_VISIBLE_DEVICES $PWD >> $1
"""


def visits(box, *options, runs=1, jobs, together):
    (box.folder / "visit.sh").write_text(VISIT)
    command = [f"JOB=1:{jobs}", "JOB.log", "bash", "../visit.sh", "../visits", together]
    processes = []
    for number in range(runs):
        (box.folder / f"run{number}").mkdir()
        processes.append(box.korch("run", *options, *command, cwd=box.folder / f"run{number}"))
    assert [process.wait(PATIENCE) for process in processes] == [0] * runs
    rows = [line.split() for line in (box.folder / "visits").read_text().splitlines()]
    assert len(rows) == 2 * runs * jobs
    return rows


def most_at_once(rows):
    present, most = collections.Counter(), collections.Counter()
    for step, uuids, _ in rows:
        for uuid in uuids.split(","):
            present[uuid] += int(step)
            most[uuid] = max(most[uuid], present[uuid])
    return most


def is_locked(box, index):
    with (box.gpus.lock_dir / f"{box.gpus.uuids[index]}.lock").open() as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_two_arrays_never_meet_on_a_card(host):
    box = host(2)
    rows = visits(box, "--gpu", "1", runs=2, jobs=12, together=2)
    assert most_at_once(rows) == dict.fromkeys(box.gpus.uuids, 1)


def test_three_jobs_on_each_of_four_cards_and_never_more(host):
    box = host(4)
    rows = visits(box, "--gpu", "1", "--jobs-per-gpu", "3", runs=2, jobs=12, together=12)
    assert most_at_once(rows) == dict.fromkeys(box.gpus.uuids, 3)


def test_one_cmd_serves_a_kaldi_scripts_cpu_jobs_and_gpu_jobs(host):
    """The script puts `--gpu 1` after the user's `--cmd`, and only for the jobs that train."""
    box, cmd = host(1), ["--jobs-per-gpu", "3"]
    box.finish("run", *cmd, "--mem", "4G", "cpu.log", "echo", "cards=$CUDA_VISIBLE_DEVICES", ">", "cards")
    assert box.gpus.uuids[0] not in (box.folder / "cards").read_text()
    rows = visits(box, *cmd, "--gpu", "1", jobs=4, together=3)
    assert most_at_once(rows) == {box.gpus.uuids[0]: 3}


def test_jobs_spread_before_they_stack(host):
    box = host(4)
    rows = visits(box, "-l", "ram_free=2G,gpu=1", "--jobs-per-gpu", "3", jobs=4, together=4)
    assert most_at_once(rows) == dict.fromkeys(box.gpus.uuids, 1)


RACE = """
from orchestrator.slots.claims import GpuAllocator
from orchestrator.slots.inventory import Inventory

slow, quick = (GpuAllocator(Inventory(), name, sharing=3) for name in ("slow", "quick"))
queue, claims = slow._queue, []

def overtaken(*arguments, **keywords):
    slow._queue = queue
    claims.append(quick.take(1))
    return queue(*arguments, **keywords)

slow._queue = overtaken
claims.append(slow.take(1) or slow.take(1))
print(*(claim.gpus[0].uuid for claim in claims))
"""


def test_runs_that_choose_at_the_same_moment_spread_too(host):
    box = host(2)
    assert box.start([sys.executable, "-c", RACE]).communicate(timeout=PATIENCE)[0].split() == box.gpus.uuids


def test_an_exclusive_card_takes_one_process(host):
    box = host([Card(mode=EXCLUSIVE), Card()])
    rows = visits(box, "--gpu", "1", "--jobs-per-gpu", "3", jobs=6, together=4)
    assert most_at_once(rows) == dict(zip(box.gpus.uuids, [1, 3], strict=True))


def test_jobs_that_need_two_of_three_cards_do_not_deadlock(host):
    rows = visits(host(3), "--gpu", "2", runs=2, jobs=3, together=1)
    assert set(most_at_once(rows).values()) == {1}
    assert {len(uuids.split(",")) for _, uuids, _ in rows} == {2}


@pytest.mark.parametrize(
    ("cards", "setting", "expected"),
    [
        (3, "2,0", [card_uuid(2), card_uuid(0)]),
        (3, f"{card_uuid(1)},{card_uuid(2)}", [card_uuid(1), card_uuid(2)]),
        (3, "GPU-a2", [card_uuid(2)]),
        (3, "", []),
        ([Card(error=NO_PERMISSION), Card()], "0", [card_uuid(1)]),
        ([Card(error=LOST), Card(), Card(mode=PROHIBITED), Card(mig=[])], "0,1,2,3", [card_uuid(1)]),
        (
            [Card(mig=[0, 2]), Card(ecc_errors=None)],
            "0,1",
            [instance_uuid(0, 0), instance_uuid(0, 2), card_uuid(1)],
        ),
        ([Card(mig=[0, 2])], f"MIG-{card_uuid(0)}/3/0", [instance_uuid(0, 2)]),
        ([Card(mig=[0], mode=PROHIBITED), Card(mig=[1], mode=-INVALID)], "0,1", [instance_uuid(1, 1)]),
        ([Card(used=9 * GIB, graphics=8 * GIB)], "0", [card_uuid(0)]),
    ],
)
def test_a_job_gets_the_visible_cards_that_work(host, tmp_path, cards, setting, expected):
    command = ["echo", "$CUDA_VISIBLE_DEVICES", ">", "seen"]
    process = host(cards).finish("run", "--gpu", "8", "log", *command, CUDA_VISIBLE_DEVICES=setting)
    assert (tmp_path / "seen").read_text() == ",".join(expected) + "\n"
    assert ("each job asks for 8 GPUs" if expected else "hides every GPU") in process.said()


@pytest.mark.parametrize(
    ("cards", "variables", "message"),
    [
        (2, {"CUDA_VISIBLE_DEVICES": "7"}, "'7' selects none of this host's 2 GPUs"),
        ([Card(error=NO_PERMISSION)], {}, "1 GPU that you have no permission to use"),
        ([Card(error=LOST)], {}, "GPU is lost"),
        (1, {"KORCH_LOCK_DIR": "gpus.txt"}, "cannot keep GPU locks in"),
    ],
)
def test_gpus_out_of_reach_are_an_error(host, tmp_path, cards, variables, message):
    assert message in host(cards).finish("run", "--gpu", "1", "log", "true", status=1, **variables).said()
    assert not (tmp_path / "log").exists()


def test_without_a_driver_jobs_run_on_the_cpu(host):
    box = host(0, init_error=NO_LIBRARY)
    said = box.finish("run", "--gpu", "1", "JOB=1:3", "JOB.log", "true").said()
    assert said == "korch: no NVIDIA driver, so the jobs run without a GPU\n"
    assert box.finish("gpus").output == "No GPUs: no NVIDIA driver. Jobs run on the CPU.\n"


def test_numbers_are_questioned_among_mixed_models(host):
    box = host([Card(name="Slow"), Card(name="Fast")])
    assert (
        "mixes GPU models" in box.finish("run", "--gpu", "1", "log", "true", CUDA_VISIBLE_DEVICES="0").said()
    )


def test_one_card_has_one_lock_and_its_waiters_go_in_order(host, tmp_path):
    box = host(2)
    box.hold("first", CUDA_VISIBLE_DEVICES="1")
    words_in(tmp_path / "first")
    waiters = []
    for number, spelling in enumerate([card_uuid(1), "GPU-a1", "1,-1,0"]):
        command = ["run", "--gpu", "1", f"{number}.log", "echo", number, ">>", "order"]
        waiters.append(box.korch(*command, CUDA_VISIBLE_DEVICES=spelling))
        wait_until(lambda: "waiting for GPU 1, which is held by" in waiters[-1].said())
    assert f"korch run {tmp_path}/first.log" in waiters[0].said()
    table = box.finish("gpus").output.splitlines()
    assert table[1].split() == f"0 {card_uuid(0)} Stand-in 24GB default 0.0 / 24.0 GiB 0% free".split()
    assert "first.log (pid " in table[2]
    assert [f"/{number}.log" in line for number, line in enumerate(table[3:])] == [True] * 3
    (tmp_path / "first.end").touch()
    assert [waiter.wait(PATIENCE) for waiter in waiters] == [0, 0, 0]
    assert words_in(tmp_path / "order") == ["0", "1", "2"]


@pytest.mark.parametrize(("holder", "waiter"), [(1, 3), (3, 1)])
def test_a_job_that_wants_a_card_to_itself_never_shares(host, tmp_path, holder, waiter):
    box = host(1)
    box.hold("first", "--gpu", "1", "--jobs-per-gpu", holder)
    words_in(tmp_path / "first")
    second = box.hold("second", "--gpu", "1", "--jobs-per-gpu", waiter)
    wait_until(lambda: "waiting for GPU 0" in second.said())
    assert not (tmp_path / "second").exists()


def test_a_suspended_waiter_holds_nobody_up(host, tmp_path):
    box = host(1)
    holder = box.hold("first")
    words_in(tmp_path / "first")
    sleeper = box.hold("second")
    wait_until(sleeper.said)
    sleeper.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, sleeper.pid, os.WSTOPPED)
    for notice in box.gpus.lock_dir.glob("*.notice"):
        os.utime(notice, (0, 0))  # as if a long time had passed
    (tmp_path / "first.end").touch()
    holder.wait(PATIENCE)
    box.finish("run", "--gpu", "1", "log", "true")


@pytest.mark.parametrize(
    ("card", "who"), [(Card(processes=[4242]), "(pid 4242)"), (Card(used=20 * GIB), "(not listed")]
)
def test_a_strangers_card_is_waited_for(host, tmp_path, card, who):
    box = host([card])
    process = box.korch("run", "--gpu", "1", "log", "true")
    box.finish("run", "--gpu", "1", "bold.log", "true", KORCH_IGNORE_OTHER_PROGRAMS="1")
    wait_until(lambda: f"waiting for GPU 0, which is held by another program {who}" in process.said())
    assert not (tmp_path / "log").exists()
    box.gpus.change(0, processes=[], used=0)
    assert process.wait(PATIENCE) == 0


def test_under_wsl_only_a_program_that_does_nothing_but_compute_is_waited_for(host):
    desktop = Card(total=8 * GIB, used=3 * GIB, graphics=1, processes=[1])
    box = host([Card(total=8 * GIB, used=3 * GIB), desktop, Card(graphics=1, processes=[1, 4242])])
    under_wsl = [gpu["other_program"] for gpu in box.overview(WSL_DISTRO_NAME="Ubuntu")["gpus"]]
    assert under_wsl == [None, None, "another program (pid 4242)"]


@pytest.mark.parametrize("share", ["SLURM_SHARDS_ON_NODE", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"])
def test_a_granted_share_of_a_card_waits_only_for_its_own_job(host, tmp_path, share):
    box = host([Card(processes=[4242], used=20 * GIB)])
    for job in ("7", "8"):
        box.hold(job, SLURM_JOB_ID=job, **{share: "25"})
        assert words_in(tmp_path / job)[1:] == box.gpus.uuids
    same_job = box.hold("again", SLURM_JOB_ID="7", **{share: "25"})
    wait_until(lambda: "waiting for GPU 0" in same_job.said() and "7.log" in same_job.said())


def test_a_killed_holder_frees_its_card(host, tmp_path):
    box = host(1)
    holder = box.hold("first")
    words_in(tmp_path / "first")
    box.hold("second")
    assert is_locked(box, 0)
    os.killpg(holder.pid, signal.SIGKILL)
    os.kill(int(words_in(tmp_path / "second")[0]), signal.SIGKILL)  # now only the job, not its scheduler
    wait_until(lambda: not is_locked(box, 0))


def test_a_job_keeps_its_own_card_when_its_scheduler_is_killed(host, tmp_path):
    box = host(2)
    script = "echo $CUDA_VISIBLE_DEVICES > JOB; until [ -e JOB.end ]; do sleep 0.05; done"
    scheduler = box.korch("run", "--gpu", "1", "JOB=1:2", "JOB.log", *script.split())
    assert words_in(tmp_path / "1") + words_in(tmp_path / "2") == box.gpus.uuids
    scheduler.kill()
    scheduler.wait()
    assert [len(gpu["holders"]) for gpu in box.overview()["gpus"]] == [1, 1]
    (tmp_path / "1.end").touch()
    wait_until(lambda: not is_locked(box, 0))
    assert is_locked(box, 1)


def test_a_job_may_divide_its_cards_with_another_korch_run(host, tmp_path):
    box = host(2)
    inner = [sys.executable, "-m", "orchestrator", "run", "--gpu", "1", "K=1:2", "K.log"]
    box.finish("run", "--gpu", "1", "log", *inner, "printenv", "CUDA_VISIBLE_DEVICES")
    assert [(tmp_path / f"{n}.log").read_text().splitlines()[3] for n in (1, 2)] == [card_uuid(0)] * 2


def test_a_job_runs_again_if_its_card_was_busy_or_is_lost(host, tmp_path):
    box = host(2)
    (tmp_path / "job.sh").write_text(
        "echo $CUDA_VISIBLE_DEVICES >> tries\ncase $(wc -l < tries) in\n"
        "1) echo all CUDA-capable devices are busy or unavailable; exit 1;;\n"
        "2) echo > second; until [ -e lost ]; do sleep 0.05; done; exit 1;;\nesac\n"
    )
    process = box.korch("run", "--gpu", "1", "log", "bash", "job.sh")
    words_in(tmp_path / "second")
    lost = box.gpus.uuids.index(words_in(tmp_path / "tries")[1])
    box.gpus.change(lost, error=LOST)
    (tmp_path / "lost").touch()
    assert process.wait(PATIENCE) == 0
    assert words_in(tmp_path / "tries") == [card_uuid(0), card_uuid(lost), card_uuid(1 - lost)]


# Imports come first, since the other users may have no right to read this interpreter's files.
AS_USER = """import ctypes, os, sys
import orchestrator.cli.run, orchestrator.slots.claims
ctypes.CDLL("libnvidia-ml.so.1")
os.umask(0o077), os.setgroups([]), os.setgid(int(sys.argv[1])), os.setuid(int(sys.argv[1]))
sys.exit(orchestrator.cli.run.main(sys.argv[2:]))
"""


@pytest.mark.skipif(os.getuid() != 0, reason="needs root, to act as two users")
def test_two_users_exclude_each_other():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o1777)
        box = Launcher(folder, StandIn(folder, 1).environment(PATH=os.defpath))
        (folder / "gpus.txt").chmod(0o644)

        def start(uid):
            command = ["--gpu", "1", f"{uid}.log", "id", "-u", ">", uid, ";", "sleep", "600"]
            return box.start([sys.executable, "-c", AS_USER, uid, *command])

        try:
            first = start(60001)
            assert words_in(folder / "60001") == ["60001"]
            second = start(60002)
            wait_until(lambda: "held by uid 60001: korch run" in second.said())
            assert not (folder / "60002").exists()
            os.killpg(first.pid, signal.SIGKILL)
            assert words_in(folder / "60002") == ["60002"]
        finally:
            box.close()
