"""The one normalisation of transcripts, for training and for scoring."""

import re
import sys
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from operator import attrgetter
from typing import Literal

from orchestrator.corpus.utterance import Utterance

Case = Literal["keep", "lower", "upper"]
Punctuation = Literal["keep", "remove"]

# A soft hyphen, a word joiner, a BOM and the marks of direction. The joiners U+200C and U+200D are spelling.
_INVISIBLE = dict.fromkeys([0xAD, 0x2060, 0xFEFF, 0x200E, 0x200F, *range(0x202A, 0x202F)], "") | {0x200B: " "}
_PLAIN_MARKS = str.maketrans("\u2019\u2018\u2010\u2011", "''--")
_MARKER = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")


@dataclass(frozen=True)
class TextForm:
    case: Case = "keep"
    punctuation: Punctuation = "keep"

    def words(self, text: str) -> list[str]:
        if not text.isascii():
            text = compose(text.translate(_INVISIBLE))
        if self.case == self.punctuation == "keep":
            return text.split()
        return [part for word in text.split() for part in self._simplified(word).split()]

    def apply(self, utterances: list[Utterance]) -> tuple[list[Utterance], set[str]]:
        """The utterances in this form, and their vocabulary."""
        forms = {word: tuple(map(sys.intern, self.words(word))) for word in vocabulary_of(utterances)}
        vocabulary = set(chain.from_iterable(forms.values()))
        changed = {word for word, form in forms.items() if form != (word,)}
        if not changed:
            return utterances, vocabulary
        return [
            each
            if changed.isdisjoint(each.words)
            else replace(each, words=tuple(chain.from_iterable(map(forms.__getitem__, each.words))))
            for each in utterances
        ], vocabulary

    def _simplified(self, word: str) -> str:
        if is_marker(word):
            return word
        if self.case != "keep":
            word = compose(word.lower() if self.case == "lower" else word.upper())
        if self.punctuation == "keep" or word.isalnum():
            return word
        padded = f" {word.translate(_PLAIN_MARKS)} "
        return "".join(map(_unless_punctuation, padded, padded[1:], padded[2:]))


def compose(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def is_marker(word: str) -> bool:
    """Such as `<unk>` and `[noise]`."""
    return bool(_MARKER.fullmatch(word))


def vocabulary_of(utterances: Iterable[Utterance]) -> set[str]:
    return set(chain.from_iterable(map(attrgetter("words"), utterances)))


def _unless_punctuation(before: str, character: str, after: str) -> str:
    if not unicodedata.category(character).startswith("P"):
        return character
    in_word = character in "'-" and all(unicodedata.category(each)[0] in "LMN" for each in (before, after))
    in_number = character in ".,:" and before.isdigit() and after.isdigit()
    return character if in_word or in_number else " "
