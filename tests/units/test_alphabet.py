import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import InputError
from orchestrator.units import WORD_END
from orchestrator.units.alphabet import alphabet_of, read_alphabet, spell


def test_deepspeechs_file_is_read(tmp_path):
    (tmp_path / "alphabet.txt").write_text("# Each line is one label\r\n \r\nb\r\né\r\n'\r\n\\#\r\n# End\r\n")
    assert read_alphabet(tmp_path / "alphabet.txt") == ["#", "'", "b", "é"]


@pytest.mark.parametrize(("text", "message"), [("a\nb c\n", ":2: 'b c' is 3 characters"), ("# a\n", "empty")])
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "alphabet.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read_alphabet(tmp_path / "alphabet.txt")


def test_the_units_are_the_alphabet_whatever_the_words():
    lexicon = spell(["ab", "ax", "ab"], ["a", "b", "c"])
    assert lexicon.pronunciations == {"ab": [("a", "b", WORD_END)]}
    assert lexicon.units == spell([], ["a", "b", "c"]).units == [WORD_END, "a", "b", "c"]


def test_a_marker_is_one_unit_and_is_spelled_only_by_an_alphabet_without_it():
    alphabet = alphabet_of(["no", "[noise].", "<unk>"])
    assert alphabet == [".", "<unk>", "[noise]", "n", "o"]
    assert spell(["[noise].", "[on]"], alphabet).pronunciations == {"[noise].": [("[noise]", ".", WORD_END)]}
    assert spell(["[o]"], "[]o").pronunciations == {"[o]": [(*"[o]", WORD_END)]}


def test_text_without_spaces_has_no_unit_between_characters_and_can_say_each():
    spelled = spell(["今天", "ok"], "今天ko", unspaced=True).pronunciations
    assert spelled == {"ok": [(*"ok", WORD_END)], "今": [("今",)], "今天": [("今", "天")], "天": [("天",)]}


@given(st.sets(st.characters(categories=["L", "N", "P"], max_codepoint=0x2FF), min_size=1), st.booleans())
def test_any_alphabet_reads_back_composed(tmp_path_factory, characters, decomposed):
    path = tmp_path_factory.getbasetemp() / "alphabet.txt"
    lines = "\n".join(["# Comment", " ", *characters]).replace("\n#", "\n\\#")
    path.write_text(unicodedata.normalize("NFD" if decomposed else "NFC", lines))
    assert read_alphabet(path) == sorted(characters)


@pytest.mark.parametrize("end", ["", ",", ";;"])
def test_a_spreadsheets_quotes_and_separators_are_no_characters(tmp_path, end):
    entries = ['"# a comment, with a comma"', '" "', "a", '""""', '","', "\\#"]
    (tmp_path / "alphabet.txt").write_text("".join(f"{entry}{end}\n" for entry in entries))
    assert read_alphabet(tmp_path / "alphabet.txt") == ['"', "#", ",", "a"]
