"""An nnet2 model to start from is fed what it was trained on."""

import shutil
from contextlib import chdir, redirect_stderr
from pathlib import Path

import numpy as np
import pytest

from orchestrator.errors import KorchError
from orchestrator.kaldi.alignments import read_alignments
from orchestrator.objectives.nnet2.inputs import KaldiRecipe
from orchestrator.recipe.resolve import resolve_options
from tests.kaldi.archives import read_matrices
from tests.workflow import made_up_recipe as recipe

WAYS = {
    "none": ({"cmvn_opts": "--norm-means=false"}, "--norm-means=false --norm-vars=false"),
    "vars": ({"cmvn_opts": "--norm-vars=true"}, "--norm-means=true --norm-vars=true"),
    "utterance": ({"cmvn": "utterance"}, "--norm-means=true --norm-vars=false --per-utterance=true"),
    "sre10": ({"script": "sre10"}, "--norm-vars=false --center=true"),
    "plain": ({}, "--norm-means=true --norm-vars=false"),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with chdir(directory := tmp_path_factory.mktemp("recipe")):
        recipe.write_recipe()
        for way, (flags, _) in WAYS.items():
            with open(f"{way}.log", "w") as log, redirect_stderr(log):
                recipe.run(way, **flags)
    return directory


@pytest.fixture(autouse=True)
def copy(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "copy"))


def dev_objective(output):
    return float(output.rpartition("dev objective ")[2].split()[0])


@pytest.mark.parametrize("way", WAYS)
def test_a_model_scores_as_it_did_whatever_the_alignments_were_made_with(way, capsys):
    Path("ali/cmvn_opts").write_text("--norm-means=false" if way == "plain" else "--norm-means=true")
    recipe.run(init_model=f"{way}/final.mdl", num_epochs=0)
    assert dev_objective(capsys.readouterr().err) == dev_objective(Path(f"{way}.log").read_text())
    assert Path("exp/cmvn_opts").read_text() == f"{WAYS[way][1]}\n"


def test_the_workflows_own_options_take_it_too_and_an_empty_file_means_kaldis_defaults():
    assert resolve_options({"objective": "ce", "train": "d", "init_model": "none/final.mdl"}).cmvn == "none"
    Path("ali/cmvn_opts").write_text("--norm-vars=true")
    Path("plain/cmvn_opts").write_text("\n")
    assert not recipe.plan(init_model="plain/final.mdl").options.norm_vars


def test_other_input_is_refused():
    def refused(message, way, **flags):
        with pytest.raises(KorchError, match=message):
            recipe.run(init_model=f"{way}/final.mdl", **flags)
        assert not Path("exp/train").exists()

    refused("Set cmvn=none norm_vars=false", "none", cmvn="speaker")
    refused("Set cmvn=speaker norm_vars=true", "vars", cmvn_opts="--norm-vars=false")
    refused("Set cmvn=speaker norm_vars=false", "plain", script="sre10")
    refused("Set cmvn=sliding norm_vars=false", "sre10", cmvn="speaker")
    Path("vars/final.mat").touch()
    refused("--feat-type lda", "vars")
    for way, wrong, right in (("none", "speaker", "none"), ("plain", "none", "speaker")):
        Path(way, "cmvn_opts").unlink()
        refused(f"its LDA shows .* set cmvn={right}", way, cmvn=wrong)
        assert recipe.plan(init_model=f"{way}/final.mdl", cmvn=right).survey().pending


def test_an_experiment_that_trained_on_other_input_stays_finished(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(KaldiRecipe, "_find_unlike_input", lambda *_: None)
        recipe.run(init_model="none/final.mdl", cmvn="speaker")
    assert recipe.run(init_model="none/final.mdl") == []
    assert "exp goes on as it began" in capsys.readouterr().err


def test_kaldi_does_not_take_a_speakers_mean_for_an_utterances(kaldi):
    line = "apply-cmvn $(cat copy/{}/cmvn_opts) --utt2spk=ark:{d}/utt2spk scp:{d}/cmvn.scp scp:{d}/feats.scp"
    kaldi(line.format("plain", d="copy/data/train") + " ark:/dev/null")
    with pytest.raises(AssertionError, match="Invalid option --per-utterance"):
        kaldi(line.format("utterance", d="copy/data/train") + " ark:/dev/null")
    with pytest.raises(AssertionError, match="Invalid option --center"):
        kaldi(line.format("sre10", d="copy/data/train") + " ark:/dev/null")


def test_the_sre10_recipes_tools_get_from_the_model_what_korch_does(kaldi):
    assert "FixedScale" in kaldi("nnet-am-info copy/plain/final.mdl")
    assert "FixedScale" not in kaldi("nnet-am-info copy/sre10/final.mdl")
    kaldi(
        "cd copy; apply-cmvn-sliding $(cat sre10/cmvn_opts) scp:sre10/features/dev/feats.scp ark:- | "
        "nnet-am-compute --apply-log=true --chunk-size=256 sre10/final.mdl ark:- ark:posteriors.ark"
    )
    pdfs = {key: ids // 2 - 1 for key, ids in read_alignments(Path("ali/ali.1.gz"))}
    scores = [rows[range(len(rows)), pdfs[key]] for key, rows in read_matrices(Path("posteriors.ark"))]
    ours = dev_objective(Path("sre10.log").read_text())
    assert np.concatenate(scores).mean() == pytest.approx(ours, abs=1e-3)


@pytest.mark.parametrize("script", ["sre10", "steps"])
def test_the_statistics_that_the_sre10_recipe_leaves_behind_stop_nothing(script, capsys):
    earlier = {key: each[:, :13] for key, each in recipe.compute(recipe.MFCC).items()}
    recipe.write_matrices("data/train/cmvn", recipe.statistics(earlier))
    assert "given.train" in recipe.run(script=script, exit_stage="train")
    assert ("cmvn.scp has statistics of other" in capsys.readouterr().err) == (script == "steps")
