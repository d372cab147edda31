import contextlib
import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.corpus.arpa import ArpaReader, check_arpa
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
    assert check_arpa(path) == {"<s>", "</s>", "A"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"\\data\\", b"data", "lm: there is no \\data\\ line"),
        (
            b"\\data\\",
            b"mmap lm http://kheafield.com/code format version 5\n\0",
            "lm: this is a KenLM binary",
        ),
        (b"ngram 2", b"ngram 3", "lm:3: expected 'ngram 2=COUNT'"),
        (b"-0.75 </s>\n", b"", "lm: </s> is not among the 1-grams"),
        (b"-99 <s>", b"-99 <S>", "lm: <s> is not among the 1-grams"),
        (b"1=3", b"1=4", "lm:10: the header promises 4 1-grams, but 3 end here"),
        (b"2=2", b"2=1", "lm:14: the header promises 1 2-grams, but 2 end here"),
        (b"ngram 2=2\n", b"", "lm:9: expected \\end\\, not \\2-grams:"),
        (b"-0.25", b"-0,25", "lm:8: '-0,25' is not a base-10 logarithm"),
        (b"-0.125", b"nan", "lm:8: 'nan' is not a base-10 logarithm"),
        (b"-0.25", b"0.25", "lm:8: 0.25 is above 0"),
        (b"-0.75 </s>", b"-0.75 A", "lm:8: 'A' is listed twice"),
        (b"<s> A", b"<s>", "lm:11: expected a log probability, 2 words"),
        (b"<s> A", b"<s> B", "lm:11: 'B' is not among the 1-grams"),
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


def test_the_quick_check_stops_after_the_unigrams(path):
    path.write_bytes(MODEL.replace(b"-0.1 <s> A", b"rubbish"))
    assert check_arpa(path) == {"<s>", "</s>", "A"}


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        check_arpa(tmp_path / "absent")


def test_an4(shared):
    vocabulary = check_arpa(shared / "corpora/an4/etc/an4.lm")
    assert len(vocabulary) == 107
    assert {"O", "OH", "<UNK>"} < vocabulary


@given(st.integers(0, len(MODEL)), st.integers(0, 12), st.binary(max_size=4) | st.sampled_from(MODEL.split()))
def test_any_damage_is_read_or_gives_an_input_error(path, start, length, replacement):
    with contextlib.suppress(InputError):
        assert all(
            ngram[1] <= 0.001 for ngram in read(path, MODEL[:start] + replacement + MODEL[start + length :])
        )
