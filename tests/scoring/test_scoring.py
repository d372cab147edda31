import math
import random
import subprocess

import pytest

from orchestrator.decode.search import Weights
from orchestrator.decode.sweep import choose_weights
from orchestrator.errors import KorchError
from orchestrator.scoring.alignment import ErrorCounts, format_wer, score


def test_the_rate_is_over_the_corpus_not_a_mean_of_utterances():
    nine = list("abcdefghi")
    assert format_wer(score({"u": ["yes"], "v": nine}, {"u": ["no"], "v": nine, "other": ["x"]})) == (
        "%WER 10.00 [ 1 / 10, 0 ins, 0 del, 1 sub ]\n"
        "%SER 50.00 [ 1 / 2 ]\n"
        "Scored 2 sentences, 0 not present in hyp.\n"
    )


def test_empty_references_and_hypotheses():
    counts = score({"u": [], "v": ["a", "b"], "w": []}, {"u": ["a"], "v": [], "w": []})
    assert counts == ErrorCounts(
        2, insertions=1, deletions=2, substitutions=0, sentences=3, wrong_sentences=2
    )
    assert counts.wer == 150
    assert score({}, {}).wer == score({"u": []}, {"u": []}).wer == 0
    assert score({"u": []}, {"u": ["a"]}).wer == math.inf


def test_a_missing_hypothesis_is_an_error():
    with pytest.raises(KorchError, match="no hypothesis for 1 of 2 utterances, first 'v'"):
        score({"u": ["a"], "v": ["b"]}, {"u": ["a"]})


@pytest.mark.parametrize("words", ["ab", "abcd", "abcdefghijklmnop"])
def test_the_report_equals_compute_wer(tmp_path, kaldi_env, words):
    rng = random.Random(words)
    texts = [{f"u{n:03}": rng.choices(words, k=rng.randint(0, 12)) for n in range(500)} for _ in range(2)]
    for name, text in zip(["ref", "hyp"], texts, strict=True):
        (tmp_path / name).write_text("".join(f"{key} {' '.join(text[key])}\n" for key in text))
    command = ["compute-wer", "--text", "ark:ref", "ark:hyp"]
    kaldi = subprocess.run(command, cwd=tmp_path, env=kaldi_env, capture_output=True, text=True, check=True)
    assert format_wer(score(*texts)) == kaldi.stdout


@pytest.mark.parametrize(
    ("rows", "chosen"),
    [
        ([[7]], (0, 0)),
        ([[3, 9, 4, 4, 4]], (0, 0)),
        ([[3, 9, 3, 3, 3, 9]], (0, 3)),
        ([[5, 5, 5, 5, 5, 9]], (0, 2)),
        ([[9, 3, 3, 4]], (0, 2)),
        ([[0, 0, 0]] * 5, (2, 1)),
        ([[2, 2, 2, 8], [2, 2, 2, 8], [2, 2, 2, 8], [8, 8, 8, 2]], (1, 1)),
        ([[1, 1], [1, 1]], (0, 0)),
    ],
)
def test_ties_go_to_the_middle_of_the_plateau(rows, chosen):
    errors = {Weights(2**i, j - 1): count for i, row in enumerate(rows) for j, count in enumerate(row)}
    expected = Weights(2 ** chosen[0], chosen[1] - 1)
    assert choose_weights(errors) == choose_weights(dict(reversed(errors.items()))) == expected
