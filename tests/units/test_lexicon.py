import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.corpus.text import case_of
from orchestrator.errors import InputError
from orchestrator.units.lexicon import read_lexicon

EXPECTED = {"A": [("EY",), ("AH",)], "TWO": [("T", "UW")]}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("lexicon") / "lexicon.txt"

    def read_text(text):
        path.write_bytes(text.encode(errors="surrogateescape"))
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
        "A [A] EY\nA [a b] 0.5 AH\n!ENTER []\nTWO [] 1.0 T UW\n",
        "A\t[A]\tEY\nA [A]\tAH\nTWO\t\t[2] T UW\n",
        "A\t1\t0\t1\t1\tEY\nA\t0.5\t0.1\t1\t1.1\tAH\nTWO\tT UW\n",
        "A\t1\tEY\nA\tAH\nTWO\tT UW\n",
        "A 1.\tEY\nA -0.7 AH\t# a remark\nTWO 1.0E+00 T UW #1\n",
        "A A EY\nA A AH\nTWO TWO T UW\n",
        "A\u3000EY\nA\u00a0AH\nTWO T UW\n",
        ";;; caf\udce9\nA  EY\nA(1)  AH\nTWO  T UW\n",
    ],
)
def test_formats_read_alike(read, text):
    lexicon = read(text)
    assert not lexicon.skipped
    assert lexicon.pronunciations == EXPECTED
    assert lexicon.units == ["AH", "EY", "T", "UW"]


@pytest.mark.parametrize(
    ("text", "pronunciations"),
    [
        ("A 1 2\nB 2 1\n", {"A": [("1", "2")], "B": [("2", "1")]}),
        ("eux 1.0 2\noeuf 1.0 9 f\n", {"eux": [("2",)], "oeuf": [("9", "f")]}),
        ("[noise] [NSN]\n\\'EM ['EM] m\n", {"[noise]": [("[NSN]",)], "'EM": [("m",)]}),
        ('"\'em" ah m\n"QUOTE k "o t\n', {"'em": [("ah", "m")], '"QUOTE': [("k", '"o', "t")]}),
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
        ("A [A] EY\nTWO [TWO]\n", "lexicon.txt:2: 'TWO' has no phones"),
        ("CAF\udcc9 K\n" * 6, "lexicon.txt:1: byte 0xc9 is not UTF-8. Save"),
        ("GO ON\tG\n", "lexicon.txt:1: 'GO ON' is skipped"),
        (";;; nothing\n", "the lexicon is empty"),
    ],
)
def test_faults_are_named(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("A TWO\tEY T UW", "'A TWO' is skipped"),
        ('"A TWO" EY T UW', "'A TWO' is skipped"),
        ("A TWO\t[A TWO]\t0.5\tEY T UW", "'A TWO' is skipped"),
        ("10\u00a0000 T EH N", "a word holds no spaces"),
        ("D\udcc9J\udcc0  D EY2 JH AA1", "byte 0xc9 is not UTF-8"),
    ],
)
def test_an_entry_that_no_transcript_can_use_is_skipped_and_named(read, line, message):
    lexicon = read(f"A EY\n{line}\nA AH\nTWO T UW\n")
    (skipped,) = lexicon.skipped
    assert (lexicon.pronunciations, skipped.line) == (EXPECTED, 2) and message in skipped.message


def test_turkish_words_meet_their_capitals(read):
    lexicon, words = read("I\u015eIK a\n\u0130Y\u0130 b\n"), ["\u0131\u015f\u0131k", "iyi"]
    assert lexicon.matching("lower", words, turkic=True).pronunciations == dict(
        zip(words, [[("a",)], [("b",)]], strict=True)
    )
    assert lexicon.matching("keep", ["\u0130yi"], turkic=True).pronunciations["\u0130yi"] == [("b",)]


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


@given(st.text("a1.(2)[]#; \t\n\0", max_size=30))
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
