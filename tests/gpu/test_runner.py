"""The bundle's own logic, with toy parts."""

import sys
import tarfile
from pathlib import Path

import pytest

from tests.gpu import checks
from tests.gpu.pack import needed
from tests.gpu.runner import Part, Runner
from tests.gpu.speech import CORPUS, cut_corpus
from tests.gpu.training import lacking_fast_paths, pace
from tests.slots.processes import is_alive


def shell(name, line, seconds=60, **options):
    return Part(name, ["sh", "-c", line], seconds, **options)


def run(tmp_path, stages, seconds=120):
    passed = Runner(stages, tmp_path, tmp_path / "scratch", seconds).run()
    summary = (tmp_path / "summary.txt").read_text()
    table = summary.split("\n\n")[-2].splitlines()
    return passed, summary, {row.split()[0]: " ".join(row.split()[1:-2]) for row in table}


def test_parts_that_fail_or_hang_stop_no_other_and_leave_no_process(tmp_path):
    daemon = f"setsid sleep 600 & echo $! >> {tmp_path}/pids"
    failing = shell("failing", f"{daemon}; echo the cause >&2; exit 3")
    hanging = Part("hanging", [sys.executable, "-c", "import time; time.sleep(600)"], 1)
    skipping = shell("skipping", "echo skipped", expect="^ratio")
    good = shell("good", "echo ratio $FIGURE; echo chatter >&2", expect="^ratio", environment={"FIGURE": "2"})
    passed, summary, verdicts = run(tmp_path, [[[failing, skipping], [hanging]], [[good]]])
    assert verdicts == {
        "failing": "failed",
        "skipping": "gave no result",
        "hanging": "timed out",
        "good": "passed",
    }
    assert not passed and summary.endswith("FAILED: failing, skipping, hanging\n")
    assert "the cause" in summary and "ratio 2" in summary and "chatter" not in summary
    assert not is_alive((tmp_path / "pids").read_text().strip())
    with tarfile.open(tmp_path / "logs.tar.gz") as logs:
        assert logs.extractfile("logs/good/errors.txt").read() == b"chatter\n"


def test_lanes_run_side_by_side_and_stages_in_turn(tmp_path):
    def meeting(name, other):
        return shell(
            name, f"cd {tmp_path}; touch {name}; until [ -e {other} ]; do sleep 0.02; done; touch {name}.end"
        )

    after = shell("after", f"cd {tmp_path}; test -e a.end -a -e b.end")
    passed, summary, _ = run(tmp_path, [[[meeting("a", "b")], [meeting("b", "a")]], [[after]]])
    assert passed and summary.endswith("PASSED\n")


def test_no_part_runs_past_the_end_of_the_whole(tmp_path):
    passed, _, verdicts = run(
        tmp_path, [[[shell("slow", "exec sleep 600", 600)]], [[shell("late", "true")]]], 0.5
    )
    assert not passed and verdicts == {"slow": "timed out", "late": "not run"}


def test_the_last_stage_has_two_minutes_even_if_all_before_it_hang():
    *earlier, _ = checks.stages(Path("out"), Path("scratch"), {})
    longest = [max(sum(part.seconds for part in lane) for lane in stage) for stage in earlier]
    assert sum(longest) + 120 <= checks.SECONDS < 8 * 60


def test_the_busy_share_counts_the_gaps_between_jobs_and_nothing_outside_them():
    jobs = [{"start": start, "end": start + 4, "frames": 500_000, "device_seconds": 3} for start in (10, 16)]
    figures = pace(jobs, [(9, 0), (11, 100), (15, 20), (17, None), (19, 90), (21, 0)])
    assert list(figures.values()) == pytest.approx([10, 70, 60, 100_000, 1000])


def test_one_job_on_a_plain_path_is_noticed():
    fast = {"precision": "bf16", "fast_paths": ["fused", "graph", "kernel"]}
    assert not lacking_fast_paths([fast, {"precision": "fp32", "fast_paths": ["graph", "kernel"]}])
    assert lacking_fast_paths([fast, {**fast, "fast_paths": ["kernel"]}, fast]) == ["fused", "graph"]


def test_the_wheels_are_all_that_is_required_less_what_the_host_has():
    names = set(needed(["torch", "soundfile", "pytest-xdist"], "3.12"))
    assert {"soundfile", "cffi", "pycparser", "execnet"} <= names and not names & {"torch", "numpy", "sympy"}


def test_a_part_of_the_corpus_keeps_to_its_bytes_and_has_its_words(shared, tmp_path):
    cut_corpus(shared / CORPUS, tmp_path, {"train-clean-5": 300_000})
    audio = list(tmp_path.glob("train-clean-5/*/*/*.opus"))
    lines = [line.split() for path in tmp_path.rglob("*.trans.txt") for line in path.read_text().splitlines()]
    assert 200_000 < sum(path.stat().st_size for path in audio) <= 300_000
    assert sorted(path.stem for path in audio) == sorted(line[0] for line in lines)
    words = {word.lower() for line in lines for word in line[1:]}
    listed = {entry.split()[0] for entry in (tmp_path / "cmudict.dict").read_text().splitlines()}
    assert "the(2)" in listed and len(words & listed) > 0.9 * len(words) and len(listed) < 2 * len(words)
