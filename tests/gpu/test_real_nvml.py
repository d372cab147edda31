"""The inventory, the locks and `korch run` with the real driver."""

import os
import sys

import pytest

from tests.slots.processes import PATIENCE, Launcher, words_in
from tests.waiting import wait_until

pytestmark = pytest.mark.gpu

# Prints the UUID that CUDA has for its one card, and keeps its context until its input ends.
COMPUTE = """
import sys, torch
assert torch.cuda.device_count() == 1 and torch.ones(4, device="cuda").sum().item() == 4
print(torch.cuda.get_device_properties(0).uuid, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def box(tmp_path):
    """With one card, so that jobs have to take turns."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    launcher = Launcher(tmp_path, {**os.environ, "CUDA_VISIBLE_DEVICES": first})
    yield launcher
    launcher.close()


def card_of(box):
    return next(gpu for gpu in box.overview()["gpus"] if gpu["visible"])


def test_a_job_computes_on_the_card_that_nvml_names(box, tmp_path):
    card = card_of(box)
    assert card["fault"] is None and card["memory_total"] > 2**30
    (tmp_path / "compute.py").write_text(COMPUTE)
    box.finish("run", "--gpu", "1", "log", sys.executable, "compute.py", "<", "/dev/null")
    assert card["uuid"].split("-", 1)[1] in (tmp_path / "log").read_text()


def test_a_held_card_is_waited_for_until_its_holder_is_killed(box, tmp_path):
    holder = box.hold("first")
    assert words_in(tmp_path / "first")[1] == card_of(box)["uuid"]
    box.hold("second")
    wait_until(lambda: box.overview()["waiters"], PATIENCE)
    assert [each["label"].endswith("first.log") for each in card_of(box)["holders"]] == [True]
    assert not (tmp_path / "second").exists()
    holder.terminate()
    assert words_in(tmp_path / "second")[1] == card_of(box)["uuid"]


def test_a_program_that_takes_no_lock_is_seen(box):
    stranger = box.start([sys.executable, "-c", COMPUTE])
    assert stranger.stdout.readline(), stranger.said()
    assert card_of(box)["other_program"]
