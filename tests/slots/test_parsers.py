"""Command lines, CUDA_VISIBLE_DEVICES, notices, messages and control groups."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import KorchError
from orchestrator.slots.cpus import cgroup_quotas
from orchestrator.slots.locks import Notice, parse_notice
from orchestrator.slots.protocol import decode, encode
from orchestrator.slots.runpl import JobArray, parse_arguments
from orchestrator.slots.visible import Gpu, select_visible

GPUS = [Gpu(index, uuid, "card", uuid) for index, uuid in enumerate(["GPU-aa1", "GPU-aa2", "GPU-b"])]
JSON = st.recursive(
    st.none() | st.integers() | st.text() | st.floats(allow_nan=False), st.lists, max_leaves=3
)


def test_options_may_stand_on_both_sides_of_the_range():
    line = "--gpu=2 -q all.q -tc 4 JOB=3:5 --max-jobs-run 9 --num-threads 2 JOB.log prog --gpu 7 A=1:2"
    assert parse_arguments(line.split()) == JobArray(
        "JOB.log", "prog --gpu 7 A=1:2 ", "JOB", range(3, 6), gpus=2, max_jobs_run=4
    )
    assert parse_arguments(["JOB=0", "log", "true"]).numbers == range(1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "a log file and a command are needed"),
        ("JOB=1:2 JOB.log", "a log file and a command are needed"),
        ("JOB=0:2 JOB.log true", "must start at 1"),
        ("JOB=3:2 JOB.log true", "not descend"),
        ("JOB=1: JOB.log true", "Is a shell variable unset"),
        ("JOB=1:2 log true", "Put JOB in its name"),
        ("--gpu log true", "--gpu needs a whole number"),
        ("--gpus 1 log true", "write --gpu 1"),
        ("-tc 0 log true", "-tc needs a whole number of 1 or more"),
        ("--pick some log true", "--pick is one of"),
        ("-pe smp", "-pe needs a value"),
    ],
)
def test_a_bad_command_line_is_explained(line, message):
    with pytest.raises(KorchError, match=message):
        parse_arguments(line.split())


@given(
    st.lists(st.sampled_from(["--gpu", "-l", "-pe", "-tc", "-V", "gpu=", "J=1:2", "J", "1", "²"]) | st.text())
)
def test_any_command_line_is_read_or_refused(words):
    with contextlib.suppress(KorchError):
        array = parse_arguments(words)
        assert array.log in words and array.command and array.numbers


@pytest.mark.parametrize(
    ("setting", "indices"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("-1", []),
        (" 2, 0", [2, 0]),
        ("0,2,-1,1", [0, 2]),
        ("1,9,0", [1]),
        ("1gpu2,2", [1, 2]),
        ("0,1,0", []),
        ("GPU-b,GPU-aa1", [2, 0]),
        ("GPU-aa", []),
        ("GPU-b,0", [2]),
    ],
)
def test_visible_devices_are_read_as_cuda_reads_them(setting, indices):
    assert [gpu.index for gpu in select_visible(GPUS, setting)] == indices


@given(st.lists(st.sampled_from(["0", "1", "2", "GPU-", "GPU-b", "MIG-"]) | st.text()))
def test_no_setting_selects_a_card_twice(entries):
    chosen = select_visible(GPUS, ",".join(entries))
    assert len(set(chosen)) == len(chosen)


NOTICE = Notice("run", False, ["GPU-b"], "ann", 1, "exp/a", 0.0)


@given(st.sampled_from([*vars(NOTICE), "from a later version"]), JSON)
def test_any_notice_is_skipped_or_printable(field, value):
    notice = parse_notice(json.dumps({**vars(NOTICE), field: value}).encode())
    assert str(notice).isprintable()
    assert field in vars(NOTICE) or notice == NOTICE


@given(st.binary(), JSON)
def test_a_message_survives_stray_output_before_it(noise, value):
    messages = map(decode, (noise + encode("done", result=value)).split(b"\n"))
    assert list(filter(None, messages)) == [{"korch": "done", "result": value}]


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, [2]),
        ("0::/outside", {"cpu.max": "50000 100000"}, [1]),
        ("2:cpu:/a", {"cpu/a/cpu.cfs_quota_us": "400000", "cpu/a/cpu.cfs_period_us": "100000"}, [4]),
        ("2:cpu:/\n3:memory:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_cpu_quotas_of_both_cgroup_versions(tmp_path, membership, files, quotas):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(cgroup_quotas(str(tmp_path / "membership"), str(tmp_path))) == quotas
