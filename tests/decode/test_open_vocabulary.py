import pytest

from orchestrator.decode.recognised import Span
from orchestrator.decode.search import Searcher, Weights
from orchestrator.decode.vocabulary import prepare_search
from orchestrator.options import Options
from orchestrator.units import Spelling
from tests.decode.test_search import spoken

TEXT = [line.split() for line in ("the cat sat", "the rat [noise] ran", "a cat ran", "the cat ran")]
ALPHABET = [*"acehnrst", "[noise]"]
CHARACTERS = Spelling("characters", alphabet=ALPHABET)
SUBWORDS = Spelling("bpe", alphabet=ALPHABET, learnt=["at<space>", "th"])
PLAIN = Weights(1, 0)


def searcher_for(directory, spelling=CHARACTERS, **options):
    prepare_search(Options(**options), spelling, None, TEXT, directory)
    return Searcher(directory, 40, 1000)


def said(frames, spelling=CHARACTERS, others=-30.0):
    return spoken(spelling.lexicon([]), frames.replace("_", "<space>"), others)


@pytest.mark.parametrize("options", [{}, {"graph_size": 1}])
def test_a_new_word_comes_out_with_its_times_and_doubt_goes_to_a_known_one(tmp_path, options):
    searcher, speech = searcher_for(tmp_path, **options), "t h e _ - h e - e a t _ r a n _"
    assert searcher.timed(said(speech), PLAIN) == [
        Span("the", 0, 3),
        Span("heeat", 5, 11),
        Span("ran", 12, 15),
    ]
    assert searcher.decode(said("t h e _ h a t _ r a n _", others=-4), [PLAIN]) == [["the", "cat", "ran"]]
    assert searcher.decode(said("_ - a _ [noise] _"), [PLAIN]) == [["a", "[noise]"]]


def test_subwords_spell_a_new_word(tmp_path):
    speech = said("th at_ c at_ th e n _", SUBWORDS)
    assert searcher_for(tmp_path, SUBWORDS).decode(speech, [PLAIN]) == [["that", "cat", "then"]]


def test_a_closed_vocabulary_gives_only_known_words(tmp_path):
    (words,) = searcher_for(tmp_path, open_vocabulary=False).decode(said("t h e _ h a t _"), [PLAIN])
    assert words == ["the", "cat"]
