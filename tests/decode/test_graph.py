import gzip
import subprocess

import numpy as np
import pytest

from orchestrator.decode.graph import build_graph
from orchestrator.decode.search import Searcher, Weights
from orchestrator.errors import InputError
from orchestrator.units.lexicon import Lexicon

LEXICON = Lexicon({"NO": [("n", "o")], "KNOW": [("n", "o")], "ON": [("o", "n")], "<s>": [("sil",)]})
MODEL = """\\data\\
ngram 1=6
ngram 2=3

\\1-grams:
-99 <s> -0.5
-1 </s>
-2 <unk>
-0.5 NO -0.3
-0.9 KNOW -0.3
-0.7 ON -0.2

\\2-grams:
-0.1 ON KNOW
-0.2 <unk> NO
-1.1 NO </s>

\\end\\
"""


def build(directory, content, lexicon=LEXICON):
    directory.mkdir(exist_ok=True)
    (directory / "lm").write_bytes(content if isinstance(content, bytes) else content.encode())
    return build_graph(lexicon, directory / "lm", directory / "graph")


def recognise(directory, columns):
    log_posteriors = (np.eye(4, dtype=np.float32)[columns] - 1) * 30
    return Searcher(directory / "graph", 16, 100).decode(log_posteriors, [Weights(1, 0)])[0]


def test_files_and_symbols(tmp_path, capsys):
    graph, words, tokens = build(tmp_path, MODEL)
    assert sorted(graph.parent.iterdir()) == [graph, tokens, words]
    assert words.read_text() == "<eps> 0\nKNOW 1\nNO 2\nON 3\n"
    assert tokens.read_text().splitlines()[:5] == ["<eps> 0", "<blk> 1", "n 2", "o 3", "sil 4"]
    assert recognise(tmp_path, [1, 2, 0, 2, 1, 0, 1, 2]) == ["NO", "ON", "KNOW"]
    assert capsys.readouterr().err == ""


def test_variants_of_a_model_give_the_same_bytes(tmp_path):
    variants = [
        MODEL,
        "It starts at \\data\\\n\\1-grams:\n" + MODEL.replace(" ", "\t").replace("\n", " \r\n"),
        gzip.compress(MODEL.replace("ON KNOW", "ON KNOW -0.4").encode()),
    ]
    built = {tuple(p.read_bytes() for p in build(tmp_path / str(n), text)) for n, text in enumerate(variants)}
    assert len(built) == 1


def test_words_may_look_like_the_symbols_of_a_graph(tmp_path):
    lexicon = Lexicon({"#0": [("n", "o")], "één": [("o", "n")], "<eps>": [("sil",)]})
    build(tmp_path, MODEL.replace("KNOW", "#0").replace("ON", "één").replace("NO", "<eps>"), lexicon)
    assert recognise(tmp_path, [2, 1, 3, 1, 2]) == ["één", "<eps>", "#0"]


def test_words_without_a_pronunciation_share_one_warning(tmp_path, capsys):
    build(tmp_path, MODEL, Lexicon({"NO": [("n", "o")], "EXTRA": [("x",)]}))
    (warning,) = capsys.readouterr().err.splitlines()
    assert warning.endswith("the lexicon lacks 2 of its words, which cannot be recognised: KNOW ON")
    assert recognise(tmp_path, [1, 2]) == ["NO"]


def test_ngrams_without_their_history_are_counted(tmp_path, capsys):
    model = MODEL.replace("2=3", "2=3\nngram 3=1").replace("\\end", "\\3-grams:\n-0.1 NO NO NO\n\\end")
    build(tmp_path, model)
    assert "left out 1 of the n-grams" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("word", "fix"), [("no", "It has 'NO' where the lexicon has 'no'"), ("JA", "for the same words")]
)
def test_no_shared_word_is_an_error(tmp_path, word, fix):
    with pytest.raises(InputError, match=f"none of its words is in the lexicon.*{fix}"):
        build(tmp_path, MODEL, Lexicon({word: [("n",)], "<unk>": [("spn",)]}))


def test_a_fault_after_the_unigrams_leaves_no_files(tmp_path):
    with pytest.raises(InputError, match=r"lm:14: .*cut short"):
        build(tmp_path, MODEL[: MODEL.index("ON KNOW")])
    assert not (tmp_path / "graph").exists()


def test_kaldi_decodes_with_the_graph(tmp_path, kaldi_env):
    graph, _, _ = build(tmp_path, MODEL)
    rows = np.tile((np.eye(4)[[2, 1, 0, 1, 2]] - 1) * 30, 2)
    scores = "utterance [\n" + "\n".join(" ".join(map(str, row)) for row in rows) + " ]\n"
    vector = tmp_path / "vector.fst"
    subprocess.run(["fstconvert", "--fst_type=vector", graph, vector], env=kaldi_env, check=True)
    command = ["decode-faster", "--acoustic-scale=1", vector, "ark:-", "ark,t:-"]
    kaldi = subprocess.run(command, input=scores, env=kaldi_env, capture_output=True, text=True, check=True)
    assert kaldi.stdout.split() == ["utterance", "3", "1"]
