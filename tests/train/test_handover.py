import errno
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.base import latency
from orchestrator.base.shared_tensors import Attachments, SharedTensors
from orchestrator.errors import DamagedFileError
from orchestrator.experiment.model_file import read_model
from orchestrator.runtime.worker_state import WorkerState
from orchestrator.slots.worker import JobContext
from orchestrator.train import job, loop, merge_parts
from orchestrator.train.handover import Handover, copy_state
from orchestrator.train.job import run_steps
from orchestrator.train.merge_parts import count_parts, join_parts, merge_part
from orchestrator.train.tasks import Lending, MergePartTask, TrainTask
from tests.workflow.project import Project

OWNER = """from orchestrator.base.shared_tensors import SharedTensors
shared = SharedTensors.create({"a": ("<f4", (3,))})
shared.tensors["a"][:] = 1, 2, 3
print(*shared.address, flush=True)
input()"""


def mapped(name="korch-"):
    return Path("/proc/self/maps").read_text().count(f"memfd:{name}")


def test_memory_outlasts_a_killed_owner_only_while_it_is_used():
    with subprocess.Popen(
        [sys.executable, "-c", OWNER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        address, attachments = owner.stdout.readline().decode().split(), Attachments()
        shared = attachments.get(address)
        owner.kill()
    assert shared.tensors["a"].tolist() == [1, 2, 3]
    assert Attachments().get(address) is None
    del shared
    other = SharedTensors.create({})
    assert attachments.get(other.address) and not mapped(address[1])


def test_a_descriptor_that_is_used_again_is_not_mistaken():
    address = SharedTensors.create({}).address
    successor = SharedTensors.create({})
    assert successor.address[0] == address[0] and Attachments().get(address) is None


def give(handover, path, state, mark=1, seconds=0, **fields):
    task = TrainTask.model_construct(**{"output": path, "shared": Lending(mark, 30), **fields})
    return handover.give(state, {"steps": 1}, task, seconds)


def test_a_worker_lends_two_models_at_most_and_writes_any_others(tmp_path):
    handover, state, path = Handover(), {"a": torch.ones(3), "n": torch.tensor(7)}, tmp_path / "job"
    assert "shared" not in give(handover, path, state, seconds=31)[0]
    first, second, third = (give(handover, path, state)[0] for _ in range(3))
    assert first != second and third == {"checksum": read_model(path).checksum}
    outbox = Attachments().get(second["shared"]["address"])
    assert outbox.tensors["a"].tolist() == [1, 1, 1] and outbox.tensors["n"] == 7
    outbox.mark = 0
    assert give(handover, path, state)[0] == second
    assert give(handover, path, state, mark=2)[0] == first


@pytest.mark.parametrize("lead", [0, 16, 200])
def test_a_state_is_copied_in_place_wherever_it_lies(lead):
    memory = torch.arange(4096.0)
    target = memory[2048 + lead :][:6].view(2, 3).T
    copy_state({"a": target}, {"a": memory[:6].view(3, 2)})
    assert target.tolist() == [[0, 1], [2, 3], [4, 5]]


def merge_in_parts(folder, states, parts, spoil=lambda path: None):
    paths = [folder / f"job{number}" for number in range(len(states))]
    results = [
        give(Handover(), path, state, shared=None, parts=parts)[0]
        for path, state in zip(paths, states, strict=True)
    ]
    spoil(paths[-1])
    for part in range(parts):
        task = partial(MergePartTask, models=paths, part=part, parts=parts, output=folder / f"part{part}")
        merge_part(None, task(checksums=[each["parts"][part] for each in results]), JobContext())
    return join_parts([folder / f"part{part}" for part in range(parts)])


@given(st.lists(st.lists(st.integers(0, 4), max_size=2), min_size=1, max_size=4), st.integers(1, 7))
def test_parts_of_any_tensors_make_up_their_mean(tmp_path_factory, shapes, parts):
    random = torch.Generator().manual_seed(0)
    weights = [
        {f"w{n}": torch.randn(each, generator=random) for n, each in enumerate(shapes)} for _ in range(3)
    ]
    states = [{**each, "count": torch.tensor([number, 9])} for number, each in enumerate(weights)]
    mean, fields = merge_in_parts(tmp_path_factory.mktemp("parts"), states, parts)
    assert mean.pop("count").tolist() == [0, 9] and fields == {"steps": 1}
    for name in weights[0]:
        assert np.array_equal(mean[name], sum(each[name].numpy() for each in weights) / 3)


def test_damage_to_a_part_is_found(tmp_path):
    def spoil(path):
        path.write_bytes(path.read_bytes()[:-1] + b"x")

    with pytest.raises(DamagedFileError, match="job1"):
        merge_in_parts(tmp_path, [{"a": torch.ones(9)}] * 2, 3, spoil)


def test_workers_merge_where_there_are_many():
    assert [count_parts(*each) for each in [(18, 2), (2, 2), (18, 18), (8, 64), (256, 64)]] == [
        0,
        0,
        18,
        8,
        64,
    ]


SHORT = {"target": "train", "exit_stage": 3, "num_jobs_initial": 4}


def train(folder):
    project = Project.create(folder)
    project.run_here(**SHORT)
    return project


def checksums(project):
    return {
        (each["iteration"], each["job"]): (each["checksum"], each["parent"]) for each in project.records()
    }


def newest(project):
    return read_model(project.exp / "train/3.safetensors").checksum


@pytest.fixture(scope="module")
def in_memory(tmp_path_factory):
    return train(tmp_path_factory.mktemp("memory") / "project")


def test_records_name_the_checkpoints_that_were_written_behind_them(in_memory):
    assert checksums(in_memory)[2, 1][1] == read_model(in_memory.exp / "train/2.safetensors").checksum
    assert len({own for own, _ in checksums(in_memory).values()}) == 12


def test_a_host_without_shared_memory_gives_the_same_bits(in_memory, tmp_path, monkeypatch):
    def refuse(_):
        raise OSError(errno.ENOSYS, "")

    monkeypatch.setattr(os, "memfd_create", refuse)
    project = train(tmp_path)
    assert (newest(project), checksums(project)) == (newest(in_memory), checksums(in_memory))


def test_a_merge_by_the_workers_gives_the_same_bits(in_memory, tmp_path, monkeypatch):
    merged = []
    monkeypatch.setenv(latency.VARIABLE, "0")
    monkeypatch.setattr("orchestrator.workflow.worker.await_inputs", lambda *_: None)
    monkeypatch.setattr(loop, "count_parts", lambda *_: 3)
    monkeypatch.setattr(merge_parts, "merge_part", lambda *given: merged.append(1) or merge_part(*given))
    project = train(tmp_path)
    assert (newest(project), checksums(project), len(merged)) == (newest(in_memory), checksums(in_memory), 6)


def test_a_model_that_is_lost_with_its_worker_costs_only_its_job(in_memory, tmp_path, monkeypatch):
    def losing(worker, task, context, sound=job.train):
        # In a worker that is gone before the loop looks.
        doomed = task.output.match("1.4.safetensors")
        return sound(WorkerState(worker.device) if doomed else worker, task, context)

    monkeypatch.setattr(job, "train", losing)
    project = train(tmp_path)
    assert (newest(project), checksums(project)) == (newest(in_memory), checksums(in_memory))
    assert len(project.records()) == 13


def test_weights_that_a_last_step_has_ruined_are_found_in_the_sum(tmp_path, monkeypatch, capfd):
    def ruining(worker, network, optimizer, minibatches, task, context, **rest):
        result = run_steps(worker, network, optimizer, minibatches, task, context, **rest)
        if task.output.match("2.3.safetensors"):
            network.output.bias.data[0] = np.inf
        return result

    monkeypatch.setattr(job, "run_steps", ruining)
    project = train(tmp_path)
    assert "iteration 2: job 3 is left out of the merge, as its weights" in capfd.readouterr().err
    assert all(
        np.isfinite(each).all() for each in read_model(project.exp / "train/3.safetensors").tensors.values()
    )
