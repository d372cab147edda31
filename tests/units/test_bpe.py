import random
from pathlib import Path

import numpy as np
import pytest

from orchestrator.corpus.utterance import Corpus, Utterance
from orchestrator.decode.greedy import GreedySearcher, write_spellings
from orchestrator.errors import KorchError
from orchestrator.experiment.model_file import read_model
from orchestrator.inference import Transcriber, export_model
from orchestrator.options import Options
from orchestrator.registry import UNITS
from orchestrator.units import Spelling, TrainingText


def spelling_of(text, unspaced=False, **options):
    utterance = Utterance(id="a", speaker="a", words=tuple(text.split()), audio="a.wav")
    training = TrainingText(Corpus([]), [utterance], set(utterance.words), set())
    return UNITS["bpe"].spelling(Options(**options), training, Spelling("bpe", unspaced=unspaced))


def test_the_commonest_pairs_are_joined_and_spell_unseen_words():
    lexicon = spelling_of("low low low low slow lot", vocab_size=9).lexicon(["slow", "lots", "owl", "x"])
    assert lexicon.pronunciations == {
        "slow": [("s", "low<space>")],
        "lots": [("lo", "t", "s", "<space>")],
        "owl": [("o", "w", "l", "<space>")],
    }
    assert lexicon.units == ["<space>", "l", "lo", "low<space>", "o", "s", "t", "w"]


@pytest.mark.parametrize("size", [None, 40, 10_000])
@pytest.mark.parametrize("unspaced", [False, True])
def test_any_words_come_back_from_their_units(tmp_path, size, unspaced):
    words = [
        "[noise]",
        "uh" if unspaced else "uh[noise]",
        "!SIL",
        "a▁b",
        "▅▅",
        "<a",
        "it's",
        "a/b",
        "你",
        "é" * 1100,
        "\U000f0000b",
    ]
    lexicon = spelling_of(" ".join(words * 3), unspaced, vocab_size=size).lexicon(words)
    assert lexicon.pronunciations["[noise]"] == [("[noise]", "<space>")]
    assert len(lexicon.units) <= (size or 50) and "▅▅<space>" in lexicon.units
    labels = [lexicon.units.index(unit) + 1 for word in words for unit in lexicon.pronunciations[word][0]]
    scores = np.eye(len(lexicon.units) + 1, dtype=np.float32)[
        [each for label in labels for each in (label, 0)]
    ]
    write_spellings(lexicon, tmp_path, {})
    assert GreedySearcher(tmp_path).decode(scores, [None]) == [words]


def test_a_size_with_no_room_for_pieces():
    assert spelling_of("ab ba", vocab_size=3).learnt == spelling_of("[noise]").learnt == []
    with pytest.raises(KorchError, match=r"vocab_size=2 is too small, .* are 3 units already"):
        spelling_of("ab ba", vocab_size=2)


@pytest.mark.parametrize(("words", "pieces"), [(1000, 20), (40_000, 30), (160_000, 60)])
def test_the_usual_size_follows_the_text(words, pieces):
    text = " ".join(random.Random(0).choices([chr(0x100 + 2 * number + 1) for number in range(100)], k=words))
    assert len(spelling_of(text).learnt) == pieces


def test_the_order_of_the_text_settles_none_of_its_many_ties():
    chance = random.Random(0)
    words = ["".join(chance.choices("abcdefghijklmnop", k=chance.randint(1, 6))) for _ in range(3000)]
    one, other = (spelling_of(" ".join(each), vocab_size=1500).learnt for each in (words, words[::-1]))
    assert len(one) > 1000 and one == other


@pytest.mark.parametrize(
    "objective", [{"search": "greedy"}, {"objective": "lfmmi", "model": "tdnn"}], ids=str
)
def test_a_run_resumes_exports_and_is_fine_tuned_in_its_pieces(project, monkeypatch, objective):
    monkeypatch.chdir(project.directory)
    project.options |= {"lexicon": None, "lm": None, "num_epochs": 1, **objective}
    project.run_here(vocab_size=30, exit_stage=1)
    assert "egs.all" not in project.run_here(vocab_size=30, units="bpe")
    export_model(project.exp, "exported")
    hypotheses = [line.split() for line in (project.exp / "decode_test/hyp.txt").read_text().splitlines()]
    assert [[each.id, *each.words] for each in Transcriber("exported").data_dir("data/test")] == hypotheses

    for text in Path("data").glob("*/text"):
        text.write_text(text.read_text().replace("SIX", "QUIZ"))
    project.run_here(init_model="exported", exp="tuned", text_case="lower", num_epochs=0, target="combine")
    old, new = (read_model(Path(exp, "final.safetensors")) for exp in (project.exp, "tuned"))
    old_units, new_units = (each.fields["network"]["units"] for each in (old, new))
    assert max(len(unit) for unit in old_units if unit != "<space>") > 2
    assert set(new_units) == {*map(str.lower, old_units), "q"}
    assert np.isin(old.tensors["output.bias"], new.tensors["output.bias"]).all()
