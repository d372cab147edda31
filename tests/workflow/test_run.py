import csv
import json
import os
import re
import subprocess
import sys

import pytest
import yaml

from orchestrator.experiment.checkpoints import Checkpoints


def test_an_experiment_has_the_documented_files(reference):
    exp = reference.exp
    schedule = list(csv.DictReader((exp / "schedule.tsv").read_text().splitlines(), delimiter="\t"))
    assert [int(row["jobs"]) for row in schedule] == [2, 2, 2, 3, 3, 3, 3, 3, 3, 4, 4, 4]
    planned = [(int(row["iteration"]), job) for row in schedule for job in range(1, int(row["jobs"]) + 1)]
    records = reference.records()
    assert sorted((record["iteration"], record["job"]) for record in records) == planned
    for record in records:
        assert record["device"] == "cpu" and record["start"] < record["end"] and record["objective"] < 0
        log = (exp / "log/train.{iteration}.{job}.log".format(**record)).read_text()
        assert "Overall average objective function is" in log and "# Ended (code 0)" in log
    frames = sum(int(line.split()[1]) for line in (exp / "features/train/utt2num_frames").open())
    assert sum(record["frames"] for record in records) == 6 * frames
    assert Checkpoints(exp / "train").kept() == [0, 4, 8, 10, 11, 12]
    assert not list((exp / "train/jobs").iterdir())

    ids = [line.split()[0] for line in (reference.directory / "data/test/text").open()]
    assert [line.split()[0] for line in (exp / "decode_test/hyp.txt").open()] == ids
    wer = (exp / "decode_test/wer").read_text().splitlines()[0]
    assert re.fullmatch(r"%WER \d+\.\d\d \[ \d+ / 11, \d+ ins, \d+ del, \d+ sub \]", wer)
    assert wer in reference.output and wer in (exp / "report.html").read_text()
    assert re.search(r"iteration 12/12, 4 jobs, objective -\d\.\d+, 0:00:00 left", reference.output)
    assert yaml.safe_load((exp / "config.yaml").read_text())["hidden_dim"] == 16
    assert "torch" in json.loads((exp / "environment.json").read_text())["versions"]


def test_one_core_gives_the_tensors_of_two_even_in_an_awkward_directory(project, reference):
    project.options["exp"] = 'exp/it\'s "a b" $HOME;x'
    assert "the slots are 1 CPU core" in project.run("combine", cores=1)
    assert {record["slot"] for record in project.records()} == {0}
    assert project.tensors() == reference.tensors()


def test_repeating_a_finished_command_does_nothing(finished):
    finished.run()
    before = finished.snapshot()
    output = finished.run()
    assert "Nothing to be done" in output and "%WER" in output
    # Only the cache of digests may grow, as files become old enough for it.
    assert {path.name for path, _ in finished.snapshot().items() - before.items()} <= {"digests.json"}


def test_the_resolved_options_serve_as_a_configfile(finished):
    finished.exp.rename(finished.directory / "exp/moved")
    finished.options = {"use_gpu": "no"}
    assert "Nothing to be done" in finished.run("--configfile", "exp/moved/config.yaml")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--config", "seed=1"], "--config is given twice"), (["--resources", "gpus=2"], "Write gpu=N.")],
)
def test_slips_that_snakemake_would_pass_over_are_errors(project, arguments, message):
    assert message in project.run(*arguments, status=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_epoch": 3}, "there is no option 'num_epoch'. Did you mean num_epochs?"),
        ({"recipe": "an4", "corpus": "nowhere"}, "corpus=nowhere: there is no such folder. Correct the path"),
        ({"num_jobs_initial": 9}, "num_jobs_initial=9 is above num_jobs_final=4"),
        ({"num_jobs_final": 30}, "set num_jobs_initial=2 num_jobs_final=24"),
        ({"exp": "."}, "a run would overwrite data"),
    ],
)
def test_bad_input_gets_a_short_error_before_any_job(project, options, message):
    output = project.run(status=1, **options)
    assert message in output and len(output.splitlines()) == 1
    assert not list(project.directory.rglob("stamps"))


def test_the_snakefile_and_the_help_do_not_import_torch():
    commands = "from orchestrator.cli import export, main, score, transcribe"
    code = f"import sys, orchestrator.workflow.hooks; {commands}; print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_a_step_has_one_blas_thread_whatever_snakemake_sets(tmp_path):
    code = (
        "from orchestrator.workflow.job import main; main('nowhere', 'egs.all', '32')\n"
        "import numpy, threadpoolctl; print({lib['num_threads'] for lib in threadpoolctl.threadpool_info()})"
    )
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "32", "OMP_NUM_THREADS": "32"}
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True)
    assert run.stdout == b"{1}\n"
