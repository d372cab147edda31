"""Who gives way to whom, and when sharing a card is kept."""

import pytest

from orchestrator.slots.fairness import owed, spoken_for
from orchestrator.slots.locks import Notice
from orchestrator.slots.sharing import Sharing, Timing

GIB = 2**30


def holds(run, gpus):
    return [Notice(run, False, [gpu], "ann", 1, "", 0.0) for gpu in gpus]


def waits(run, gpus, since=0.0, **fields):
    return [Notice(run, True, list(gpus), "bob", 2, "", since, **fields)]


@pytest.mark.parametrize(
    ("mine", "others", "had_turn", "useful", "given"),
    [
        ("abcd", [], "abcd", 1, ""),
        ("abcd", waits("x", "abcd", wants=4), "abcd", 4, "dc"),
        ("abcd", waits("x", "abcd", wants=1), "abcd", 4, "d"),
        ("abcd", waits("x", "a", wants=4), "", 4, "a"),
        ("abcd", waits("x", "abcd", wants=4), "", 1, "dcb"),
        ("abc", waits("x", "abc", wants=3) + waits("y", "abc", wants=3), "", 3, "cb"),
        ("ab", holds("x", "c") + waits("x", "abc", wants=2), "ab", 3, ""),
        ("a", waits("x", "a"), "", 1, ""),
        ("a", waits("x", "a"), "a", 1, "a"),
        ("a", waits("x", "ab", wants=2), "a", 2, ""),  # b is free, and x is about to take it
        ("a", waits("x", "ab", needs=2, wants=2), "a", 2, "a"),
    ],
)
def test_what_a_run_owes(mine, others, had_turn, useful, given):
    assert owed(holds("me", mine) + others, "me", had_turn, useful) == list(given)


def test_the_run_that_holds_least_goes_first_then_the_earliest():
    notices = holds("rich", "a") + waits("rich", "b", 1) + waits("early", "c", 2) + waits("late", "d", 3)
    assert [spoken_for(notices, run) for run in ("early", "late", "rich")] == [set(), {"c"}, {"c", "d"}]


@pytest.mark.parametrize(
    ("throughputs", "job_gib", "lanes", "finding"),
    [
        ([1, 1.05], 1, 1, "more does not pay (throughput against one job: 1.05x with 2)"),
        ([1, 1.6, 2, 1.9], 1, 3, "1.60x with 2, 2.00x with 3, 1.90x with 4"),
        ([1], 12, 1, "another job of 12.0 GiB would not fit in 24.0 GiB"),
        ([1, 2, 3], 7, 3, "would not fit"),
        (range(1, 9), 1, 8, "no more are tried"),
    ],
)
def test_auto_keeps_the_last_level_that_paid(capsys, throughputs, job_gib, lanes, finding):
    sharing = Sharing("GPU 0", "auto")
    for _ in range(100):
        share = 1 / throughputs[sharing.lanes - 1]
        peak = sharing.lanes * job_gib * GIB
        sharing.record(Timing(500, share * sharing.lanes, share, peak), (peak + GIB // 2, 24 * GIB))
    assert sharing.lanes == lanes
    [line] = capsys.readouterr().err.splitlines()
    assert finding in line


def test_jobs_that_ran_alone_say_nothing_about_sharing(capsys):
    sharing = Sharing("GPU 0", "auto")
    for _ in range(20):
        sharing.record(Timing(500, 1, 1, None), None)
    assert (sharing.lanes, sharing.measuring) == (2, True)
    sharing.finish()
    assert "runs 1 job at a time; there were too few jobs" in capsys.readouterr().err
