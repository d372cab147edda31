"""A user's rules beside korch's."""

import shutil

from tests.waiting import wait_until
from tests.workflow.project import DIGITS, ROOT, Project, cleaning_up, kill

READERS = """
    onstart:
        print("my own hook")

    rule of_wer:
        input: "exp/tiny/decode_test/wer"
        output: "wer.txt"
        params: label=config.get("label", "none")
        message: "my own message"
        shell: "(echo {params.label}; cat {input}) > {output}; echo of_wer >> ran"

    rule of_model:
        input: "exp/tiny/final.safetensors"
        output: "size.txt"
        run:
            shell("wc -c {input} > {output}; echo of_model >> ran")
"""


def test_a_rule_runs_after_korch_and_again_only_if_its_file_is_remade_or_it_has_changed(finished):
    def run(**options):
        (ran := finished.directory / "ran").write_text("")
        stamps = finished.stamp_times()
        output = finished.run("of_wer", "of_model", **options)
        return sorted([*ran.read_text().split(), *finished.redone_since(stamps)]), output

    finished.add_rules(READERS)
    wer = (finished.exp / "decode_test/wer").read_text()
    (finished.exp / "decode_test/wer").unlink()
    ran, output = run()
    assert ran == ["of_model", "of_wer", "score.test"]
    assert "my own hook" in output and "my own message" in output and "rule score.test" not in output
    assert "Wrote exp/tiny/decode_test/wer" in (finished.exp / "log/steps/score.test.log").read_text()

    # The times of korch's other files count for nothing.
    (finished.exp / "stamps/data.all.done").touch()
    assert run(label="new")[0] == ["of_wer"]
    assert (finished.directory / "wer.txt").read_text() == f"new\n{wer}"
    assert run(label="new", stage="score")[0] == ["of_wer", "score.test"]
    assert "there is no option 'lable'" in finished.run("of_wer", lable="new", status=1)


def test_a_killed_rule_is_incomplete_and_locked_as_in_any_workflow(finished):
    finished.add_rules("""
        rule slow:
            input: "exp/tiny/decode_dev/wer"
            output: "half.txt"
            shell: "echo half > {output}; sleep 600"
    """)
    finished.start("slow", stage="score")
    wait_until((finished.directory / "half.txt").exists)
    while processes := finished.processes():
        kill(processes)
    assert "IncompleteFilesException" in finished.run("slow", status=1)
    assert "LockException" in finished.run("slow", "--rerun-incomplete", status=1)


def test_snakemake_removes_none_of_korchs_files(finished):
    # The step fails once it has written the first of its outputs.
    (finished.exp / "stamps/score.test.done").unlink()
    (finished.exp / "decode_test/wer").unlink()
    (finished.exp / "decode_test/wer").mkdir()
    output = finished.run("-p", status=1)
    assert "Removing" not in output and (finished.exp / "decode_test/scores.txt").exists()
    assert "Failed: exp/tiny/decode_test/wer" in (finished.exp / "log/steps/score.test.log").read_text()

    finished.add_rules(READERS)
    (finished.directory / "size.txt").touch()
    before = finished.snapshot()
    assert "exp/tiny" not in finished.run("of_model", "all", "--delete-all-output")
    assert finished.snapshot() == before and not (finished.directory / "size.txt").exists()


def test_snakemakes_own_views_show_what_korch_would_do(finished):
    finished.run("--report", "report.html")
    page = (finished.directory / "report.html").read_text()
    assert "scores.txt" in page and "train.last" in page

    rows = [line.split("\t") for line in finished.run("--summary", stage="score").splitlines()]
    plans = {row[0]: row[2:] for row in rows}
    log = "exp/tiny/log/steps/combine.all.log"
    assert plans["exp/tiny/final.safetensors"] == ["combine.all", log, "ok", "no update"]
    assert plans["exp/tiny/decode_dev/wer"][-1] == "update pending"


def test_the_example_makes_its_data_first_and_has_an_experiment_for_each(tmp_path):
    with cleaning_up(Project(tmp_path)) as project:
        shutil.copy(ROOT / "examples/learning_curve.smk", tmp_path / "Snakefile")
        shutil.copytree(DIGITS.parent, tmp_path / "recipes/digits")
        for name in ("train", "lexicon", "lm", "exp", "dev", "test"):
            del project.options[name]
        project.options |= {"num_epochs": 1, "num_jobs_final": 2, "search": "greedy", "lm_weights": None}
        project.options["word_insertion_penalties"] = None
        assert "speakers_3_train.last" in project.run("-n", speakers="[2,3]")

        # All but the scores are made in this process, which is faster, from data that is then removed.
        project.run("data/speakers_2", "data/speakers_3", speakers="[2,3]")
        names = ["speakers_2", "speakers_3"]
        for name in names:
            project.run_here(target="decode", recipe="digits", train=f"data/{name}", exp=f"exp/{name}")
        models = {path: path.stat().st_ctime_ns for path in tmp_path.glob("exp/*/final.safetensors")}
        shutil.rmtree(tmp_path / "data")

        project.run(speakers="[2,3]")
        wers = [tmp_path / f"exp/{name}/decode_test/wer" for name in names]
        lines = [f"{wer.relative_to(tmp_path)}:{wer.read_text().splitlines()[0]}" for wer in wers]
        assert (tmp_path / "exp/curve.txt").read_text().splitlines() == lines
        assert len(models) == 2 and all(path.stat().st_ctime_ns == time for path, time in models.items())
