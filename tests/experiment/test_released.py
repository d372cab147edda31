"""What version 1 of the formats stored opens whole."""

import tarfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from orchestrator.decode.kept_words import KeptWords
from orchestrator.errors import KorchError
from orchestrator.inference import Transcriber, export_model
from orchestrator.monitor.report import render_report
from orchestrator.monitor.run_state import look_at
from orchestrator.recipe.config_file import read_config
from orchestrator.recipe.resolve import resolve_options
from orchestrator.staleness.run import Run
from tests.experiment.store_release import DATA, HALFWAY, OBJECTIVES, RECIPE, command
from tests.inference.no_kaldiio import transcribe_without_kaldiio
from tests.networks.encoders import save_encoder
from tests.workflow.in_process import carry_out

each_objective = pytest.mark.parametrize("objective", OBJECTIVES)


def run(options, target="report"):
    return carry_out(Run(resolve_options(options), 1), target=target)


def models(exp):
    paths = [exp / "final.safetensors", *exp.glob("train/*.safetensors")]
    return {path: (path.stat().st_ino, path.read_bytes()) for path in paths}


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("release_1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@each_objective
def test_a_finished_experiment_has_a_status_and_trains_nothing(objective):
    exp = Path("exp", objective)
    before, wer = models(exp), (exp / "decode_test/wer").read_text().splitlines()[0]
    status = look_at(exp)
    assert status.run.state == "finished" and wer in render_report(status)
    ran = run(command(objective))
    assert not [step for step in ran if step.startswith(("train", "combine"))]
    assert run(read_config(exp / "config.yaml")) == []
    assert models(exp) == before and (exp / "decode_test/wer").read_text().startswith(wer)


@each_objective
def test_experiments_and_exports_transcribe_as_they_decoded(objective):
    exp, data = Path("exp", objective), OBJECTIVES[objective]["test"]
    config = {"mfcc_config": "conf/mfcc.conf"} if objective == "nnet2" else {}
    export_model(exp, "anew", **config)
    expected = [line.split() for line in (exp / "decode_test/hyp.txt").read_text().splitlines()]
    for model in (Transcriber(exp, **config), Transcriber("anew"), Transcriber(f"export/{objective}")):
        assert [[each.id, *each.words] for each in model.data_dir(data)] == expected


def test_no_kind_of_export_needs_kaldiio():
    """The release's three, and new ones with the other networks, units, searches and forms of features."""
    Path("linear.conf").write_text("--use-log-fbank=false\n")
    Path("convnet.py").write_bytes((Path(__file__).parents[2] / "examples/convnet.py").read_bytes())
    save_encoder("wav2vec2", "encoder")
    tiny = {**DATA, "objective": "ctc", "num_epochs": 1, "speeds": 1, "wer_every": 0, "precision": "fp32"}
    tiny |= {"hidden_dim": 16, "num_hidden_layers": 1, "lm_weights": 1, "word_insertion_penalties": 0}
    kinds = {
        "conformer": {"model": "conformer", "units": "bpe", "vocab_size": 30, "graph_size": 1},
        "deepspeech": {"model": "deepspeech", "feature_config": "linear.conf", "num_hidden_layers": None},
        "pretrained": {"model": "hf:encoder"},
        "own": {"model": "convnet:ConvNet", "search": "greedy", "num_hidden_layers": None},
    }
    for name, own in kinds.items():
        run({key: value for key, value in {**tiny, **own, "exp": f"exp/{name}"}.items() if value is not None})
        export_model(f"exp/{name}", f"export/{name}")
    calls, expected = [], []
    for name in (*OBJECTIVES, *kinds):
        calls.append([f"export/{name}", OBJECTIVES.get(name, DATA)["test"], "--trust-code"])
        expected += map(str.split, Path(f"exp/{name}/decode_test/hyp.txt").read_text().splitlines())
    calls += [[model, "data/test/quincy-11.ogg", "--trust-code"] for model, *_ in calls]
    found = transcribe_without_kaldiio(*calls)
    assert found[: len(expected)] == expected
    assert [key for key, *_ in found[len(expected) :]] == ["quincy-11"] * 7


@pytest.mark.parametrize("objective", ["ctc", "lfmmi"])
def test_an_export_takes_a_new_word_by_its_phones_or_by_its_sound(objective):
    model, data = f"export/{objective}", OBJECTIVES[objective]["test"]
    (word, count), *_ = Counter(
        word for each in Transcriber(model).data_dir(data) for word in each.words
    ).most_common()
    phones = " ".join(KeptWords(Path(model, "graph")).entries()[word][0])
    for sounds in [word.lower(), *[phones] * (objective == "lfmmi")]:
        found = Transcriber(model, words=[f"New\t{sounds}"], boost=100).data_dir(data)
        words = Counter(word for each in found for word in each.words)
        assert words["New"] >= count and word not in words


@each_objective
def test_a_half_trained_experiment_resumes_to_nearly_the_model_that_the_release_made(objective):
    """Nearly, since SpecAugment and dropout draw other numbers than they did."""
    start = load_file(f"exp/{objective}_halfway/train/{HALFWAY}.safetensors")
    jobs = Path(f"exp/{objective}_halfway/jobs.jsonl")
    earlier_jobs = jobs.read_text()
    assert "train.last" in run(command(objective, "_halfway"))
    assert jobs.read_text().startswith(earlier_jobs) and jobs.read_text().count('"iteration": 0,') == (
        earlier_jobs.count('"iteration": 0,')
    )
    resumed, unbroken = (load_file(f"exp/{objective}{end}/final.safetensors") for end in ("_halfway", ""))
    assert resumed.keys() == unbroken.keys()

    def distance(model):
        names = unbroken.keys() & start.keys()
        return np.linalg.norm(np.concatenate([(model[name] - unbroken[name]).ravel() for name in names]))

    assert distance(resumed) < 0.5 * distance(start)
    assert run(command(objective, "_halfway")) == []


def test_it_keeps_the_defaults_of_its_release():
    old, new = (resolve_options({**RECIPE, "exp": exp}) for exp in ("exp/recipe", "exp/new"))
    assert (old.unknown_words, old.case_sensitive) == ("leave_out", True)
    assert (new.unknown_words, new.case_sensitive) == ("guess", False)
    old, new = (resolve_options({**command("nnet2"), "exp": exp}) for exp in ("exp/nnet2", "exp/new"))
    assert old.max_relative_change == 0 < new.max_relative_change


def test_named_options_are_judged_against_it():
    with pytest.raises(KorchError, match=r"num_epochs was \d+, and is now 11"):
        run({**command("ctc"), "num_epochs": 11})
    unnamed = {name: value for name, value in command("ctc").items() if name != "hidden_dim"}
    with pytest.raises(KorchError, match=r"hidden_dim was 16, and is now \d+"):
        run(unnamed)
