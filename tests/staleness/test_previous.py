"""Training that is replaced stays a model, and comes back when it fits again."""

import itertools
import os
import shutil
import tarfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

from orchestrator.errors import KorchError
from orchestrator.inference import Transcriber, export_model
from orchestrator.kaldi.nnet2 import read_nnet2
from orchestrator.monitor.run_state import look_at
from orchestrator.recipe.autotune import fitted_defaults
from orchestrator.recipe.resolve import resolve_options
from orchestrator.staleness.run import Run
from orchestrator.train.loop import Trainer
from tests.experiment.store_release import command
from tests.workflow.in_process import carry_out
from tests.workflow.project import ROOT

EXP = Path("exp/tiny")
KEPT = EXP / "previous/1"


@contextmanager
def edited(name, old=" ", new=" ONE "):
    text = Path(name).read_text()
    Path(name).write_text(text.replace(old, new, 1))
    yield
    Path(name).write_text(text)


def no_training():
    return mock.patch.object(Trainer, "_iterate", side_effect=AssertionError("it trains"))


def results(root=EXP):
    patterns = "*.safetensors", "train/*.safetensors", "jobs.jsonl", "decode_*/wer", "log/train.*"
    return {path.relative_to(root): path.read_bytes() for each in patterns for path in root.glob(each)}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dev": None}, "dev=data/dev was left out"),
        ({"lexicon": None}, "lexicon=data/lexicon.txt was left out"),
        ({"hidden_dim": 8, "stage": "train"}, "hidden_dim was 16, and is now 8"),
    ],
    ids=str,
)
def test_a_changed_option_is_named_and_going_back_trains_nothing(trained, capsys, change, cause):
    before = results()
    assert "train.last" in trained.run_here(target="train", **change)
    assert f"kept in {KEPT}, with its checkpoints: {cause}" in capsys.readouterr().err
    assert results(KEPT) == before != results()
    with no_training():
        assert "combine.all" not in trained.run_here()
    assert results() == results(KEPT) == before and trained.run_here() == []
    with no_training():
        trained.run_here(target="train", **{**change, "stage": None})
    assert sorted(os.listdir(EXP / "previous")) == ["1", "2"]


@pytest.mark.parametrize("exit_stage", [None, 2], ids=["finished", "half-trained"])
def test_every_command_takes_what_was_set_aside(trained, capsys, exit_stage):
    final = trained.tensors()
    if exit_stage:
        shutil.rmtree(EXP)
        trained.run_here(exit_stage=exit_stage)
    first = Path("data/train/text").read_text().split()[0]
    with edited("data/train/text"):
        trained.run_here(target="data")
    assert f"the train set's transcripts changed, such as that of {first}" in capsys.readouterr().err
    assert not list(EXP.glob("train/*.safetensors")) and not (EXP / "final.safetensors").exists()

    export_model(KEPT, "exported")
    heard = [
        [each.words for each in Transcriber(model).data_dir("data/test")] for model in (KEPT, "exported")
    ]
    assert heard[0] == heard[1] and len(heard[0]) == 4
    status = look_at(KEPT)
    assert (status.run.state, status.iteration) == (("stopped", 2) if exit_stage else ("finished", 4))
    trained.run_here(exp="exp/tuned", init_model=KEPT, exit_stage=1)

    with no_training():
        trained.run_here(exit_stage=2)
    count = len(trained.records())
    trained.run_here()
    assert {each["iteration"] for each in trained.records()[count:]} == ({2, 3} if exit_stage else set())
    assert trained.tensors() == final


def test_a_half_trained_nnet2_model_is_kept_in_kaldis_format_too(kaldi_project):
    kaldi_project.run(exit_stage=3)
    kaldi_project.run(stage=-2, exit_stage=1)
    assert read_nnet2(Path("exp/nnet/previous/1/final.mdl")).transitions.num_pdfs
    assert "train.last" in kaldi_project.run(
        exp="exp/tuned", init_model="exp/nnet/previous/1/final.mdl", exit_stage=1
    )


def test_a_retrained_init_model_is_named_and_its_old_one_brings_the_training_back(trained, capsys):
    trained.run_here(exp="exp/tuned", init_model=EXP, target="combine")
    before = results(Path("exp/tuned"))
    trained.run_here(seed=5, stage="train", target="combine")
    trained.run_here(exp="exp/tuned", init_model=EXP, target="data")
    assert f"init_model={EXP} is no longer the model that training started from" in capsys.readouterr().err
    with no_training():
        trained.run_here(exp="exp/tuned", init_model=KEPT, target="combine")
    assert results(Path("exp/tuned")) == before


def test_asking_to_train_again_outlasts_the_run_that_asked(trained):
    (bare := KEPT / "final.safetensors").parent.mkdir(parents=True)
    shutil.copy(EXP / "final.safetensors", bare)
    trained.run_here(stage="features", target="egs")
    assert "train.last" in trained.run_here(target="train")
    assert list(KEPT.iterdir()) == [bare] and (EXP / "previous/2/train/4.safetensors").exists()


def through_a_tool(body):
    tool = Path("tool")
    if not tool.exists():
        for listing in Path().glob("data/*/wav.scp"):
            rows = (line.split() for line in listing.read_text().splitlines())
            listing.write_text("".join(f"{key} ./tool {path} |\n" for key, path in rows))
    tool.write_text(f"#!/bin/sh\n{body}\n")
    tool.chmod(0o755)


def test_training_stays_when_the_features_come_out_the_same(trained):
    before = results()
    with no_training():
        assert "features.train.0" in trained.run_here(stage="features", exit_stage="train")
        assert results() == before and trained.run_here() == []
        for body in ('cat "$1"', 'exec cat "$1"'):
            through_a_tool(body)
            assert "features.train.0" in (ran := trained.run_here()) and "forward.test" not in ran
            assert results() == before and trained.run_here() == []


def test_training_goes_when_features_that_were_asked_for_come_out_otherwise(fresh):
    # The pipe does not name the file that decides what it gives.
    through_a_tool('cat "$(cat chosen 2>/dev/null | grep . || echo "$1")"')
    fresh.run_here(target="train")
    Path("chosen").write_text(str(max(Path("data/audio").iterdir(), key=os.path.getsize)))
    fresh.run_here(stage="features", exit_stage="train")
    assert "train.last" in fresh.run_here(target="train") and results() != results(KEPT)


def test_a_borrowers_training_stays_when_the_lenders_egs_come_out_the_same(trained):
    trained.run_here(exp="exp/borrower", egs_dir=EXP, target="train")
    through_a_tool('cat "$1"')
    with no_training():
        trained.run_here(target="egs")
        trained.run_here(exp="exp/borrower", egs_dir=EXP, target="train")


def test_ready_made_features_owe_nothing_to_the_feature_config(trained):
    for name in ("train", "dev"):
        shutil.copy(EXP / f"features/{name}/feats.scp", f"data/{name}")
    trained.run_here(target="egs", exp="exp/ready")
    trained.run_here(exp="exp/ready", test=None)
    with edited("conf/fbank.conf", "--num-mel-bins", "--low-freq=50\n--num-mel-bins"):
        assert trained.run_here(exp="exp/ready", test=None, speeds="0.9,1") == []
        ran = trained.run_here(exp="exp/ready")
    assert "features.test.0" in ran and not {"features.train.0", "train.last", "combine.all"} & {*ran}


class Killed(BaseException):
    pass


@contextmanager
def killed_at(moment):
    """From the `moment`-th change of a name on, nothing reaches the disk, not even a clean-up."""
    changes = itertools.count()

    def dying(real):
        def call(*arguments, **keywords):
            if next(changes) >= moment:
                raise Killed
            return real(*arguments, **keywords)

        return call

    calls = {name: dying(getattr(os, name)) for name in ("link", "unlink", "rename", "replace")}
    with mock.patch.multiple(os, **calls):
        yield changes


@pytest.mark.parametrize("killed_in", ["setting aside", "restoring"])
def test_a_kill_at_any_moment_loses_nothing(trained, killed_in):
    """`KORCH_TEST_EVERY_MOMENT=1` tries all of some hundreds."""
    before, other = results(), {"seed": 5, "stage": "train", "exit_stage": 1}
    trained.run_here(target="egs")
    if killed_in == "restoring":
        trained.run_here(**other)
    shutil.copytree(EXP, "start", symlinks=True)

    def attempt(moment):
        shutil.rmtree(EXP)
        shutil.copytree("start", EXP, symlinks=True)
        with killed_at(moment) as changes:
            trained.run_here(**({**other, "target": "egs"} if killed_in == "setting aside" else {}))
        return next(changes)

    moments = attempt(10**9)
    for moment in (
        range(moments) if os.environ.get("KORCH_TEST_EVERY_MOMENT") else range(9, moments, moments // 4)
    ):
        with pytest.raises(Killed):
            attempt(moment)
        with no_training():
            trained.run_here()
        assert results() == before, moment


def test_snakemake_brings_back_a_final_model_whose_checkpoints_were_deleted(trained):
    shutil.rmtree(EXP / "train")
    before = results()
    with edited("data/train/text"):
        trained.run_here(target="data")
    output = trained.run()
    assert f"the training in {KEPT} fits" in output and "iteration 1/" not in output
    assert results() == before and trained.run_here() == []


def test_what_the_first_release_trained_comes_back_too(tmp_path, monkeypatch):
    with tarfile.open(ROOT / "tests/experiment/release_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    options, before = command("ctc"), results(Path("exp/ctc"))

    def fitted_otherwise(*arguments):
        return fitted_defaults(*arguments) | {"num_epochs": 77}

    with no_training(), mock.patch("orchestrator.recipe.autotune.fitted_defaults", fitted_otherwise):
        carry_out(Run(resolve_options({**options, "dev": None}), 1), target="data")
        assert look_at(Path("exp/ctc/previous/1")).run.state == "finished"
        carry_out(Run(resolve_options(options), 1))
    assert results(Path("exp/ctc")) == before


def test_other_options_are_still_refused_where_nothing_fits(trained):
    trained.run_here(seed=5, stage="train", target="train")
    with pytest.raises(KorchError, match="seed was 5, and is now 6"):
        trained.run_here(seed=6)
