from itertools import pairwise

import pytest

from tests.workflow.project import cleaning_up
from tests.workflow.real_gpu import digits_on_gpu, take_turns, train_short_of_memory

pytestmark = pytest.mark.gpu


@pytest.fixture
def digits(tmp_path):
    with cleaning_up(digits_on_gpu(tmp_path / "project")) as project:
        yield project


@pytest.mark.parametrize("precision", ["auto", "fp16", "tf32", "fp32"])
def test_training_reaches_the_recipes_wer(digits, precision):
    digits.run(precision=precision)
    assert all(record["device"].startswith(("GPU-", "MIG-")) for record in digits.records())
    assert digits.wer() <= 5


@pytest.mark.parametrize("jobs_per_gpu", [1, 2])
def test_compiled_layers_and_replayed_steps_reach_it_too(digits, jobs_per_gpu):
    digits.run(compile=True, jobs_per_gpu=jobs_per_gpu)
    assert digits.wer() <= 5


def test_two_runs_hand_one_card_back_and_forth(digits):
    jobs = take_turns(digits, num_epochs=40)
    assert {name for _, _, name in jobs} == {"exp/one", "exp/two"}
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(jobs))


def test_jobs_share_a_card(digits):
    digits.run(jobs_per_gpu=2)
    spans = sorted((record["start"], record["end"]) for record in digits.records())
    assert any(later[0] < earlier[1] for earlier, later in pairwise(spans))
    assert digits.wer() <= 5


def test_sharing_is_measured(digits):
    assert "jobs_per_gpu=auto: " in digits.run("train", jobs_per_gpu="auto")


def test_out_of_memory_splits_the_minibatch_and_keeps_the_objective(digits):
    free, cramped = train_short_of_memory(digits)
    assert free[-1]["splits"] == 1 < cramped[-1]["splits"]
    assert cramped[-1]["objective"] == pytest.approx(free[-1]["objective"], abs=0.1)
