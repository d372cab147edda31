"""`korch chain`, from its command line to the files that Kaldi's scripts read."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import kaldiio
import numpy as np
import pytest

from orchestrator.cli import plan, status
from orchestrator.cli.chain_script import read_script_call
from orchestrator.errors import KorchError
from orchestrator.inference import Transcriber, export_model
from orchestrator.kaldi.nnet3.model import read_nnet3
from orchestrator.objectives.nnet3.training import plan_chain
from orchestrator.recipe.resolve import resolve_options
from orchestrator.train.plan import Amounts
from tests.inference.no_kaldiio import transcribe_without_kaldiio
from tests.objectives.nnet3.networks import run
from tests.objectives.nnet3.recipe import arguments, bring, train
from tests.slots.processes import KORCH
from tests.workflow.project import Project, cleaning_up

EXP = Path("exp/chain")
FROM_0 = {"stage": 0}


@pytest.fixture
def brought(tdnn, tmp_path, monkeypatch):
    bring(tdnn, tmp_path / EXP)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def trained(tdnn, tmp_path_factory):
    """Read it only. The real command makes the last step, with no Kaldi on the PATH."""
    with cleaning_up(Project(tmp_path_factory.mktemp("chain"))) as project:
        bring(tdnn, project.directory / EXP)
        train(project.directory, FROM_0)
        (project.directory / EXP / "final.mdl").unlink()
        environment = project.env | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"}
        command = [*KORCH, "chain", *arguments(), "--cores", "1"]
        done = subprocess.run(command, cwd=project.directory, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return project.directory / EXP


def objective_in(path):
    return float(re.findall(r"log-probability for 'output' is (\S+)", path.read_text())[0])


def test_it_leaves_what_kaldis_scripts_read(trained, tdnn, capsys):
    for name in ("cmvn_opts", "frame_subsampling_factor", "final.ie.id", "tree"):
        assert (trained / name).read_bytes().strip() == (tdnn / name).read_bytes().strip()
    assert "num-parameters: 147808" in (trained / "log/progress.3.log").read_text()
    assert re.search(r"^3\t\S+\t-0\.\d+\t-0\.\d+\t", (trained / "accuracy.report").read_text(), re.M)
    assert (trained / "egs/cegs.1.ark").exists()
    assert status.main([str(trained)]) == 0
    assert "finished" in capsys.readouterr().out


def test_kaldi_finds_the_objective_that_korch_logs(trained, kaldi, tmp_path):
    kaldi(f"""for model in 0 final; do
        nnet3-chain-merge-egs --minibatch-size=1:64 ark:{trained}/egs/valid_diagnostic.cegs ark:- |
        nnet3-chain-compute-prob --leaky-hmm-coefficient=0.1 {trained}/$model.mdl {trained}/den.fst ark:- \
          2>$model.log; done""")
    first, final = (objective_in(tmp_path / f"{name}.log") for name in ("0", "final"))
    assert objective_in(trained / "log/compute_prob_valid.final.log") == pytest.approx(final, abs=1e-4)
    assert final > first + 0.02


def test_the_final_statistics_are_gathered_under_the_masks_as_kaldis_are(trained, kaldi, tmp_path):
    """Without masks, the normalised features would have a variance of 1."""
    kaldi(f"""nnet3-chain-merge-egs --minibatch-size=1:64 ark:{trained}/egs/combine.cegs ark:- |
        nnet3-chain-combine --use-gpu=no {trained}/den.fst {trained}/final.mdl ark:- renewed""")
    own, kaldis = (read_nnet3(path).components for path in (trained / "final.mdl", tmp_path / "renewed"))
    np.testing.assert_allclose(own["batchnorm0"]["StatsVar"], kaldis["batchnorm0"]["StatsVar"], rtol=1e-3)
    assert max(each["delta"]["StatsVar"][:40].mean() for each in (own, kaldis)) < 0.85


def test_a_stopped_run_carries_on_and_a_stage_redoes_to_the_same_bits(trained, brought):
    train(brought, FROM_0 | {"exit-stage": 2})
    assert not (EXP / "final.mdl").exists()
    train(brought)
    assert len((EXP / "jobs.jsonl").read_text().splitlines()) == 6
    assert (EXP / "final.mdl").read_bytes() == (trained / "final.mdl").read_bytes()
    assert train(brought) == []
    with pytest.raises(KorchError, match="trained differently:\n  xent_regularize"):
        train(brought, {"chain.xent-regularize": 0.2})
    assert "export.nnet3" in train(brought, {"stage": 3})
    assert (EXP / "final.mdl").read_bytes() == (trained / "final.mdl").read_bytes()


def test_muon_trains_kaldis_network(brought):
    train(brought, FROM_0 | {"optimizer": "muon", "trainer.max-param-change": 2})
    assert objective_in(EXP / "log/compute_prob_valid.final.log") > -1
    before, after = (read_nnet3(EXP / f"{name}.mdl").components["tdnn1.affine"] for name in ("0", "final"))
    assert not np.allclose(before["LinearParams"], after["LinearParams"])


def test_the_schedule_is_train_pys(chain_an4, brought):
    changes = {"trainer.num-epochs": 2.0, "trainer.optimization.final-effective-lrate": 0.0002}
    changes |= {"trainer.optimization.num-jobs-initial": 2, "trainer.optimization.num-jobs-final": 3}
    made = plan_chain(resolve_options(read_script_call(arguments(changes)).values), Amounts(5, 250_000))
    expected = re.findall(r"Jobs: (\d+) .* lr: (\S+)", (chain_an4 / "expected/schedule.txt").read_text())
    assert [(str(row.jobs), f"{row.learning_rate:.6f}") for row in made.schedule] == expected
    assert list(made.late) == list(range(7, 13))


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"trainer.optimization.backstitch-training-scale": 0.3}, "backstitch-training-scale is not supp"),
        ({"trainer.add-option": "--zero-component-stats=false"}, "--zero-component-stats=false in --trainer"),
        ({"trainer.deriv-truncate-margin": -3}, "deriv-truncate-margin -3 is not supported"),
        ({"trainer.num-epoch-s": 3}, "is not an option of train.py"),
        ({"trainer.dropout-schedule": "0,7,0"}, "dropout_schedule=0,7,0 is not valid"),
        ({"trainer.optimization.num-jobs-final": 7}, "above the 6 pieces"),
        ({"chain.frame-subsampling-factor": 2}, "frame-subsampling-factor of 3"),
        ({"cmd": "queue.pl"}, "Add --profile"),
        ({"stage": -1}, "final.config: no such file"),
        ({"stage": None}, "made from --feat-dir and --lat-dir"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_work(brought, changes, said):
    with pytest.raises(KorchError, match=said):
        train(brought, FROM_0 | changes)
    assert not (EXP / "train").exists()


def test_options_without_effect_say_so(brought):
    idle = {"trainer.add-option": "--optimization.memory-compression-level=2", "egs.chunk-width": 140}
    notes = read_script_call(arguments(idle | {"stage": -1, "reporting.email": "a", "egs.dir": ""})).notes
    assert [re.findall(r"--[\w.-]*\w", note)[0] for note in notes] == [
        "--reporting.email",
        "--egs.chunk-width",
        "--optimization.memory-compression-level",
    ]


def test_a_plan_is_refused(brought):
    with pytest.raises(KorchError, match="a plan is made from a corpus"):
        plan.main(["objective=nnet3", f"exp={EXP}"])


def test_kaldis_own_model_is_not_overwritten(brought):
    (EXP / "final.mdl").write_text("Kaldi's")
    with pytest.raises(KorchError, match=r"did not write exp/chain/final\.mdl"):
        train(brought, FROM_0)


def test_a_cut_archive_is_named(brought):
    os.truncate(archive := EXP / "egs/cegs.2.ark", archive.stat().st_size - 50)
    with pytest.raises(KorchError, match=r"cegs\.2\.ark: .* ends inside example 20"):
        train(brought, FROM_0)


@pytest.fixture
def early(brought, chain_an4, tdnn):
    """The options of a run from the first stage. A stand-in for get_egs.sh copies the egs."""
    EXP.rename("made")
    shutil.copytree(tdnn / "configs", EXP / "configs", copy_function=shutil.copyfile)
    (EXP / "configs").chmod(0o755)
    config = EXP / "configs/final.config"
    config.write_text(config.read_text().replace("exp/chain/tdnn/", f"{EXP}/"))
    (script := Path("steps/nnet3/chain/get_egs.sh")).parent.mkdir(parents=True)
    script.write_text('#!/bin/bash\necho "$@" >>calls; rm -rf "${@: -1}"; cp -rT made/egs "${@: -1}"')
    script.chmod(0o755)
    for name in ("feats.scp", "final.mdl", "lat.1.gz"):
        Path("made", name).touch()
    folders = {"tree-dir": chain_an4 / "exp/chain/tree", "feat-dir": "made", "lat-dir": "made"}
    return {"stage": -10, "cmd": "korch run", "chain.lm-opts": "--num-extra-lm-states=200", **folders}


def test_missing_kaldi_is_named(brought, early, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    with pytest.raises(KorchError, match=r"need ali-to-phones, .* give --stage 0"):
        train(brought, early)


def test_the_early_stages_run_once_and_an_input_model_trains_further(brought, early, tdnn, kaldi_env):
    Path("path.sh").write_text(f"export PATH={Path(sys.executable).parent}:{kaldi_env['PATH']}")
    short = early | {"trainer.num-epochs": 0.4, "egs.chunk-width": "140,100,60"}
    (marker := Path("made/egs/online_cmvn")).touch()
    train(brought, short)
    assert (EXP / marker.name).exists()
    assert (EXP / "den.fst").read_bytes() == (tdnn / "den.fst").read_bytes()
    assert run(f"nnet3-am-info {EXP}/0.mdl", ".", kaldi_env) == run(
        f"nnet3-am-info {tdnn}/0.mdl", ".", kaldi_env
    )
    assert re.fullmatch(r".*--left-context 10 .* --frames-per-eg 140,100,60 .*\n", Path("calls").read_text())
    # As train.py does by default, it has removed the archives, which a finished run does not need.
    assert not (EXP / "egs/cegs.1.ark").exists() and train(brought, short) == []
    scratch = objective_in(EXP / "log/compute_prob_valid.final.log")
    marker.unlink()
    train(brought, short | {"trainer.input-model": tdnn / "final.mdl"})
    assert not (EXP / marker.name).exists()
    assert objective_in(EXP / "log/compute_prob_valid.final.log") > scratch + 0.2
    assert (EXP / "previous/1/final.mdl").exists()


@pytest.fixture
def speech(an4, chain_an4, tmp_path):
    """Six test utterances, and their i-vectors."""
    ivectors = chain_an4 / "exp/nnet3/ivectors_test"
    shutil.copyfile(ivectors / "ivector_period", tmp_path / "ivector_period")
    listings = [an4 / "data/test_hires/feats.scp", an4 / "data/test_hires/utt2spk"]
    for path in (*listings, ivectors / "ivector_online.scp"):
        text = path.read_text().replace(" data/", f" {an4}/data/").replace(" exp/", f" {chain_an4}/exp/")
        (tmp_path / path.name).write_text("".join(text.splitlines(keepends=True)[:6]))
    return tmp_path


def test_transcribe_and_export_take_a_chain_directory(chain_an4, tdnn, trained, speech):
    onnxruntime, graph = pytest.importorskip("onnxruntime"), chain_an4 / "exp/chain/tree/graph"
    with pytest.raises(KorchError, match="Add --graph"):
        Transcriber(trained)
    assert len(Transcriber(trained, graph=graph).data_dir(speech, online_ivector_dir=speech)) == 6
    export_model(tdnn, speech / "export", onnx=True, graph=graph)
    found = Transcriber(speech / "export").data_dir(speech, online_ivector_dir=speech)
    elsewhere = transcribe_without_kaldiio([speech / "export", speech, "--online-ivector-dir", speech])
    assert elsewhere == [[each.id, *each.words] for each in found]
    with pytest.raises(KorchError, match="takes i-vectors, which sherpa-onnx cannot"):
        export_model(speech / "export", speech / "refused", sherpa_onnx=True)
    kaldis = {
        key: words
        for key, *words in map(str.split, (tdnn / "decode/hyp_10_0.0.txt").read_text().splitlines())
    }
    # Kaldi gives a chunk one i-vector, and korch gives each frame its own.
    assert sum(each.words == kaldis[each.id] for each in found) >= 5
    (key, expected), *_ = kaldiio.load_ark(str(chain_an4 / "expected/output.ark"))
    features, ivectors = (
        kaldiio.load_scp(str(speech / f"{name}.scp"))[key] for name in ("feats", "ivector_online")
    )
    session = onnxruntime.InferenceSession(next(speech.glob("export/*.onnx")))
    rows = np.hstack([features, np.tile(ivectors[6], (len(features), 1))])
    np.testing.assert_allclose(session.run(None, {"features": rows})[0][:47], expected[:47], atol=1e-3)
