"""What a first model could recognise, it still can after fine-tuning on data that lacks it."""

import math
import random
import shutil
import tarfile
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from orchestrator.corpus.data_dir import read_data_dir, write_data_dir
from orchestrator.decode.kept_words import KeptWords
from orchestrator.decode.ngram import estimate_arpa
from orchestrator.decode.ngram_model import NgramModel
from orchestrator.decode.symbols import GRAPH_FILE
from orchestrator.decode.vocabulary import prepare_search
from orchestrator.experiment.checkpoints import Checkpoints
from orchestrator.experiment.model_file import read_model
from orchestrator.inference import export_model
from orchestrator.options import Options
from orchestrator.recipe.resolve import read_inputs, resolve_options
from orchestrator.staleness.run import Run
from orchestrator.train import combine
from orchestrator.units.alphabet import Spelling
from orchestrator.units.lexicon import read_lexicon
from tests.experiment.store_release import command
from tests.workflow.in_process import carry_out
from tests.workflow.project import ROOT

LACKING = {"TWO"}
# With homophones, a word that begins another, a doubled phone and a second pronunciation.
LEXICON = "A a\nEH a\nAB a b\nBB b b\nCAB c a b\nCAB c b\nD d\n"
WORDS = ["A", "EH", "AB", "BB", "CAB", "D"]


def sentences(seed, words=WORDS):
    chance = random.Random(seed)
    return [chance.choices(words, range(1, len(words) + 1), k=chance.randint(1, 4)) for _ in range(25)]


def model_of(ngrams):
    listed = {tuple(each.words): each for each in ngrams}

    def probability(*ngram):
        if ngram in listed or not ngram:
            return 10 ** listed[ngram].log10_probability if ngram else 0
        backoff = listed[ngram[:-1]].log10_backoff if ngram[:-1] in listed else 0
        return 10**backoff * probability(*ngram[1:])

    return probability


def stored(directory):
    (directory / GRAPH_FILE).touch()
    return list(KeptWords(directory).ngrams())


@pytest.mark.parametrize(("objective", "order"), [("ctc", 1), ("ctc", 3), ("lfmmi", 2), ("lfmmi", 4)])
def test_a_bare_graph_gives_back_its_lexicon_and_language_model(tmp_path, objective, order):
    (path := tmp_path / "lexicon").write_text(LEXICON)
    own = {"min_biphone_count": 3} if objective == "lfmmi" else {}
    options = Options(objective=objective, lm_order=order, **own)
    written = prepare_search(
        options, Spelling("phones", str(path)), None, sentences(order), tmp_path / "graph"
    )
    kept = KeptWords(tmp_path / "graph")
    expected = model_of(kept.ngrams())
    for each in {kept.lexicon, kept.lm} & {*written}:
        each.unlink()
    assert kept.lexicon.name == kept.lm.name == GRAPH_FILE
    assert kept.entries() == read_lexicon(path).pronunciations
    found = model_of(kept.ngrams())
    for words in sentences(order) + sentences(9):
        whole = ["<s>", *words, "</s>"]
        ours, theirs = (
            math.prod(model(*whole[:end]) for end in range(2, len(whole) + 1)) for model in (found, expected)
        )
        assert ours == pytest.approx(theirs, rel=0.01)


def test_a_joined_model_is_the_mean_of_two_and_sums_to_one(tmp_path):
    def estimate(words, order, other=()):
        others = [NgramModel.of(other)] if other else []
        estimate_arpa(sentences(order, words), words, order, tmp_path / "lm.arpa", others)
        return stored(tmp_path)

    old, new = estimate(WORDS[:4], 3), estimate(WORDS[2:], 2)
    first, second, joined = map(model_of, (old, new, estimate(WORDS[2:], 2, old)))
    for words, *_ in old + new:
        assert joined(*words) == pytest.approx((first(*words) + second(*words)) / 2, abs=1e-5)
    for history in product(["<s>", *WORDS], WORDS):
        assert sum(joined(*history, word) for word in [*WORDS, "</s>"]) == pytest.approx(1, abs=1e-4)


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Finished experiments and their exports, and data without one of their words."""
    with tarfile.open(ROOT / "tests/experiment/release_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    utterances = [each for name in ("train", "dev") for each in read_data_dir(Path("data", name))]
    write_data_dir(Path("fewer"), [each for each in utterances if LACKING.isdisjoint(each.words)])


def tune(first, exp, target="combine", **more):
    small = {"num_epochs": 1, "num_jobs_initial": 1, "num_jobs_final": 1, "speeds": "1", "wer_every": 0}
    given = {"train": "fewer", "init_model": first, "exp": exp, "precision": "fp32", "lm_weights": "1"}
    return carry_out(Run(resolve_options(small | given | more), 1), target=target)


def vocabulary(exp):
    network = read_model(Path(exp, "final.safetensors")).fields["network"]
    return network["units"], KeptWords(Path(exp, "graph")).words()


@pytest.mark.parametrize("objective", ["ctc", "lfmmi"])
def test_units_and_words_outlast_two_fine_tunings(released, objective):
    expected = vocabulary(f"exp/{objective}")
    assert LACKING.intersection(expected[1])
    tune(f"export/{objective}", "second", "decode")
    export_model("second", "exported")
    shutil.rmtree("exp"), shutil.rmtree("export"), Path("data/lexicon.txt").unlink()
    tune("exported", "third")
    assert vocabulary("second") == vocabulary("third") == expected
    assert tune("second", "third") == []


def test_a_chain_model_keeps_its_biphones_and_their_outputs(project, monkeypatch):
    monkeypatch.chdir(project.directory)
    project.options |= {"objective": "lfmmi", "num_epochs": 1, "bottleneck_dim": 4, "num_jobs_final": 2}
    project.run_here(target="combine", min_biphone_count=2)
    first = read_model(project.exp / "final.safetensors")
    old = first.fields["network"]
    found = KeptWords(project.exp / "graph").old().biphones(old["units"])
    assert len(found) > 10 and list(map(list, found)) == old["biphones"]
    tuning = {"init_model": "exp/tiny", "exp": "exp/tuned", "train": "data/test", "test": None}
    project.run_here(target="combine", num_epochs=0, lexicon=None, lm=None, **tuning)
    tuned = read_model(Path("exp/tuned/final.safetensors"))
    np.testing.assert_equal(tuned.tensors["output.weight"], first.tensors["output.weight"])
    for name, lender in (("a", "tiny"), ("b", "tuned")):
        own = tuning if lender == "tuned" else {"init_model": "exp/tiny", "min_biphone_count": 2}
        project.run_here(target="combine", **own | {"exp": name, "egs_dir": f"exp/{lender}"})
        assert Path(name, "graph/tokens.txt").read_text() == (project.exp / "graph/tokens.txt").read_text()


@pytest.mark.parametrize(
    ("objectives", "share"),
    [([-0.104, -0.1, -0.1, -0.1], 0.125), ([-0.3, -0.1, -0.05, -0.05], 0.5), ([-0.5, -0.4, -0.3, -0.2], 1)],
)
def test_the_final_model_moves_no_further_than_the_dev_set_needs(released, monkeypatch, objectives, share):
    """The last model alone has -0.1."""

    def measure(_experiment, _options, numbers, _pool):
        return dict(zip(numbers, [-0.1] if numbers == [1] else objectives, strict=True))

    monkeypatch.setattr(combine, "_measure", measure)
    tune("exp/ctc", "second", max_models_combine=1)
    checkpoints = Checkpoints(Path("second/train"))
    paths = checkpoints.model(0), checkpoints.model(checkpoints.kept()[-1]), Path("second/final.safetensors")
    first, last, final = (read_model(path).tensors["output.weight"] for path in paths)
    assert not np.allclose(first, last)
    np.testing.assert_allclose(final, first + share * (last - first), atol=1e-6)


def test_what_the_user_gives_takes_the_place_of_the_first_models(released):
    def read(first, **given):
        return read_inputs(resolve_options({"train": "fewer", "init_model": first, **given}))

    Path("alphabet.txt").write_text("E\nN\nO\n")
    assert "W" in read("exp/ctc/train/0.safetensors").spelling.alphabet
    assert "w" in read("exp/ctc", text_case="lower").spelling.alphabet
    assert read("exp/ctc", alphabet="alphabet.txt").spelling.alphabet == ["E", "N", "O"]
    assert read("exp/lfmmi", lexicon="data/lexicon.txt").spelling.path == "data/lexicon.txt"
    assert read("exp/lfmmi/final.safetensors").carried == KeptWords(Path("exp/lfmmi/graph"))
    for given in ({"lm": "data/lm.arpa"}, {"lm_order": 2}, {"init_vocabulary": False}):
        assert read("exp/ctc", **given).carried is None
    assert "W" not in read("exp/ctc", init_vocabulary=False).spelling.alphabet


def test_an_experiment_of_the_first_release_keeps_its_own_units(released):
    inputs = read_inputs(resolve_options(command("ctc") | {"train": "fewer", "init_model": "export/ctc"}))
    assert "W" not in inputs.spelling.alphabet and inputs.carried is None
