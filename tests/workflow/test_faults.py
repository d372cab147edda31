import os
import subprocess

import numpy as np
import pytest

from orchestrator.experiment.checkpoints import Checkpoints
from orchestrator.experiment.model_file import read_model
from orchestrator.monitor.run_state import look_at
from tests.needs import require
from tests.waiting import wait_until


def attempts(project, iteration, job):
    return [r["attempts"] for r in project.records() if (r["iteration"], r["job"]) == (iteration, job)]


def test_crashed_and_hung_workers_and_a_cut_job_model_change_nothing(finished, reference):
    finished.inject(jobs={"8.2": ["crash"], "9.1": ["hang"], "10.3": ["cut"]})
    output = finished.run("combine", stage=8, hang_timeout=5)
    assert "10.3.safetensors is damaged" in output
    assert attempts(finished, 8, 2)[-1] == attempts(finished, 9, 1)[-1] == 2
    assert finished.tensors() == reference.tensors()


def test_a_job_that_keeps_crashing_stops_the_run_with_the_end_of_its_log(finished):
    finished.inject(jobs={"11.1": ["crash"] * 9})
    output = finished.run("train", stage=11, status=1)
    assert "failed 3 times" in output and "train.11.1.log" in output and "about to crash" in output
    assert "Error in rule" not in output


def test_bad_jobs_are_left_out_and_an_iteration_of_them_stops_the_run(finished, reference):
    finished.inject(
        jobs={"10.1": ["nan"], "10.2": ["behind"], **{f"11.{job}": ["nan"] for job in range(1, 5)}}
    )
    output = finished.run("train", stage=10, status=1)
    assert "iteration 10: job 1 is left out of the merge, as its weights or its objective are not" in output
    assert "iteration 10: job 2 is left out of the merge, as its objective" in output
    assert "every job of iteration 11 diverged" in output
    assert "The last good model is exp/tiny/train/11.safetensors" in output
    merged, unbroken = (read_model(each.exp / "train/11.safetensors") for each in (finished, reference))
    for name, tensor in merged.tensors.items():
        np.testing.assert_allclose(tensor, unbroken.tensors[name], atol=0.2)
    assert merged.checksum != unbroken.checksum


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    with path.open("r+b") as stream:
        stream.write(content)


def test_damaged_checkpoints_are_fallen_back_from(finished, reference):
    flip_a_bit(finished.exp / "train/11.safetensors")
    os.truncate(finished.exp / "train/10.safetensors", 5000)
    os.truncate(finished.exp / "final.safetensors", 10)
    output = finished.run("combine")
    assert "final.safetensors is damaged" in output
    assert "train/10.safetensors is damaged" in output and "falling back to iteration 8" in output
    assert finished.tensors() == reference.tensors()


def test_an_archive_that_rots_during_training_is_named_and_rebuilt(finished, reference):
    finished.inject(jobs={"8.1": ["pause"]})
    driver = finished.start("combine", stage=8, cores=1)
    wait_until((finished.directory / "fault.8.1.0").exists)
    flip_a_bit(finished.exp / "features/train/feats.0.ark")
    (finished.directory / "go").touch()
    assert driver.wait(timeout=120) == 1
    assert "feats.0.ark is damaged" in driver.output.read_text()
    assert "feats.0.ark is damaged" in look_at(finished.exp).run.reason
    assert "dead, in stage train" in (finished.exp / "report.html").read_text()
    finished.run("combine")
    assert finished.tensors() == reference.tensors()


@pytest.fixture
def small_disk(project):
    """The project's `exp/` on a file system that the test can resize."""
    mount_point = project.directory / "exp"
    mount_point.mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "korch-test", mount_point], capture_output=True)
    require(mounted.returncode == 0, "needs the right to mount a tmpfs")

    def leave_free(kilobytes):
        status = os.statvfs(mount_point)
        size = (status.f_blocks - status.f_bfree) * status.f_frsize + kilobytes * 1024
        subprocess.run(["mount", "-o", f"remount,size={size}", mount_point], check=True)

    yield leave_free
    subprocess.run(["umount", "--lazy", mount_point], check=True)


def test_a_small_disk_is_refused_and_a_full_one_loses_nothing(project, small_disk, reference):
    small_disk(150)
    assert "the features need about 0.2 MB" in project.run(status=1)
    assert not (project.exp / "features").exists()

    small_disk(50_000)
    project.inject(jobs={"5.1": ["pause"]})
    driver = project.start("combine", cores=1)
    wait_until((project.directory / "fault.5.1.0").exists)
    # Clean-up follows the newest checkpoint, and would free some space.
    wait_until(lambda: Checkpoints(project.exp / "train").kept() == [0, 4, 5])
    small_disk(0)
    (project.directory / "go").touch()
    assert driver.wait(timeout=120) == 1
    output = driver.output.read_text()
    assert "No space left on device. Free some space" in output and "Traceback" not in output

    small_disk(200)
    assert "the checkpoints need about" in project.run("combine", status=1)
    small_disk(50_000)
    assert "carries on from iteration 5" in project.run("combine")
    assert project.tensors() == reference.tensors()
