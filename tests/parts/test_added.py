"""Parts that another package adds, each by one file of `toys/` and one entry point."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from orchestrator.errors import KorchError
from orchestrator.experiment.model_file import read_model
from orchestrator.options import check_options
from orchestrator.stages.step import Context
from tests.workflow import in_process
from tests.workflow.project import ROOT, Project

ENTRY_POINTS = """
[korch.model]
mlp = tests.parts.toys.network:MlpSpec
hub:NAME = tests.parts.toys.network:MlpSpec
[korch.objective]
blankless = tests.parts.toys.objective:Blankless
signs = tests.parts.toys.own_examples:Signs
[korch.units]
endings = tests.parts.toys.units:Endings
[korch.feature_type]
waveform = tests.parts.toys.front_end:Waveform
"""
TOYS = {"model": "mlp", "objective": "blankless", "units": "endings", "feature_type": "waveform"}


def installed(project, entry_points, *arguments):
    """Runs Python where a package with these entry points is installed."""
    (folder := project.directory / "site/toys-1.dist-info").mkdir(parents=True)
    (folder / "METADATA").write_text("Name: toys\nVersion: 1\n")
    (folder / "entry_points.txt").write_text(entry_points)
    env = {**project.env, "PYTHONPATH": os.pathsep.join([str(folder.parent), str(ROOT)])}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=project.directory, env=env, capture_output=True, text=True)


def test_added_parts_train_and_decode(project):
    done = installed(project, ENTRY_POINTS, __file__)
    assert done.returncode == 0, done.stderr


def test_a_part_that_cannot_be_loaded_is_a_short_error(project):
    done = installed(project, "[korch.model]\nmlp = gone:Spec", "-m", "orchestrator", "check", "data/train")
    assert done.returncode and "model=mlp cannot be loaded from gone:Spec" in done.stderr
    assert "Traceback" not in done.stderr


def check_their_options():
    for given, message in [
        ({"activation": "tanh"}, "no meaning with model=tdnn. Set it to relu, or set model=mlp."),
        ({"model": "mlp", "activation": "step"}, "it should be 'relu' or 'tanh'"),
        ({"blank_cost": 1}, "no meaning with objective=ctc. Leave it out, or set objective=blankless."),
        ({"units": "phones", "num_endings": 2}, "no meaning with units=phones"),
        ({"objective": "ce", "model": "mlp"}, "model=mlp does not go with objective=ce"),
    ]:
        with pytest.raises(KorchError, match=message):
            check_options(given)
    assert check_options({"model": "hub:large", "activation": "tanh"}).dropout == 0


def check_their_training(project):
    project.options |= TOYS | {"lexicon": None, "activation": "tanh", "num_endings": 2, "num_epochs": 2}
    project.run_here(target="egs")
    # A real worker trains, which has only the entry points to go by.
    pool, run = Context.pool, in_process.run_step

    def run_blocks_on_slots(context):
        with mock.patch.object(Context, "pool", pool if context.step.is_block else Context.pool):
            run(context)

    with mock.patch.object(in_process, "run_step", run_blocks_on_slots):
        assert "score.test" in project.run_here()
    records = sorted(project.records(), key=lambda each: (each["iteration"], each["job"]))
    assert records[0]["host"] != "here"
    model = read_model(project.exp / "final.safetensors")
    network = model.fields["network"]
    assert (network["activation"], network["cmvn"], network["feature_dim"]) == ("tanh", "none", 160)
    first = read_model(project.exp / "train/0.safetensors")
    assert (model.tensors["hidden.weight"] != first.tensors["hidden.weight"]).all()
    assert sum(len(unit) == len("NE<space>") for unit in network["units"]) == 2

    assert project.run_here() == []
    assert "train.last" not in project.run_here(search="greedy")
    with pytest.raises(KorchError, match=r"blank_cost was 0.1, and is now 3.0"):
        project.run_here(blank_cost=3)
    project.run_here(blank_cost=3, exp="exp/costly", target="train")
    costly = next(each for each in project.records("exp/costly") if each["job"] == 1)
    assert costly["objective"] < records[0]["objective"] - 0.05


def check_an_objective_without_a_corpus(project):
    project.options = {"objective": "signs", "model": "mlp", "train": "nowhere", "exp": "exp/signs"}
    project.options |= {"num_jobs_initial": 1, "num_jobs_final": 2, "initial_effective_lrate": 0.05}
    assert project.run_here() == ["train.schedule", "train.last", "combine.all", "report.all"]
    assert project.records()[-1]["objective"] > -0.1
    assert project.run_here() == []


if __name__ == "__main__":
    check_their_options()
    check_their_training(Project(Path.cwd()))
    check_an_objective_without_a_corpus(Project(Path.cwd()))
