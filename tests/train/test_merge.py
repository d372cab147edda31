import time

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.experiment.checkpoints import Checkpoints, late_models
from orchestrator.train.combine import candidate_sizes
from orchestrator.train.merge import Lent, Mean, Merger, choose_jobs, find_bad_jobs
from tests.waiting import wait_until


def test_the_mean_leaves_its_models_as_they_are():
    models = [{"weight": np.full(2, value, np.float32)} for value in (1, 2, 6)]
    mean = Mean()
    for model in models:
        mean.add(model)
    assert mean.value()["weight"].tolist() == [3, 3] and mean.value()["weight"].dtype == np.float32
    assert models[0]["weight"].tolist() == [1, 1]


WEIGHTS = np.random.default_rng(0).standard_normal((6, 50), np.float32)


def lent(job, given_back, not_before=0):
    """Like a worker's memory, it is overwritten once it is given back."""
    tensors = {"weight": WEIGHTS[job].copy(), "count": np.array(job)}
    return Lent(
        tensors, {"steps": job}, lambda: (tensors["weight"].fill(np.nan), given_back.append(job)), not_before
    )


@given(
    st.permutations(range(1, 6)),
    st.lists(st.sampled_from([None, -1.0, -1.8, -2.6]), min_size=5, max_size=5).filter(any),
    st.sets(st.integers(1, 5), max_size=2),
    st.sampled_from(["average", "pick"]),
    st.sampled_from([0, 60]),
)
def test_the_order_of_finishing_changes_no_bit_and_a_job_left_out_leaves_no_trace(
    order, values, lost, rule, pause
):
    objectives, given_back, merger = dict(enumerate(values, 1)), [], Merger(shared=True)
    merger.begin(rule)
    for job in order:
        merger.offer(
            job, objectives[job], None if job in lost else lent(job, given_back, time.time() + pause)
        )
    for job in (again := merger.finish()):
        merger.offer(job, objectives[job], lent(job, given_back))
    assert not (again and merger.finish())
    tensors, fields = merger.mean()
    jobs = choose_jobs(objectives, rule)
    assert tensors["weight"].tobytes() == (sum(WEIGHTS[jobs]) / len(jobs)).tobytes()
    assert (tensors["count"], fields) == (jobs[0], {"steps": jobs[-1]})
    assert sorted(given_back) == sorted([*set(order) - lost, *again])
    assert not again or lost or find_bad_jobs({job: each for job, each in objectives.items() if each})


def test_memory_goes_back_before_the_last_job_ends():
    given_back, merger = [], Merger(shared=False)
    merger.begin("average")
    for job in (2, 4, 1):
        merger.offer(job, -1.0, lent(job, given_back))
    wait_until(lambda: given_back == [1, 2])


def test_threads_change_no_bit_and_a_mean_outlasts_the_next_iteration():
    models = np.random.default_rng(0).standard_normal((2, 3, 3, 1_000_003), np.float32)
    merger, means = Merger(shared=True), []
    for iteration in models:
        merger.begin("average")
        for job, model in enumerate(iteration, 1):
            merger.offer(job, -1.0, Lent(dict(zip("abc", model, strict=True)), {}, int))
        assert not merger.finish()
        means.append(merger.mean()[0])
    for mean, iteration in zip(means, models, strict=True):
        assert np.array_equal(list(mean.values()), sum(iteration) / 3)


def test_jobs_are_bad_when_not_finite_or_over_one_behind():
    assert list(find_bad_jobs({1: -2.0, 2: -3.0, 3: -3.1, 4: None})) == [3, 4]


def test_jobs_are_merged_in_their_own_order():
    objectives = {3: -1.0, 1: -2.0, 2: -1.0}
    assert choose_jobs(objectives, "average") == [1, 2, 3]
    assert choose_jobs(objectives, "pick") == [2]


def test_the_combination_draws_on_the_second_half_at_most():
    assert [list(late_models(n, 3)) for n in (1, 4, 100)] == [[1], [3, 4], [98, 99, 100]]
    assert [candidate_sizes(n) for n in (1, 4, 20)] == [[1], [1, 2, 4], [1, 2, 4, 8, 16, 20]]


def test_clean_up_keeps_what_kaldi_keeps(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for iteration in range(251):
        checkpoints.model(iteration).touch()
    checkpoints.clean_up(250, 100, range(245, 247))
    assert checkpoints.kept() == [0, 100, 200, 245, 246, 249, 250]
