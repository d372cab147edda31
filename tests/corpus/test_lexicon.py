import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.corpus.case import case_of
from orchestrator.errors import InputError
from orchestrator.units.lexicon import read_lexicon

EXPECTED = {"A": [("EY",), ("AH",)], "TWO": [("T", "UW")]}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("lexicon") / "lexicon.txt"

    def read_text(text):
        path.write_bytes(text.encode())
        return read_lexicon(path)

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        "A EY\nA AH\nTWO T UW\n",
        "\ufeffA\tEY \r\n\r\nTWO\tT  UW\r\nA\tAH\r\nA\tEY",
        "A 1.0 EY\nA 2e-3 AH\nTWO 1 T UW\n",
        "A 1 EY\nA 1 AH\nTWO 1 T UW\n",
        "A 0.99 0.2 1.05 0.98 EY\nA 0.5 0.1 1.0 1.0 AH\nTWO T UW\n",
        ";;; licence\n## made by hand\n#\n# two words\nA  EY\nA(2)  AH # unstressed\nTWO  T UW\n",
    ],
)
def test_formats_read_alike(read, text):
    lexicon = read(text)
    assert lexicon.pronunciations == EXPECTED
    assert lexicon.units == ["AH", "EY", "T", "UW"]


@pytest.mark.parametrize(
    ("text", "pronunciations"),
    [
        ("A 1 2\nB 2 1\n", {"A": [("1", "2")], "B": [("2", "1")]}),
        ("A 0.5 1 2\n", {"A": [("1", "2")]}),
        ("C# C #\n#SHARP SH\n(2) T\n", {"C#": [("C", "#")], "#SHARP": [("SH",)], "(2)": [("T",)]}),
    ],
)
def test_words_and_phones_that_look_like_markup_are_kept(read, text, pronunciations):
    assert read(text).pronunciations == pronunciations


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A EY\n\nTWO\n", "lexicon.txt:3: 'TWO' has no phones"),
        ("A 1.0 EY\nTWO 0.5\n", "lexicon.txt:2: 'TWO' has no phones"),
        (";;; nothing\n", "the lexicon is empty"),
    ],
)
def test_faults_are_named(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_an4(shared):
    etc = shared / "corpora/an4/etc"
    lexicon = read_lexicon(etc / "an4.dic")
    assert lexicon.pronunciations["AND"] == [("AE", "N", "D"), ("AH", "N", "D")]
    assert set(lexicon.units) == set((etc / "an4.phone").read_text().split()) - {"SIL"}


names = st.text("abé語'-", min_size=1, max_size=3)
variants = st.lists(st.lists(names, min_size=1, max_size=3).map(tuple), min_size=1, max_size=3, unique=True)


@given(st.dictionaries(names, variants, min_size=1, max_size=4), st.sampled_from([" ", "\t", " 0.5 "]))
def test_what_is_written_is_read(read, pronunciations, gap):
    text = "".join(f"{word}{gap}{' '.join(v)}\n" for word in pronunciations for v in pronunciations[word])
    assert read(text).pronunciations == pronunciations


@given(st.text("a1.(2)#; \t\n\0", max_size=30))
def test_any_text_gives_a_usable_lexicon_or_an_input_error(read, text):
    try:
        lexicon = read(text)
    except InputError:
        return
    assert all(word and found and all(found) for word, found in lexicon.pronunciations.items())


def test_stress_marks_go_and_numbered_phones_stay(read):
    lexicon = read("the DH AH0\nthe(2) DH AH1\nthe(3) DH IY2\nten 10 a3\n").unstressed()
    assert lexicon.pronunciations == {"the": [("DH", "AH"), ("DH", "IY")], "ten": [("10", "a3")]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("US POLISH <unk>", {"US": "y", "POLISH": "o u", "IT": "i", "<unk>": "n"}),
        ("us polish <UNK>", {"us": "a", "polish": "o", "it": "i", "<unk>": "n", "<UNK>": "n"}),
        ("It us", {"us": "a", "US": "y", "polish": "o", "Polish": "u", "it": "i", "It": "i", "<unk>": "n"}),
    ],
)
def test_words_meet_the_text_in_its_case_and_an_exact_match_wins(read, text, expected):
    lexicon = read("us a\nUS y\npolish o\nPolish u\nit i\n<unk> n\n")
    matched = lexicon.matching(case_of(text.split()), text.split()).pronunciations
    assert matched == {word: [(phone,) for phone in ways.split()] for word, ways in expected.items()}
