"""Users' words on their way in, and in what is written."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from praatio import textgrid

from orchestrator.corpus.utterance import Utterance
from orchestrator.decode.kept_words import KeptWords
from orchestrator.errors import KorchError
from orchestrator.inference import Alignment, TimedWord, format_textgrid
from orchestrator.inference.alignment.frames import Outputs
from orchestrator.inference.alignment.pronouncing import Pronouncer
from orchestrator.inference.alignment.result import Misfit, Phone
from orchestrator.inference.alignment.segments import segments_of
from orchestrator.units.lexicon import Lexicon


def pronounced(graph, units, text, unspaced=False, lexicon=None):
    pronouncer, names = Pronouncer(graph, Outputs(units), unspaced, lexicon), ["", *units, "?"]
    ways = pronouncer.ways(pronouncer.words(text.split()))
    return {word: [" ".join(names[unit] for unit in way) for way in each] for word, each in ways.items()}


def kept(graph, entries):
    lexicon = Lexicon({word: [tuple(way.split()) for way in ways] for word, ways in entries.items()})
    list(KeptWords(graph).write(lexicon, None))
    return lexicon.units


def test_phones_are_found_whatever_the_case_and_the_punctuation(tmp_path):
    units = kept(tmp_path, {"A": ["AH", "EY"], "CAFE": ["K AH"], "IT'S": ["T S"], "[NOISE]": ["NSN"]})
    assert pronounced(tmp_path, units, '"a, — It\u2019s Café! a-cafe [noise] 42 [music] ... zoo') == {
        '"a,': ["AH", "EY"],
        "It\u2019s": ["T S"],
        "Café!": ["K AH"],
        "a-cafe": ["AH K AH", "EY K AH"],
        "[noise]": ["NSN"],
        **{word: ["?"] for word in ("42", "[music]", "zoo")},
    }


def test_a_large_lexicon_teaches_new_words_and_a_given_one_comes_first(tmp_path):
    words = [a + b + c + d for a in "bdkm" for b in "aiou" for c in "bdkm" for d in "aiou"]
    units = kept(tmp_path, {word: [" ".join(word.upper())] for word in words})
    (tmp_path / "own").write_text("BABA M A1\n42 D U\n")
    assert pronounced(tmp_path, units, "Kumida. baba 42 b2b", lexicon=tmp_path / "own") == {
        "Kumida.": ["K U M I D A"],
        "baba": ["M A"],
        "42": ["D U"],
        "b2b": ["?"],
    }
    (tmp_path / "own").write_text("zoo Z U\n")
    with pytest.raises(KorchError, match="own: zoo has the phone Z, which the model lacks"):
        pronounced(tmp_path, units, "zoo", lexicon=tmp_path / "own")


@pytest.mark.parametrize(
    ("units", "text", "expected"),
    [
        ("a b é", "Abé, b'a [ab] 1", ["a b é _", "b a _", "?", "?"]),
        ("A B ,", "ab, À", ["A B , _", "A _"]),
        ("a b ab b_", "ABAB Bab.", ["ab ab _", "b ab _"]),
        ("你 好 a", "你好。a", ["你", "好", "a _"]),
    ],
)
def test_characters_and_subwords_spell_what_they_can(tmp_path, units, text, expected):
    names = f"{units} _".replace("_", "<space>").split()
    found = pronounced(tmp_path, names, text, unspaced="你" in units)
    assert [way.replace("<space>", "_") for (way,) in found.values()] == expected


@st.composite
def alignments(draw):
    texts = st.text(st.sampled_from("\"'=[]<>!\\aé語"), min_size=1, max_size=5)
    steps = st.tuples(texts, st.sampled_from([0, 0, 0.1, 0.4, 2]), st.sampled_from([0, 0.3, 0.35, 0.9, 0.9]))
    words, now = [], 0
    for text, pause, length in draw(st.lists(steps, max_size=50)):
        words.append(TimedWord(text, round(now + pause, 2), now := round(now + pause + length, 2), 1))
    phones = [Phone(*word[:3]) for word in words if word.start < word.end]
    return Alignment(Utterance("talk", "me", (), "talk.wav", (100, -1)), now + 1, words, phones, [])


@pytest.fixture(scope="module")
def grid_file(tmp_path_factory):
    return tmp_path_factory.mktemp("grids") / "talk.TextGrid"


@given(alignments())
def test_praatio_reads_a_textgrid_back(grid_file, alignment):
    grid_file.write_text(format_textgrid(alignment), "utf-8")
    grid = textgrid.openTextgrid(str(grid_file), includeEmptyIntervals=True, reportingMode="error")
    assert grid.tierNames == ("words", "phones") and grid.maxTimestamp == round(alignment.seconds, 3)
    for tier in grid.tiers:
        assert [(label, start, end) for start, end, label in tier.entries if label] == alignment.phones
        assert all(one.end == other.start for one, other in pairwise(tier.entries))


@given(alignments())
def test_segments_are_short_apart_and_have_the_words_that_lie_in_them(alignment):
    segments = list(segments_of(alignment))
    assert [each.id for each in segments] == sorted({each.id for each in segments})
    assert all(one.segment[1] <= other.segment[0] for one, other in pairwise(segments))
    for each in segments:
        start, end = (round(time - 100, 3) for time in each.segment)
        assert 0 <= start < end <= min(start + 15.001, alignment.seconds)
        assert each.words == tuple(text for text, *at in alignment.phones if at[0] < end and at[1] > start)


def test_segments_leave_out_clear_misfits_and_speech_with_no_text():
    words = [TimedWord(f"w{place}", place + 0.1, place + 1, 1) for place in range(12) if place != 8]
    phones = [Phone("p", place + 0.1, place + 1) for place in range(12)]
    misfits = [Misfit(30, 3, 4, range(3, 4)), Misfit(30, 8, 9, range(8, 8)), Misfit(2, 5, 6, range(5, 6))]
    alignment = Alignment(Utterance("talk", "me", (), "talk.wav"), 13, words, phones, misfits)
    assert [(each.segment, len(each.words)) for each in segments_of(alignment)] == [
        ((0, 3.05), 3),
        ((4.05, 8.05), 4),
        ((9.05, 12.25), 3),
    ]
