import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import KorchError
from orchestrator.options import Options, option_fields
from orchestrator.train.schedule import count_pieces, format_schedule, make_schedule


def rows(text):
    return list(csv.DictReader(text.splitlines(), delimiter="\t"))


def test_the_schedule_is_the_one_that_kaldi_ran(shared):
    folder = shared / "kaldi-an4/exp/nnet2"
    inputs = {row["name"]: row["value"] for row in rows((folder / "schedule_inputs.tsv").read_text())}
    kaldi = rows((folder / "schedule.tsv").read_text())
    options = Options(**{name: value for name, value in inputs.items() if name in option_fields()})
    pieces = count_pieces(options, int(inputs["num_frames"]), 948)
    assert pieces == int(inputs["num_archives"]) * int(inputs["frames_per_eg"])

    grows = [int(row["iteration"]) for row in kaldi if row["adds_layer"] == "1"]
    ours = rows(format_schedule(make_schedule(options, pieces, [0, *grows])))
    for row, expected in zip(ours, kaldi, strict=True):
        for column in ("iteration", "jobs", "minibatch", "merge"):
            assert row[column] == expected[column]
        assert float(row["learning_rate"]) == pytest.approx(float(expected["learning_rate"]), rel=1e-12)


@given(st.integers(1, 20), st.integers(0, 30), st.integers(1, 8), st.integers(1, 10**7), st.integers(50, 999))
def test_the_ramp_rises_and_uses_each_piece_once(initial, rise, epochs, frames, utterances):
    final = initial + rise
    options = Options(
        num_jobs_initial=initial, num_jobs_final=final, num_epochs=epochs, samples_per_iter=20_000
    )
    pieces = count_pieces(options, frames, utterances)
    schedule = make_schedule(options, pieces)
    jobs = [row.jobs for row in schedule]
    assert final <= pieces <= utterances
    assert jobs[0] == initial and jobs == sorted(jobs) and jobs[-1] <= final
    used = [piece for row in schedule for piece in range(row.first_piece, row.first_piece + row.jobs)]
    assert used == list(range(len(used)))
    assert abs(len(used) - epochs * pieces) <= 2 * final
    effective = [row.learning_rate / row.jobs for row in schedule]
    assert effective == sorted(effective, reverse=True)
    assert effective[-1] == pytest.approx(options.final_effective_lrate)


def test_num_jobs_step_rounds_to_multiples_once_the_ramp_reaches_it():
    options = Options(num_jobs_initial=2, num_jobs_final=16, num_jobs_step=4)
    assert sorted({row.jobs for row in make_schedule(options, 100)}) == [2, 3, 4, 8, 12, 16]


def test_too_few_utterances_name_a_ramp_that_fits():
    with pytest.raises(KorchError, match="num_jobs_initial=5 num_jobs_final=5"):
        count_pieces(Options(num_jobs_initial=6, num_jobs_final=18), 1000, 5)


def test_an_endless_schedule_is_refused():
    with pytest.raises(KorchError, match="the limit is 1,000,000"):
        make_schedule(Options(num_epochs=10**9), 100)


def test_a_linear_decay_holds_the_rate_and_then_falls_in_a_line():
    rates = {"initial_effective_lrate": 0.8, "final_effective_lrate": 0.1}
    options = Options(num_epochs=1, num_jobs_initial=2, num_jobs_final=2, lrate_decay="linear", **rates)
    found = [row.learning_rate / 2 for row in make_schedule(options, 20)]
    assert found == pytest.approx([0.8, 0.8, 0.8, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.1])
