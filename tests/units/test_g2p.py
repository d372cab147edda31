import zlib

import kaldialign
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.units.g2p import G2p
from orchestrator.units.guesses import FEWEST_ENTRIES, Guesser
from orchestrator.units.lexicon import Lexicon, read_lexicon
from tests.units.spelling_rules import make_up


def guesser_of(entries):
    return Guesser(Lexicon({word: [phones] for word, phones in entries.items()}), any_case=True)


def test_it_learns_silent_letters_digraphs_and_context():
    entries = list(make_up(2200).items())
    held_out = dict(entries[2000:])
    guessed = guesser_of(dict(entries[:2000])).guess(list(held_out))
    assert sum(guessed[word] == phones for word, phones in held_out.items()) >= 0.97 * len(held_out)


def test_a_guess_depends_neither_on_the_other_words_nor_on_the_lexicons_order():
    entries, words = make_up(300), list(make_up(30, seed=1))
    together = guesser_of(entries).guess(words)
    assert guesser_of(dict(reversed(entries.items()))).guess(words[::7]).items() <= together.items()


def test_a_letter_may_stand_for_a_whole_syllable():
    sounds = {chr(0x4E00 + k): (f"c{k % 5}", "j", f"v{k % 7}", "n") for k in range(20)}
    entries = {a + b: sounds[a] + sounds[b] for a in sounds for b in sounds if a != b}
    word = "\u4e03\u4e03\u4e09"
    assert guesser_of(entries).guess([word]) == {word: sum(map(sounds.get, word), ())}


@pytest.mark.parametrize("word", ["<UNK>", "[NOISE]", "!SIL", "ÜTE", "7", "TO" * 30])
def test_what_cannot_be_guessed(word):
    guesser = guesser_of(make_up(300) | dict.fromkeys(["<UNK", "[>]", "A!L", "A7"], ("S",)))
    assert guesser.can_guess("Tote") and not guesser.can_guess(word)


def test_a_tiny_lexicon_teaches_nothing():
    assert not guesser_of(make_up(FEWEST_ENTRIES - 1)).can_guess("TOTE")


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.text("abc", min_size=1, max_size=9), st.text("xyz", min_size=1)), min_size=1))
def test_any_lexicon_gives_pronunciations_in_its_own_phones(pairs):
    entries = [(word, tuple(phones[: 2 * len(word)])) for word, phones in pairs]
    units = {phone for _, phones in entries for phone in phones}
    words = [word[::-1] * 2 for word, _ in entries]
    assert all(units.issuperset(phones) for phones in G2p(entries, 2).pronounce(words))


def test_english_from_a_tenth_of_the_cmu_dictionary(shared):
    listed = read_lexicon(shared / "corpora/mini-librispeech/cmudict.dict").unstressed().pronunciations
    lots = {word: zlib.crc32(word.encode()) % 100 for word in listed}
    guesser = Guesser(Lexicon({word: listed[word] for word in listed if lots[word] < 10}), any_case=True)
    guessed = guesser.guess([word for word in listed if lots[word] == 10 and guesser.can_guess(word)])
    errors = sum(kaldialign.edit_distance(listed[word][0], way)["total"] for word, way in guessed.items())
    assert errors < 0.13 * sum(len(listed[word][0]) for word in guessed)
