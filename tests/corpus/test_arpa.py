import contextlib
import gzip
import subprocess

import kaldifst
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.corpus.arpa import ArpaReader, check_arpa, ranked_words
from orchestrator.corpus.problems import Problems
from orchestrator.decode.grammar import grammar_fst
from orchestrator.errors import InputError

MODEL = b"""\\data\\
ngram 1=3
ngram 2=2

\\1-grams:
-99 <s> -0.5
-0.75 </s>
-0.25 A -0.125

\\2-grams:
-0.1 <s> A
-0.2 A </s>

\\end\\
"""
NGRAMS = [
    (["<s>"], -99, -0.5),
    (["</s>"], -0.75, 0),
    (["A"], -0.25, -0.125),
    (["<s>", "A"], -0.1, 0),
    (["A", "</s>"], -0.2, 0),
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("arpa") / "lm"


def read(path, content):
    path.write_bytes(content)
    reader = ArpaReader(path)
    return [ngram for order in range(1, len(reader.counts) + 1) for ngram in reader.section(order)]


@pytest.mark.parametrize(
    "content",
    [
        MODEL,
        b"Beginning of data mark: \\data\\\nngram 1=nr\n\\1-grams:\np_1 wd_1\n" + MODEL + b"a signature\n",
        MODEL.replace(b" ", b"\t").replace(b"\n", b"  \r\n"),
        MODEL.replace(b"\n\n", b"\n").replace(b"=", b"=   ").rstrip(),
        MODEL.replace(b"-99", b"-inf").replace(b"-0.25", b"-2.5E-01"),
        MODEL.replace(b"2=2", b"2=2\nngram 3=0"),
        MODEL.replace(b"2=2", b"2=2\nngram 3=0").replace(b"\\end", b"\\3-grams:\n\\end"),
        MODEL.decode().encode("utf-16"),
        gzip.compress(MODEL),
    ],
    ids=["plain", "prose", "tabs", "packed", "numbers", "no-heading", "empty-order", "utf-16", "gzip"],
)
def test_variants_read_alike(path, content):
    assert read(path, content) == NGRAMS
    assert ranked_words(path) == ["A", "</s>", "<s>"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"\\data\\", b"data", "lm: there is no \\data\\ line"),
        (
            b"\\data\\",
            b"mmap lm http://kheafield.com/code format version 5\n\0",
            "lm: this is a KenLM binary",
        ),
        (b"ngram 1=3", b"ngram one", "lm:5: expected 'ngram 1=COUNT'"),
        (b"</s>", b"</S>", "lm: </s> is not among the n-grams"),
        (b"-99 <s>", b"-99 <S>", "lm: <s> is not among the 1-grams"),
        (b"2=2", b"2=1", "lm:14: the header promises 1 2-grams, but 2 end here"),
        (b"ngram 2=2\n", b"", "lm:9: expected \\end\\, not \\2-grams:"),
        (b"-0.25", b"-0,25", "lm:8: '-0,25' is not a base-10 logarithm"),
        (b"-0.125", b"nan", "lm:8: 'nan' is not a base-10 logarithm"),
        (b"<s> A", b"<s>", "lm:11: expected a log probability, 2 words"),
    ],
)
def test_faults_are_named(path, old, new, message):
    with pytest.raises(InputError) as error:
        read(path, MODEL.replace(old, new))
    assert message in str(error.value)


@pytest.mark.parametrize("content", [MODEL.rstrip(), gzip.compress(MODEL)], ids=["plain", "gzip"])
def test_a_cut_at_any_byte_is_named(path, content):
    for length in range(len("\\data\\"), len(content)):
        with pytest.raises(InputError, match="cut short"):
            read(path, content[:length])


def with_unigram(line):
    return MODEL.replace(b"1=3", b"1=4").replace(b"-0.25", line + b"\n-0.25")


ODD_MODELS = {
    "no-break": (with_unigram("-2 10\u00a0000 -0.1".encode()), "lm:8: '10\\xa0000' is left out"),
    "wide-space": (with_unigram("-2\t\u3000\t-0.1".encode()), "holds a kind of space"),
    "at-the-end": (with_unigram("-2 A\u2028".encode()), "holds a kind of space"),
    "latin-1": (with_unigram(b"-2 caf\xe9"), "byte 0xe9 is not UTF-8"),
    "twice": (with_unigram(b"-2 A -0.125"), "'A' is listed twice"),
    "fewer": (MODEL.replace(b"1=3", b"1=4"), "lm:10: the header promises 4 1-grams, but 3 end here"),
    "positive": (MODEL.replace(b"-0.25", b"0.25"), "lm:8: 0.25 is above 0"),
    "no-unigram": (MODEL.replace(b"2=2", b"2=3").replace(b"-0.2 A", b"-1 A B\n-0.2 A"), "'B' is not among"),
    "no-end-unigram": (MODEL.replace(b"-0.75 </s>", b"-2 B"), "'</s>' is not among"),
    "header": (MODEL.replace(b"ngram 1=3\nngram 2=2", b"ngram 2 = 2\nmade by me\nngram 1=3"), ""),
    "windows": (MODEL.replace(b"-99", b"-1.#INF"), ""),
}


@pytest.mark.parametrize(("content", "warning"), ODD_MODELS.values(), ids=ODD_MODELS)
def test_what_is_odd_is_named_and_does_not_stop_the_reading(path, content, warning):
    path.write_bytes(content)
    check_arpa(path, problems := Problems())
    assert sorted(ranked_words(path, whole=True)) == ["</s>", "<s>", "A", *["B"] * (b" B" in content)]
    assert [warning in str(each) for each in problems.warnings] == [True] * bool(warning)


@pytest.mark.parametrize("name", ODD_MODELS)
def test_an_odd_model_gives_the_grammar_of_kaldis_arpa2fst(tmp_path, kaldi_env, name):
    (tmp_path / "lm").write_bytes(ODD_MODELS[name][0])
    (tmp_path / "words").write_text("<eps> 0\nA 1\nB 2\n#0 3\n<s> 4\n</s> 5\n")
    command = ["arpa2fst", "--disambig-symbol=#0", "--read-symbol-table=words", "lm", "G.fst"]
    subprocess.run(command, cwd=tmp_path, env=kaldi_env, check=True, capture_output=True)
    theirs = kaldifst.StdVectorFst.read(str(tmp_path / "G.fst"))
    ours = grammar_fst(tmp_path / "lm", {"A": 1, "B": 2}, 3)
    if b" B" in ODD_MODELS[name][0]:
        # Kaldi goes on to remove the state after B, which only backs off, at no cost.
        ours, theirs = (
            sorted(arc for line in each.to_str().splitlines() if (arc := line.split()[2:]) != ["3", "0"])
            for each in (ours, theirs)
        )
        assert ours == theirs and any(arc[:1] == ["2"] for arc in ours)
    else:
        assert ours.to_str() == theirs.to_str()


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        ranked_words(tmp_path / "absent")


def test_an4(shared):
    vocabulary = set(ranked_words(shared / "corpora/an4/etc/an4.lm"))
    assert len(vocabulary) == 107
    assert {"O", "OH", "<UNK>"} < vocabulary


@given(st.integers(0, len(MODEL)), st.integers(0, 12), st.binary(max_size=4) | st.sampled_from(MODEL.split()))
def test_any_damage_is_read_or_gives_an_input_error(path, start, length, replacement):
    with contextlib.suppress(InputError):
        ngrams = read(path, MODEL[:start] + replacement + MODEL[start + length :])
        assert all(-99 <= ngram[1] <= 99 and all(ngram[0]) for ngram in ngrams)
