"""40 MFCCs are not taken for 40 mel energies, nor for MFCCs of another config."""

import json
import re
import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import pytest

from orchestrator.cli import check
from orchestrator.corpus.data_dir import write_data_dir
from orchestrator.errors import KorchError
from orchestrator.experiment.model_file import read_model
from orchestrator.features.kinds import deviations_of, kind_of_model
from orchestrator.inference import Transcriber, export_model
from tests.workflow import made_up_recipe as recipe
from tests.workflow.made_up_recipe import FBANK, MFCC, compute, digits, write_features
from tests.workflow.project import DIGITS, ROOT, Project

HIRES = {"feature_type": "mfcc", "feature_config": ROOT / "conf/mfcc_hires.conf"}
CONFIGS = {
    "mfcc": MFCC,
    "fbank": FBANK,
    "narrow": replace(MFCC, settings=MFCC.settings | {"low-freq": 40.0}),
    "energy": replace(MFCC, settings=MFCC.settings | {"use-energy": True}),
}


def train(**options):
    project = Project(Path.cwd())
    project.options |= {"lexicon": DIGITS / "lexicon.txt", "lm": None, "dev": None, "test": None}
    project.options |= {"num_epochs": 1, "num_jobs_initial": 1, "num_jobs_final": 1, "search": "greedy"}
    return project.run_here(**{"lm_weights": None, "word_insertion_penalties": None, **options})


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    with chdir(directory := tmp_path_factory.mktemp("kinds")):
        for name, config in CONFIGS.items():
            write_features(name, matrices := compute(config))
            write_features(f"{name}_heard", matrices, keeps_audio=True)
        write_features("rescaled", {key: each - 20 for key, each in compute(FBANK).items()})
        write_data_dir(Path("audio"), digits("test"))
        train(train="mfcc", test="audio", exp="on_mfcc", **HIRES)
    return directory


@pytest.fixture(autouse=True)
def copy(made, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(made, tmp_path / "copy"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("mfcc test=audio", "train set's feats.scp holds MFCCs. .* feature_type=mfcc feature_config=FILE"),
        ("mfcc_heard dev=audio", "dev set's audio would get 40 mel energies"),
        ("audio test=mfcc", "mfcc set's feats.scp holds MFCCs"),
        ("fbank_heard test=audio HIRES", "holds mel energies. .* feature_type=fbank"),
        (f"fbank test=audio feature_config={ROOT}/conf/mfcc_hires.conf", "holds mel energies"),
        (f"mfcc test=audio feature_config={ROOT}/conf/mfcc_hires.conf", None),
        ("fbank test=mfcc", "the mfcc set has MFCCs, and the training data mel energies"),
        ("narrow_heard test=audio HIRES", "is not what that gives for its own audio"),
        ("energy_heard test=audio HIRES", "is not what that gives for its own audio"),
        ("rescaled test=audio", "looks unlike them"),
        (f"rescaled test=audio feature_config={ROOT}/conf/fbank.conf", None),
        ("mfcc test=audio HIRES", None),
        ("mfcc_heard test=audio HIRES", None),
        ("fbank test=audio", None),
        ("audio test=fbank_heard", None),
        ("mfcc test=mfcc_heard", None),
    ],
)
def test_sets_must_be_known_or_seen_to_be_alike(line, message, capsys):
    hires = [f"{name}={value}" for name, value in HIRES.items()]
    check.main([*(w for word in line.split() for w in (hires if word == "HIRES" else [word])), "--json"])
    problems = json.loads(capsys.readouterr().out)["problems"]
    found = [each["message"] for each in problems if each["kind"] == "unlike-features"]
    assert len(found) == bool(message) and all(re.search(message, each) for each in found), found
    assert all(each["severity"] == "error" for each in problems if each["kind"] == "unlike-features")


@pytest.mark.parametrize("line", ["odd test=audio", "fbank test=odd", "odd init_model=on_fbank"])
def test_a_guess_does_not_lock_out_who_names_the_features(line):
    """These mel energies vary as cepstra do."""
    scale = deviations_of(list(compute(MFCC).values()))
    write_features("odd", {key: each * scale for key, each in compute(FBANK).items()})
    if "on_fbank" in line:
        train(train="fbank", exp="on_fbank")
    assert check.main(line.split()) == 1
    assert check.main([*line.split(), "feature_type=fbank", f"feature_config={ROOT}/conf/fbank.conf"]) == 0


def test_a_run_is_refused_also_when_only_the_config_has_changed():
    for options in ({"exp": "new"}, {"exp": "on_mfcc", "stage": "train"}):
        with pytest.raises(KorchError, match="holds MFCCs"):
            train(train="mfcc", test="audio", **options)
    assert Path("on_mfcc/final.safetensors").exists()


def test_a_model_takes_no_features_of_the_other_kind(capsys):
    refusal = "was trained on MFCCs, and these features are mel energies"
    export_model("on_mfcc", "out")
    Transcriber("out", fbank_config=ROOT / "conf/fbank.conf")
    assert re.search(f"warning: .*{refusal}.* --mfcc-config", capsys.readouterr().err)
    transcriber = Transcriber("out", mfcc_config=HIRES["feature_config"])
    assert len(transcriber.data_dir("audio")) == len(transcriber.data_dir("mfcc")) == 20
    with pytest.raises(KorchError, match=refusal):
        Transcriber("out").data_dir("fbank")
    # The guess yields to who names the features.
    assert len(transcriber.data_dir("fbank")) == 20
    with pytest.raises(KorchError, match=f"{refusal}.* feature_type=mfcc"):
        train(train="audio", init_model="on_mfcc", exp="tuned")


@pytest.mark.parametrize(("config", "other"), [(MFCC, "fbank"), (FBANK, "mfcc")])
def test_an_nnet2_model_shows_its_kind_in_its_lda(config, other):
    recipe.write_recipe(config)
    recipe.run()
    model = read_model(Path("exp/final.safetensors"))
    assert kind_of_model(model.fields["network"], model.tensors) == config.kind
    with pytest.raises(KorchError, match="Give the features that it was trained on"):
        recipe.plan("tuned", other, init_model="exp/final.mdl").survey()
    recipe.plan("tuned", other, init_model="exp/final.mdl", guess_feature_kind=False).survey()
