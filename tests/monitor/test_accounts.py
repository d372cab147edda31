import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.experiment.live_slots import LiveSlots
from orchestrator.experiment.paths import Experiment
from orchestrator.experiment.timings import account_for
from orchestrator.monitor.usage import CAUSES, Usage
from orchestrator.monitor.verdict import Setting, judge
from orchestrator.options import Options
from orchestrator.slots.pool import Job, Pool, SlotRequest
from orchestrator.slots.timesheet import Timesheet
from orchestrator.train.schedule import in_whole_waves, make_schedule
from tests.slots.processes import TOY_WORKER


def iteration(durations, slots, number=0, **extra):
    """Each job goes to the slot that is free first. Every slot also spends the `extra` seconds."""
    free, jobs = [0.0] * slots, []
    for seconds in durations:
        slot = free.index(min(free))
        place = {"slot": slot, "host": "here", "device": "cpu"}
        jobs.append({**place, "frames": 1000, "start": free[slot], "end": free[slot] + seconds})
        free[slot] += seconds
    spent = {slot: {"compute": busy, "idle": max(free) - busy, **extra} for slot, busy in enumerate(free)}
    account = account_for(number, 0, max(free) + sum(extra.values()), -1.0, jobs, spent)
    return {**account, "opens_block": "startup" in extra, "obstacles": []}


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=20), st.integers(1, 8))
def test_idle_time_is_explained_in_full(durations, slots):
    account = iteration(durations, slots, merge=1.0)
    for slot in account["slots"]:
        assert slot["seconds"].keys() <= CAUSES.keys()
        assert sum(slot["seconds"].values()) == pytest.approx(account["end"], abs=1e-3)
        assert len(durations) % slots or "unfilled_wave" not in slot["seconds"]


def test_an_unfilled_wave_is_told_from_a_slow_job():
    seconds = Usage([iteration([2, 2, 5], 2)]).seconds
    assert (seconds["unfilled_wave"], seconds["slowest_job"]) == (3, 2)


@pytest.mark.parametrize(
    ("extra", "setting", "cause", "words"),
    [
        ({"startup": 5}, {"blocks": 1}, "healthy", "67% of the time (100% after start-up)"),
        ({"startup": 5}, {"blocks": 20}, "startup", "Set num_blocks=2."),
        ({"failed": 5}, {}, "failed", "33% of the time"),
        ({"slot_wait": 5}, {"queued": True}, "slot_wait", "wait for the queue 33%"),
        ({"merge": 5}, {"options": {"num_epochs": 4, "num_jobs_final": 2}}, "merge", "too little data"),
        ({"merge": 0.9, "input": 1.3, "core_wait": 1.2, "failed": 1}, {}, "input", "9.0% of the time"),
    ],
)
def test_rarer_verdicts(extra, setting, cause, words):
    usage = Usage([iteration([10, 10], 2, number, **extra) for number in range(4)])
    verdict = judge(usage, Setting(**{"options": {}, "jobs": [2] * 4, **setting}))
    assert verdict.cause == cause and words in verdict.text


def test_slots_that_take_turns_at_being_slow_are_not_blamed():
    usage = Usage([iteration([10, 20] if number % 2 else [20, 10], 2, number) for number in range(8)])
    assert judge(usage, Setting({}, [2] * 8)).cause == "slowest_job"


@pytest.mark.parametrize(
    ("second_slot", "factor"),
    [
        ([30, 25, 20, 15, 10, 10, 10, 10], None),  # it warms up
        ([10, 90, 10, 10, 60, 10, 10, 10], None),  # it stalls
        ([15, 15, 15, 15, 15, 15, 15, 15], 1.5),
        ([10, 10, 10, 26, 26, 26, 26, 26], 2),  # it has grown hot
    ],
)
def test_a_slow_slot_is_one_that_stays_slow(second_slot, factor):
    accounts = [iteration([10, 50], 2, 0, startup=1)]
    accounts += [iteration([10, seconds], 2, number) for number, seconds in enumerate(second_slot, 1)]
    straggler = Usage(accounts).straggler()
    assert (straggler and straggler.factor) == factor


def test_a_gpu_with_one_job_is_not_slow_beside_one_that_runs_two_at_once():
    job = {"host": "here", "frames": 1000, "start": 0, "end": 10}
    jobs = [{**job, "slot": slot, "device": f"GPU-{slot}"} for slot in (0, 0, 1)]
    account = account_for(0, 0, 10, -1.0, jobs, {slot: {"compute": 10.0} for slot in (0, 1)})
    assert Usage([account] * 8).straggler() is None


@pytest.mark.parametrize(
    ("durations", "extra", "briefly", "at_length"),
    [
        ([0.1, 0.1], {"merge": 0.02, "input": 0.01, "core_wait": 0.01}, "healthy", "merge"),
        ([0.1, 0.14], {}, "healthy", "slow_slot"),
        ([0.1, 0.1], {"core_wait": 0.02}, "healthy", "core_wait"),
        ([0.1, 0.1], {"input": 0.1}, "input", "input"),
        ([0.1, 0.1], {"merge": 0.06, "input": 0.05, "core_wait": 0.05}, "merge", "merge"),
        ([0.1, 0.1, 0.1], {}, "unfilled_wave", "unfilled_wave"),
    ],
)
def test_a_loss_of_a_few_seconds_has_to_be_gross(durations, extra, briefly, at_length):
    for count, cause in ((30, briefly), (600, at_length)):
        usage = Usage([iteration(durations, 2, number, **extra) for number in range(count)])
        assert judge(usage, Setting({}, [len(durations)] * count)).cause == cause


def on_a_gpu(seconds, device_seconds, gauge=None, paths=("graph", "kernel"), at_once=1):
    """Four iterations of one card."""
    job = {"slot": 0, "host": "here", "device": "GPU-0", "frames": 400_000, "start": 0, "end": 10}
    job |= {"device_seconds": device_seconds, "fast_paths": list(paths)}
    job["gauges"] = {} if gauge is None else {"gpu_utilisation": gauge}
    accounts = [
        account_for(k, 0, sum(seconds.values()), -1.0, [job] * at_once, {0: dict(seconds)}) for k in range(4)
    ]
    return Usage([{**each, "opens_block": each["iteration"] == 2, "obstacles": []} for each in accounts])


@pytest.mark.parametrize(
    ("usage", "options", "cause", "words"),
    [
        (on_a_gpu({"compute": 10}, 9.5), {}, "healthy", "the GPUs compute 95% of the time"),
        (
            on_a_gpu({"compute": 10}, 3, gauge=99),
            {},
            "gpu_underused",
            "only 30% of the time: host-bound steps take 70%. Set minibatch_size=64 and",
        ),
        (on_a_gpu({"compute": 10}, 7), {}, "gpu_underused", "minibatch_size=32"),
        (
            on_a_gpu({"compute": 10}, None, 60, ()),
            {},
            "gpu_underused",
            "graph or the forward-backward kernel. See log/train.2.*.log",
        ),
        (
            on_a_gpu({"compute": 10}, None, 60, ()),
            {"objective": "ce"},
            "gpu_underused",
            "without a CUDA graph. See",
        ),
        (
            on_a_gpu({"compute": 10}, None, 60, ["kernel"]),
            {"model": "net.py:Net"},
            "gpu_underused",
            "capturable = True",
        ),
        (on_a_gpu({"compute": 10}, None), {}, "healthy", "has not been measured"),
        (on_a_gpu({"compute": 10}, 5, gauge=55, at_once=2), {}, "gpu_underused", "only 55%"),
        (on_a_gpu({"compute": 1, "input": 9}, 9.6), {}, "healthy", "compute 96%"),
        (on_a_gpu({"compute": 1, "input": 9}, 3), {}, "input", "input 70% of the time"),
        (on_a_gpu({"compute": 8, "save": 1, "merge": 1}, 8), {}, "merge", "Set samples_per_iter=2500000."),
        (on_a_gpu({"compute": 5, "load": 5}, None, 50), {}, "merge", "hand-over"),
    ],
)
def test_on_a_gpu_the_verdict_goes_by_the_time_that_it_computes(usage, options, cause, words):
    verdict = judge(usage, Setting(options, [1] * 4000))
    assert verdict.cause == cause and words in verdict.text
    assert sum(usage.device_shares.values()) == pytest.approx(1)


def test_a_gpu_is_not_underused_for_its_warm_up():
    accounts = [iteration([60], 1, 0, startup=1), iteration([10], 1, 1)]
    for account, busy in zip(accounts, (3, 90), strict=True):
        account["slots"][0]["gauges"] = {"gpu_utilisation": busy}
    assert {judge(Usage(accounts[:count]), Setting({}, [1, 1])).cause for count in (1, 2)} == {"healthy"}


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        (
            {},
            'Slots waited for a GPU 69% of the time: "GPU 0 is held". None has been missing since',
        ),
        ({"input": 10}, "Slots wait for input 50% of the time since iteration 1"),
    ],
)
def test_a_wait_that_is_over_hides_no_other_cause(extra, words):
    accounts = [{**iteration([10], 1, 0, slot_wait=90), "obstacles": ["GPU 0 is held"]}]
    accounts += [iteration([10], 1, number, **extra) for number in range(1, 4)]
    assert judge(Usage(accounts), Setting({}, [1] * 4)).text.startswith(words)


@given(st.integers(1, 20), st.integers(0, 20), st.integers(1, 8))
def test_the_advised_job_counts_fill_every_wave(first, rise, slots):
    ramp = {"num_jobs_initial": first, "num_jobs_final": first + rise, "num_jobs_step": 1}
    schedule = make_schedule(Options(**ramp | in_whole_waves(ramp, slots)), 100)
    assert {row.jobs % slots for row in schedule} == {0}


def test_the_board_shows_a_merge_that_begins_just_after_a_post(tmp_path, monkeypatch):
    now = 100.0
    monkeypatch.setattr("orchestrator.experiment.live_slots.time", SimpleNamespace(monotonic=lambda: now))
    board = LiveSlots(Experiment(tmp_path))
    sheet = Timesheet(board.post)
    sheet.line(0).become("busy", "train.0.1")
    sheet.idle_as("idle")
    now += 30
    sheet.note_empty_slots(1, {0}, 1, [])
    now += 0.1
    sheet.line(0).become("idle")
    sheet.idle_as("merge")
    assert [slot["doing"] for slot in board.read()["slots"]] == ["merge"]


def test_a_job_that_hangs_costs_its_slot_the_time_and_a_new_start(tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_STATE", str(tmp_path))
    start, sheet = time.monotonic(), Timesheet()
    with Pool(TOY_WORKER, SlotRequest(0, 1, hang_timeout=2), tmp_path, timesheet=sheet) as pool:
        list(pool.run([Job({"name": "a", "faults": ["hang"], "seconds": 0.3}, tmp_path / "a.log")]))
        seconds, wall = sheet.take()[0][0], time.monotonic() - start
    assert seconds["failed"] >= 1.9 and seconds["startup"] > 0
    assert seconds["compute"] + seconds.get("core_wait", 0) >= 0.29
    assert sum(seconds.values()) == pytest.approx(wall, rel=0.02)
