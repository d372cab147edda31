import os
from pathlib import Path

import pytest

from orchestrator.base.records import read_records, write_records
from orchestrator.errors import KorchError
from orchestrator.experiment.checkpoints import Checkpoints
from orchestrator.experiment.history import History
from orchestrator.experiment.model_file import read_model, weights_of
from orchestrator.experiment.paths import Experiment
from orchestrator.monitor.run_state import look_at
from orchestrator.monitor.terminal import describe
from orchestrator.options import Options, check_options
from tests.waiting import wait_until
from tests.workflow.in_process import AmpleBudget, OwnSpareWorker


def evaluations(project):
    return list(read_records(project.exp / "evaluations.jsonl"))


def evaluated(project):
    return [record["iteration"] for record in evaluations(project)]


def best(project):
    assert (project.exp / "best.safetensors").exists()
    return int(Path(os.readlink(project.exp / "best.safetensors")).stem)


def scripted(errors):
    """A worker that finds `errors[iteration]`, and 50 for any other checkpoint."""

    class Scripted(OwnSpareWorker):
        def result(self):
            found = errors.get(int(Path(self._job.payload["model"]).stem), 50)
            if found is None:
                raise KorchError("its process died")
            return {"errors": found, "wer": float(found), "objective": -1.0, "cpu_seconds": {}}

    return Scripted


def test_a_checkpoint_gets_the_wer_that_decoding_gives_it(project, reference, capsys):
    one_setting = {"lm_weights": 0.1, "word_insertion_penalties": -4}
    project.run_here(wer_every=3, **one_setting)
    assert evaluated(project) == [3, 6, 9, 12] and project.tensors() == reference.tensors()
    assert (
        "(dev {objective:.4f}, WER {wer:.2f}% after 9)".format(**evaluations(project)[2])
        in capsys.readouterr().err
    )
    last = evaluations(project)[-1]
    assert last["format_version"] == 1 and last["start"] <= last["end"]
    assert f"<td>12</td><td>{last['wer']:.4g}</td>" in (project.exp / "report.html").read_text()

    project.run_here(stage=12, max_models_combine=1, **one_setting)
    counts = "{errors} / {words}, {insertions} ins, {deletions} del, {substitutions} sub".format(**last)
    assert counts in (project.exp / "decode_dev/wer").read_text() and last["deletions"] < last["words"]
    assert f"dev objective {last['objective']:.4f}" in capsys.readouterr().err


def on_a_budget(*grants):
    """A real worker that is granted these in turn."""
    left = list(grants)

    class Scant(AmpleBudget):
        def grant(self):
            return left.pop(0) if left else {}

    return type("Frugal", (OwnSpareWorker,), {"budget": Scant})


def test_the_first_samples_hold_for_the_whole_run_and_are_called_samples(project, capsys, monkeypatch):
    monkeypatch.setattr("orchestrator.evaluation.job._FEWEST_UTTERANCES", 2)
    worker = on_a_budget(
        {"objective": 0}, {"objective": 9e9, "wer": 0}, {"objective": 9e9, "wer": 9e9}, {"objective": 9e9}
    )
    project.run_here(worker, wer_every=3, num_blocks=2)
    records = evaluations(project)
    assert [each.get("sentences") for each in records] == [None, 2, 2, None]
    assert {each["sample"]["objective"] for each in records} == {2} and best(project) in (6, 9)
    assert "(dev sample " in capsys.readouterr().err
    basis = "from a sample of 2 utterances and a narrow search"
    status = look_at(project.exp)
    assert basis in describe(status) and basis in (project.exp / "report.html").read_text()
    assert [status.as_json()[key]["iteration"] for key in ("dev", "dev_wer")] == [12, 9]


def test_a_short_run_on_every_core_has_its_curve_from_the_slots(finished, reference):
    output = finished.run("train", stage=4, wer_every=3, cores=1)
    assert evaluated(finished)[-1] == 12 and len(evaluated(finished)) >= 2 and "after 12" in output
    assert not (finished.exp / "log/evaluator.log").exists()
    assert set(Checkpoints(finished.exp / "train").kept()) <= {0, 4, 8, 10, 11, 12, best(finished)}
    last = [read_model(each.exp / "train/12.safetensors").checksum for each in (finished, reference)]
    assert last[0] == last[1]


def test_a_history_from_before_the_budget_goes_on_with_the_whole_dev_set(project):
    project.run_here(wer_every=3, exit_stage=3)
    (old,) = evaluations(project)
    del old["sample"]
    write_records(project.exp / "evaluations.jsonl", [old])
    project.run_here(on_a_budget({"objective": 0, "wer": 0}), wer_every=3, exit_stage=7)
    assert [each["words"] for each in evaluations(project)] == [old["words"]] * 2
    assert "sample" not in describe(look_at(project.exp))


@pytest.mark.parametrize(
    ("errors", "objectives", "utterances", "stop"),
    [
        ([None, None, None], [-1, -2, -3], 10, None),
        ([5, None, None], [-1, -2, -3], 10, None),
        ([5, None, 6], [-1, -2, -3], 10, 1),
        ([5, None, 6], [-3, -2, -1], 10, None),
        ([5, None, 6], [-3, -2, -1], 100, 1),
    ],
)
def test_early_stopping_needs_a_wer_and_on_a_small_sample_the_objective_too(
    tmp_path, errors, objectives, utterances, stop
):
    experiment = Experiment(tmp_path)
    experiment.models.mkdir()
    history, sample = History(experiment), {"of": 100, "objective": 10, "wer": utterances}
    for iteration, (count, objective) in enumerate(zip(errors, objectives, strict=True), 1):
        Checkpoints(experiment.models).model(iteration).touch()
        figures = {"errors": count, "wer": count, "objective": objective}
        history.add({"iteration": iteration, "conditions": "", "sample": sample, **figures})
    assert history.stopped_at(Options(early_stopping=2)) == stop


def test_a_slow_evaluator_skips_to_the_newest_and_keeps_its_checkpoint(project, capsys):
    class Slow(OwnSpareWorker):
        polls = 4

    project.run_here(Slow, wer_every=1, wer_utterances=2, exit_stage="combine")
    assert evaluated(project) == [1, 5, 9] and "warning" not in capsys.readouterr().err
    assert {record["sentences"] for record in evaluations(project)} == {2}


def test_a_block_ends_without_the_wer_that_is_not_ready(project, capsys):
    class Starved(OwnSpareWorker):
        polls = 1000

    project.run_here(Starved, wer_every=1, exit_stage=3)
    assert (
        not evaluations(project) and "over before a checkpoint had been measured" in capsys.readouterr().err
    )


def test_the_best_checkpoint_is_kept_through_blocks_resumes_and_rewinds(project):
    worker, checkpoints = scripted({1: 30, 3: 20, 5: 10, 6: 10}), Checkpoints(project.exp / "train")
    project.options |= {"wer_every": 1, "num_blocks": 3}
    project.run_here(worker, exit_stage=7)
    assert best(project) == 5 and checkpoints.kept() == [0, 4, 5, 6, 7]
    with (project.exp / "evaluations.jsonl").open("a") as stream:
        stream.write('{"iteration": 8, "err')
    project.run_here(worker, wer_every=0, exit_stage=10)
    assert best(project) == 5 and evaluated(project) == list(range(1, 8))
    project.run_here(worker, exit_stage="combine")
    assert best(project) == 5 and evaluated(project) == [*range(1, 8), 10, 11, 12]

    # Model 3 was better, but gave way to 5.
    project.run_here(worker, stage=4, target="egs")
    assert best(project) == 4 and evaluated(project) == [1, 2, 3, 4]
    project.run_here(scripted({7: 1}), exit_stage="combine")
    assert best(project) == 7 and checkpoints.kept() == [0, 4, 7, 8, 10, 11, 12]

    # Falling back from a damaged checkpoint is a rewind too.
    os.truncate(checkpoints.model(10), 100)
    project.run_here(scripted({9: 0}), stage="combine", exit_stage="decode")
    assert best(project) == 9 and evaluated(project) == list(range(1, 13))
    project.run_here(worker, stage="train", target="egs")
    assert not evaluations(project) and not os.path.lexists(project.exp / "best.safetensors")


def test_wers_under_another_lm_are_not_compared(project):
    worker = scripted({1: 0, 5: 40})
    project.run_here(worker, wer_every=1, exit_stage=3)
    project.run_here(worker, wer_every=1, exit_stage=7, lm=None)
    assert best(project) == 5


def test_failures_are_recorded_and_three_in_a_row_end_the_attempts(project, reference, capsys):
    project.run_here(scripted(dict.fromkeys([2, 4, 5, 6])), wer_every=1, exit_stage="combine")
    assert ["failure" in each for each in evaluations(project)] == [False, True, False, True, True, True]
    assert (
        "its process died (see exp/tiny/log/evaluate.6.log). Training goes on without"
        in capsys.readouterr().err
    )
    last = [read_model(each.exp / "train/12.safetensors").checksum for each in (project, reference)]
    assert last[0] == last[1]


def test_early_stopping_settles_on_the_best_checkpoint(project, capsys):
    project.options |= {"wer_every": 1, "early_stopping": 3, "num_blocks": 3}
    project.run_here(scripted({1: 30, 3: 20}))
    assert "stopping early" in capsys.readouterr().err
    assert max(record["iteration"] for record in project.records()) == 6
    third = weights_of(read_model(project.exp / "train/3.safetensors"))
    assert project.tensors() == {name: tensor.tobytes() for name, tensor in third.items()}
    assert project.run_here() == []

    project.run_here(stage=7, early_stopping=0, wer_every=0)
    assert max(record["iteration"] for record in project.records()) == 11
    with pytest.raises(KorchError, match="wer_every=0 turns off"):
        check_options({"early_stopping": 3, "wer_every": 0})


@pytest.mark.parametrize("graph", ["exp/tri3/graph", None])
def test_nnet2_is_followed_as_it_grows_and_without_a_graph_by_its_objective(kaldi_project, graph):
    kaldi_project.run(wer_every=1, wer_utterances=1, graph=graph, max_active=50, exit_stage="combine")
    records = list(read_records(Path("exp/nnet/evaluations.jsonl")))
    assert [each["iteration"] for each in records] == [1, 2, 3, 4, 5, 6]
    assert records[-1]["objective"] > records[0]["objective"]
    assert {each["wer"] is None for each in records} == {graph is None}
    assert Path("exp/nnet/best.safetensors").exists()


def test_a_real_evaluator_that_fails_or_hangs_changes_nothing_and_ends_with_its_run(finished, reference):
    finished.inject(jobs={f"{k}.1": ["await"] for k in (8, 9, 10)}, evaluations={"9": "fail", "10": "hang"})
    output = finished.run("train", stage=8, wer_every=1, cores=1)
    assert "the background WER failed: ZeroDivisionError: a bug" in output and "% after 8" in output
    assert evaluated(finished) == [8, 9] and best(finished) == 8
    last = [read_model(each.exp / "train/12.safetensors").checksum for each in (finished, reference)]
    assert last[0] == last[1]
    wait_until(lambda: not finished.processes())
