"""The one normalisation of transcripts, for training and for scoring."""

import sys
import unicodedata
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, filterfalse, pairwise
from operator import attrgetter
from typing import Literal, Self

import regex

from orchestrator.corpus.utterance import Utterance

Case = Literal["keep", "lower", "upper"]
Punctuation = Literal["keep", "remove"]

# A soft hyphen, a word joiner, a BOM and the marks of direction. The joiners U+200C and U+200D are spelling.
_INVISIBLE = dict.fromkeys([0xAD, 0x2060, 0xFEFF, 0x200E, 0x200F, *range(0x202A, 0x202F)], "") | {0x200B: " "}
# Armenian writes its marks of stress, exclamation and question inside a word.
_PLAIN_MARKS = str.maketrans("\u2019\u2018\u2010\u2011", "''--", "\u055b\u055c\u055e")
_MARKER = regex.compile(r"(<[^<>\s]+>|\[[^\[\]\s]+\]|!SIL\b)")

# The letters of scripts that put no spaces between words. Line-break class SA has Thai and its neighbours.
_UNSPACED = r"[[\p{L}\p{Nl}]&&[\p{scx=Han}\p{scx=Hira}\p{scx=Kana}\p{lb=SA}\p{Tibetan}\p{Yi}]]"
_UNSPACED_LETTER = regex.compile(_UNSPACED, regex.V1)
_UNSPACED_CHARACTER = regex.compile(rf"((?=[{_UNSPACED}[\p{{P}}&&[\p{{ea=W}}\p{{ea=F}}]]])\X)", regex.V1)
_IN_WORD = rf"[[\p{{L}}\p{{M}}\p{{N}}\p{{Join_Control}}\u05f3]--{_UNSPACED}]"
_KEPT_MARKS = [
    r"(?<=[\p{L}\p{M}\p{N}\p{Join_Control}\u05f3])['\-](?=[\p{L}\p{M}\p{N}\p{Join_Control}])",
    r"(?<=\d)[.,:\u066b\u066c](?=\d)",
    # Such as Catalan's middle dot and Hebrew's gershayim, and other scripts' hyphens. Colons follow.
    rf"(?<={_IN_WORD})[[\p{{WB=MidLetter}}\p{{Hyphen}}\u05be\u180a]--[:\uff1a]](?={_IN_WORD})",
    r"(?<=[\p{Latin}\d]):(?=\p{Ll})",
    r'(?<=\p{Hebrew}\p{M}*)"(?=\p{WB=Hebrew_Letter})',
    # Such as the geresh, which may end a word; and the Tibetan dot between syllables.
    r"(?<=[\p{L}\p{M}])(?:\p{WB=ALetter}|\u0f0b(?=\p{L}))",
]
_PUNCTUATION = regex.compile(rf"(?=\p{{P}})(?!{'|'.join(_KEPT_MARKS)}).", regex.V1)

_TURKIC_CASE = {"lower": str.maketrans("I\u0130", "\u0131i"), "upper": str.maketrans("i", "\u0130")}
_TURKIC_WORD = regex.compile("[\u0130\u0131]")
_ENGLISH_WORD = regex.compile(r"[wW]|^I\b")
_LEAST_TURKIC = 0.02
_LEAST_UNSPACED = 0.25
# Chinese that is cut into words has a space in about 0.6 of the gaps between characters, and Thai in 0.3.
_MOST_SPACED_GAPS = 0.2
_SAMPLED_SENTENCES = 1000
# A stray `McDONALD` does not make a text one of mixed case.
_SHARE_IN_ONE_CASE = 0.99


@dataclass(frozen=True)
class TextForm:
    case: Case = "keep"
    punctuation: Punctuation = "keep"
    turkic: bool = False
    """Whether I and i are different letters, as in Turkish and Azeri."""
    unspaced: bool = False
    """Whether each character of a script such as Chinese is a word."""

    @classmethod
    def of(cls, sentences: Sequence[Sequence[str]], case: Case, punctuation: Punctuation) -> Self:
        """The form that suits these sentences, each a sequence of words."""
        sample = _sample(sentences)
        words = list(chain.from_iterable(sample))
        turkic, english = (sum(map(bool, map(each.search, words))) for each in (_TURKIC_WORD, _ENGLISH_WORD))
        is_turkic = turkic > max(english, _LEAST_TURKIC * len(words))
        gaps = _spaced_gaps(sample)
        return cls(case, punctuation, is_turkic, unspaced=gaps is not None and gaps < _MOST_SPACED_GAPS)

    def words(self, text: str) -> list[str]:
        if not text.isascii():
            text = compose(text.translate(_INVISIBLE))
        if not self.case == self.punctuation == "keep":
            pieces = _MARKER.split(text)
            pieces[::2] = map(self._simplified, pieces[::2])
            text = ("" if self.punctuation == "keep" else " ").join(pieces)
        return split_unspaced(text) if self.unspaced else text.split()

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

    def _simplified(self, text: str) -> str:
        text = recase(text, self.case, self.turkic)
        if self.punctuation == "keep" or text.isalnum():
            return text
        return _PUNCTUATION.sub(" ", text.translate(_PLAIN_MARKS))


def compose(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def recase(text: str, case: Case, turkic: bool) -> str:
    if case == "keep":
        return text
    if turkic:
        text = text.translate(_TURKIC_CASE[case])
    # Python would leave the dot of a dotted capital I as an accent.
    return compose(text.upper() if case == "upper" else text.replace("\u0130", "i").lower())


def case_of(vocabulary: Iterable[str]) -> Case:
    """`keep` stands for mixed case, and for a script that has none."""
    cased = [word for word in filterfalse(is_marker, vocabulary) if word.lower() != word.upper()]
    if sum(map(str.isupper, cased)) > _SHARE_IN_ONE_CASE * len(cased):
        return "upper"
    return "lower" if sum(map(str.islower, cased)) > _SHARE_IN_ONE_CASE * len(cased) else "keep"


def recased(
    words: Iterable[str], case: Case, turkic: bool, exempt: Container[str] = ()
) -> dict[str, list[str]]:
    """By their form in that case, the words. One that has the form already comes first."""
    forms: dict[str, list[str]] = {}
    for word in words:
        form = recase(word, case, turkic)
        if form == word or word in exempt or is_marker(word):
            forms.setdefault(word, []).insert(0, word)
        else:
            forms.setdefault(form, []).append(word)
    return forms


def is_marker(word: str) -> bool:
    """Such as `<unk>` and `[noise]`."""
    return word.startswith(("<", "[", "!")) and bool(_MARKER.fullmatch(word))


def characters_of(word: str) -> list[str]:
    """A marker counts as one."""
    if word.isalnum():
        return list(word)
    pieces = enumerate(_MARKER.split(word))
    return [each for place, piece in pieces for each in ([piece] if place % 2 else piece)]


def vocabulary_of(utterances: Iterable[Utterance]) -> set[str]:
    return set(chain.from_iterable(map(attrgetter("words"), utterances)))


def needs_no_space(word: str) -> bool:
    """Whether it ends in a script such as Chinese."""
    return not word.isascii() and not _UNSPACED_CHARACTER.split(word)[-1]


def split_unspaced(text: str) -> list[str]:
    """Each character of a script such as Chinese, with its accents, is a word. Other words stay whole."""
    pieces = _MARKER.split(text)
    pieces[::2] = (" ".join(_UNSPACED_CHARACTER.split(piece)) for piece in pieces[::2])
    return " ".join(pieces).split()


def join_unspaced(words: Sequence[str]) -> str:
    """With a space only between two words of other scripts."""
    pairs = pairwise(words)
    gaps = ("" if needs_no_space(one) or _UNSPACED_CHARACTER.match(other) else " " for one, other in pairs)
    return "".join(map(str.__add__, words, [*gaps, ""]))


def is_in_characters(sentences: Sequence[Sequence[str]]) -> bool:
    """Whether text has no words to count: it is without spaces, or has one after each character."""
    gaps = _spaced_gaps(_sample(sentences))
    return gaps is not None and not _MOST_SPACED_GAPS <= gaps < 1


def _sample(sentences: Sequence[Sequence[str]]) -> list[list[str]]:
    chosen = sentences[:: len(sentences) // _SAMPLED_SENTENCES + 1]
    return [TextForm().words(" ".join(words)) for words in chosen]


def _spaced_gaps(sentences: list[list[str]]) -> float | None:
    """Of the gaps between characters of a script such as Chinese, the share with a space, if it has many."""
    tokens = letters = gaps = spaced = 0
    for words in sentences:
        follows_letter = False
        for word in words:
            for place, token in enumerate([word] if word.isascii() else split_unspaced(word)):
                is_letter = not token.isascii() and bool(_UNSPACED_LETTER.match(token))
                tokens, letters = tokens + 1, letters + is_letter
                if is_letter and follows_letter:
                    gaps, spaced = gaps + 1, spaced + (place == 0)
                follows_letter = is_letter
    return spaced / max(gaps, 1) if letters > _LEAST_UNSPACED * tokens else None
