"""What passes `korch check` does not stop a run over its input, and the reverse."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

from orchestrator.cli import check, transcribe
from orchestrator.egs.index import read_egs
from orchestrator.errors import KorchError
from orchestrator.experiment.paths import Experiment
from orchestrator.monitor.run_state import find_run_state
from orchestrator.monitor.status import Status
from orchestrator.monitor.terminal import compare
from orchestrator.recipe.resolve import resolve_options
from orchestrator.staleness.run import Run
from tests.units.spelling_rules import as_lines, make_up
from tests.workflow.in_process import carry_out

LM = (
    "\\data\\\nngram 1=3\nngram 2=1\n\\1-grams:\n-1 <s> 0\n-1 </s>\n-1 go 0\n\\2-grams:\n-1 <s> go\n\\end\\\n"
)
TINY = {"hidden_dim": 16, "num_hidden_layers": 1, "num_epochs": 1, "lm_weights": [1], "wer_every": 1}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["a", "b", "c", "d", "sp0.9-a"]):
        soundfile.write(f"{name}.wav", np.random.default_rng(seed).uniform(-0.5, 0.5, 16000), 16000)
    for name, text in {"whole": LM, "cut": LM[:-12], "dev.csv": "d|xyz\n", "letters": "g\no\n"}.items():
        Path(name).write_text(text)
    for name in ("good", "x.1", "x_1", "тест", "звук"):
        Path(f"{name}.csv").write_text("d|go\n")
    Path("guessed.csv").write_text(f"d|{'XA' * 15}\n")
    Path("lexicon").write_text(as_lines(make_up(200) | {"KA": ("K", "AE1")}))


def listed(rows):
    Path("t.csv").write_text("".join(f"{row}\n" for row in rows.split(";")))
    return "t.csv"


def run(target, **options):
    carry_out(Run(resolve_options(options), 1), target=target)
    return Experiment(Path("exp/default"))


@pytest.mark.parametrize(
    ("rows", "options", "fault"),
    [
        ("a|yes;b|go;c|at", {}, None),
        ("a|go", {"lm": "whole"}, None),
        ("a|go;b|go", {"lm": "cut"}, "cut short"),
        ("a|go;b|go", {"dev": "dev.csv"}, "1 of 1 dev utterances cannot be examples"),
        ("a|go;b|go;c|no", {"alphabet": "letters"}, "1 of 1 held-out utterances cannot be examples"),
        ("a|go;b|go", {"num_jobs_final": 9}, "the ramp cannot reach"),
        ("a|go;sp0.9-a.wav|go;b|go", {}, "Add speeds=1"),
        # A second gives 33 outputs, and 30 at speed 1.1. Each letter and the word's end take one.
        (
            f"a|{'go' * 15};b|{'go' * 20}",
            {"dev": "good.csv"},
            "4 of 6 training utterances, with their copies",
        ),
        (f"a|{'go' * 15};b|{'go' * 15}", {"dev": "good.csv"}, None),
        (f"a|go;b|{'go' * 20}", {"dev": "good.csv", "num_jobs_final": 4}, "cannot reach num_jobs_final=4"),
        ("a|KA KA;b|KA KA", {"dev": "guessed.csv", "lexicon": "lexicon"}, "1 of 1 dev utterances"),
        (f"a|KA KA {'XA' * 3};b|KA KA {'XA' * 3}", {"lexicon": "lexicon"}, None),
        ("a|[cough];b|[laugh] [cough];c|[laugh]", {}, None),
        ("a|go;b|go", {"test": "x.1.csv,x_1.csv"}, "'x_1' is too like 'x.1'"),
        ("a|go;b|go", {"test": "тест.csv,звук.csv"}, None),
        ("a|go;b|go", {"model": "nowhere:Net"}, "nowhere"),
    ],
)
def test_the_check_and_a_run_give_one_verdict(capsys, rows, options, fault):
    arguments = [listed(rows), *(f"{name}={value}" for name, value in options.items())]
    if not fault:
        assert check.main(arguments) == 0
        experiment = run("decode", train="t.csv", exit_stage="train", **options)
        assert len(read_egs(experiment.egs, "dev").rows) == 1
        return
    with pytest.raises(KorchError, match=fault):
        run("egs", train="t.csv", **options)
    assert not Path("exp/default/features").exists()
    try:
        assert check.main(arguments) == 1
        said = capsys.readouterr().out
    except KorchError as error:
        said = str(error)
    assert fault in said


@pytest.mark.parametrize(
    ("options", "units"),
    [
        ({}, ["<space>", "[noise]", "x", "今", "天"]),
        ({"alphabet": "letters", "dev": "t.csv"}, None),
        ({"tokenization": "literal", "dev": "t.csv"}, ["<space>", *"[]einosx今天"]),
    ],
)
def test_the_units_of_markers_and_held_out_letters(options, units):
    Path("letters").write_text("x\n今\n天\n")
    spelling = Run(
        resolve_options({"train": listed("a|今天[noise];b|x;c|今天"), **options}), 1
    ).inputs.spelling
    assert spelling.lexicon([]).units == (units or ["<space>", "[noise]", "x", "今", "天"])


@pytest.mark.parametrize("search", ["beam", "greedy"])
def test_text_without_spaces_is_decoded_and_judged_by_characters(capfd, search):
    Path("e.csv").write_text("d|今天天气很好ok\n")
    assert check.main([listed("a|今天很好ok;b|天气不好ok;c|不好"), "test=e.csv", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["problems"] == []
    # A reward for each word makes an untrained network say some.
    sweep = {"word_insertion_penalties": [-20]}
    experiment = run("report", train="t.csv", test="e.csv", search=search, **TINY, **sweep)
    assert (experiment.data("e") / "text").read_text() == "d 今 天 天 气 很 好 ok\n"
    first = experiment.wer("e").read_text().splitlines()[0]
    assert first.startswith("%CER ") and " / 8, " in first
    status = Status(experiment, find_run_state(experiment))
    assert (
        status.as_json()["measures"] == {"dev": "CER", "e": "CER"} and status.latest_wer["measure"] == "CER"
    )
    assert f"{first.split()[1]}% CER" in compare([status])
    assert "CER of e" in experiment.report.read_text() and "Dev CER" in experiment.report.read_text()
    capfd.readouterr()
    transcribe.main([str(experiment.root), str(experiment.data("e"))])
    key, *words = experiment.hypotheses("e").read_text().split()
    printed = capfd.readouterr().out.split()
    assert "".join(printed) == "".join([key, *words]) and len(printed) < 1 + len(words)
