"""LF-MMI through the workflow."""

import json
import random
import re
from contextlib import chdir
from unittest import mock

import numpy as np
import pytest
import soundfile
from safetensors.numpy import load_file

from orchestrator.cli import check
from orchestrator.cli.forecast import Forecast
from orchestrator.corpus.table import read_table
from orchestrator.errors import KorchError
from orchestrator.experiment.model_file import read_model
from orchestrator.inference import Transcriber, export_model
from orchestrator.recipe.resolve import resolve_options
from orchestrator.slots.cpus import usable_cores
from orchestrator.staleness.run import Run
from tests.networks.test_tdnnf import unevenness
from tests.workflow.in_process import OwnPool
from tests.workflow.killing import run_with_kills
from tests.workflow.project import Project

CHAIN = {"objective": "lfmmi", "bottleneck_dim": 8, "min_biphone_count": 3, "num_epochs": 3}


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """The tiny project on one slot, unbroken. Read it only."""
    project = Project.create(tmp_path_factory.mktemp("chain"))
    project.options |= CHAIN
    project.run_here()
    return project


def test_two_slots_and_kills_give_the_tensors_of_one_slot(chain, project):
    project.options |= CHAIN
    project.run_here(target="egs")
    project.options["exit_stage"] = "decode"
    kills = run_with_kills(project, random.Random(0), [("train", "train.last")] * 2)
    assert kills and project.tensors() == chain.tensors(), kills
    outputs = "".join(path.read_text() for path in project.directory.glob("output.*.txt"))
    assert f"the slots are {min(2, usable_cores())} CPU core" in outputs


def test_merged_and_combined_models_are_semi_orthogonal(chain):
    paths = [chain.exp / "final.safetensors", *chain.exp.glob("train/*.safetensors")]
    assert len(paths) > 3
    assert max(unevenness(load_file(path)["layers.0.semi_orthogonal"]) for path in paths) < 1e-5


def test_what_a_change_redoes(chain, tmp_path, monkeypatch):
    lexicon = chain.copy(tmp_path / "copy").directory / "data/lexicon.txt"
    monkeypatch.chdir(tmp_path / "copy")

    def redone(**changes):
        pending = Run(resolve_options({**chain.options, **changes, "stage": "train"})).survey().pending
        return {"egs.all", "graph", "train.last"}.intersection(pending)

    everything = {"egs.all", "graph", "train.last"}
    assert redone(xent_regularize=0) == {"train.last"}
    assert redone(phone_lm_order=2) == {"egs.all", "train.last"}
    assert redone(phone_context="monophone") == everything
    assert redone(objective="ctc", model="tdnnf", min_biphone_count=100) == everything
    word, *phones = lexicon.read_text().splitlines()[0].split()
    lexicon.write_text(lexicon.read_text() + " ".join([word, *phones, phones[0]]))
    assert redone() == everything


def test_a_plan_measures_steps_on_the_real_graphs(chain):
    with chdir(chain.directory), mock.patch("orchestrator.cli.forecast.open_pool", lambda *_: OwnPool()):
        cost = Forecast(resolve_options(chain.options), 1, 0).measure()
    stored = read_model(chain.exp / "train/0.safetensors").tensors
    assert cost.model_bytes == sum(tensor.nbytes for tensor in stored.values())


def test_it_learns_from_characters_and_its_export_transcribes(tmp_path):
    project = Project.create(tmp_path / "project", train=slice(0, 260), test=slice(0, 13))
    project.options |= {
        **CHAIN,
        **dict.fromkeys(["lexicon", "lm", "dev"]),
        "hidden_dim": 64,
        "bottleneck_dim": 32,
        "num_hidden_layers": 3,
        "xent_score_weight": 0.5,
        "num_epochs": 6,
        "num_jobs_initial": 1,
        "num_jobs_final": 1,
        "samples_per_iter": 20000,
        "minibatch_size": 8,
        "initial_effective_lrate": 0.01,
        "min_biphone_count": 50,
        "wer_every": 6,
    }
    project.run_here()
    assert project.wer() < 25
    assert json.loads((project.exp / "evaluations.jsonl").read_text().splitlines()[-1])["wer"] < 50
    export_model(project.exp, tmp_path / "out")
    clips = sorted(project.directory.glob("data/audio/f3-*.wav"))
    found = Transcriber(tmp_path / "out").files(clips, same_speaker=True)
    expected = read_table(project.exp / "decode_test/hyp.txt", str)
    assert [each.text for each in found] == [expected[clip.stem] for clip in clips]


@pytest.mark.parametrize(("objective", "left_out"), [("ctc", ["four", "three"]), ("lfmmi", ["three"])])
def test_doubled_letters_need_no_blank(objective, left_out, tmp_path, capsys):
    """AAA and its word's end are four units."""
    for name, outputs in ("three", 3), ("four", 4), ("nine", 9):
        soundfile.write(tmp_path / f"{name}.wav", np.zeros(480 * outputs + 240), 16000)
    rows = (f"{name}.wav,1,AAA\n" for name in ("three", "four", "nine"))
    (tmp_path / "train.csv").write_text("wav_filename,wav_filesize,transcript\n" + "".join(rows))
    check.main([str(tmp_path / "train.csv"), f"objective={objective}"])
    assert sorted(re.findall(r"([a-z]+) is too short", capsys.readouterr().out)) == left_out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "lfmmi", "search": "greedy"}, "Set search to beam"),
        ({"objective": "lfmmi", "hidden_dim": 16}, "bottleneck_dim=64 is wider"),
        ({"objective": "lfmmi", "xent_score_weight": 1, "xent_regularize": 0}, "leaves untrained"),
        ({"xent_regularize": 0.2}, "set objective=lfmmi"),
    ],
)
def test_options_that_do_not_fit(options, message):
    with pytest.raises(KorchError, match=message):
        resolve_options({"train": "data", **options})
