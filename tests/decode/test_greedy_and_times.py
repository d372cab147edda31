import pytest

from orchestrator.decode.greedy import GreedySearcher, write_spellings
from orchestrator.decode.recognised import Span
from orchestrator.decode.search import Searcher, Weights
from orchestrator.decode.vocabulary import prepare_search
from orchestrator.errors import InputError
from orchestrator.options import Options
from orchestrator.units import Spelling
from orchestrator.units.alphabet import spell
from orchestrator.units.lexicon import Lexicon
from tests.decode.test_search import GRID, TRICKY, arpa_text, noise, spoken, unigram_graph

PLAIN = Weights(1, 0)
LETTERS = spell([], "abc")
SAID = spoken(LETTERS, "- a a b - b - <space> <space> - c - a -  <space> -")


def greedy(directory, lexicon, **counts):
    write_spellings(lexicon, directory, counts)
    return GreedySearcher(directory)


def test_greedy_spells_any_word(tmp_path):
    searcher = greedy(tmp_path, LETTERS)
    assert searcher.timed(SAID, PLAIN) == [Span("abb", 1, 6), Span("ca", 10, 13)]
    assert searcher.decode(spoken(LETTERS, "<space> a <space> - <space> b"), [PLAIN]) == [["a", "b"]]
    assert searcher.decode(SAID[:0], [PLAIN]) == searcher.decode(SAID[:1], [PLAIN]) == [[]]


def test_greedy_cuts_phones_into_words_and_shows_what_is_left_over(tmp_path):
    lexicon = Lexicon({"AB": [("a", "b")], "TOO": [("a", "b")], "ABC": [tuple("abc")], "CD": [("c", "d")]})
    searcher = greedy(tmp_path, lexicon, TOO=2, AB=1)
    found = searcher.timed(spoken(lexicon, "a b c d - d - d a b c"), PLAIN)
    assert found == [Span("TOO", 0, 2), Span("CD", 2, 4), Span("<unk>", 5, 8), Span("ABC", 8, 11)]


def test_an_lms_words_are_spelled_and_timed_without_the_space(tmp_path, capsys):
    model = {(word,): (-1, 0) for word in ["<s>", "</s>", "<unk>", "abb", "ca", "dab"]}
    (tmp_path / "lm").write_text(arpa_text(model, 1))
    prepare_search(Options(), Spelling(alphabet="abc"), tmp_path / "lm", [["a"]], tmp_path)
    assert (
        "the alphabet cannot spell 1 of its words, which cannot be recognised: dab" in capsys.readouterr().err
    )
    assert Searcher(tmp_path, 16, 100).timed(SAID, PLAIN) == [Span("abb", 1, 6), Span("ca", 10, 13)]
    with pytest.raises(InputError, match="same letters and case"):
        prepare_search(Options(), Spelling(alphabet="AC"), tmp_path / "lm", [["CA"]], tmp_path)


@pytest.mark.parametrize("search", ["beam", "greedy"])
def test_thousands_of_characters_without_spaces_make_a_small_graph_and_are_timed(tmp_path, search):
    spelling = Spelling(
        alphabet=["o", "k", "[noise]", *map(chr, range(0x4E00, 0x4E00 + 2000))], unspaced=True
    )
    prepare_search(Options(search=search), spelling, None, [["一", "丁", "ok", "[noise]"]] * 2, tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 1e6
    searcher = Searcher(tmp_path, 16, 100) if search == "beam" else GreedySearcher(tmp_path)
    said = spoken(spelling.lexicon([]), "一 一 丁 - 丁 o k <space> 七 [noise] <space>")
    expected = [("一", 0, 2), ("丁", 2, 3), ("丁", 4, 5), ("ok", 5, 7), ("七", 8, 9), ("[noise]", 9, 10)]
    assert searcher.timed(said, PLAIN) == expected


def test_an_estimated_lm_uses_its_context_and_knows_the_whole_lexicon(tmp_path):
    (tmp_path / "lexicon").write_text("TO t u\nTWO t u\nGO g o\nONE w n\nRARE r\n")
    spelling = Spelling("phones", str(tmp_path / "lexicon"))
    prepare_search(Options(), spelling, None, [["GO", "TO"], ["ONE", "TWO"]] * 3, tmp_path)
    said = spoken(spelling.lexicon([]), "w n t u g o t u r")
    assert Searcher(tmp_path, 16, 100).decode(said, [PLAIN]) == [["ONE", "TWO", "GO", "TO", "RARE"]]


def test_timed_words_are_the_decoded_ones_and_never_overlap(tmp_path):
    searcher = Searcher(unigram_graph(tmp_path, TRICKY), 3, 4)
    for seed in range(30):
        scores, weights = noise(seed, seed, 4), GRID[seed % len(GRID)]
        spans = searcher.timed(scores, weights)
        assert [span.text for span in spans] == searcher.decode(scores, [weights])[0]
        bounds = [0, *(frame for span in spans for frame in span[1:]), seed]
        assert bounds == sorted(bounds) and all(span.first < span.end for span in spans)
