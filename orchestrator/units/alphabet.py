"""Characters as the units, for a corpus that has no lexicon."""

import re
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.corpus.arpa import ranked_words
from orchestrator.corpus.case import recased
from orchestrator.corpus.lines import read_lines
from orchestrator.corpus.problems import collecting
from orchestrator.corpus.text import Case, characters_of, compose, is_marker, needs_no_space
from orchestrator.errors import InputError
from orchestrator.units.lexicon import Lexicon, read_lexicon

WORD_END = "<space>"
"""The unit that follows every word."""
MAX_CHARACTERS = 10_000
_CELL = re.compile(r'(?:"(?P<quoted>(?:[^"]|"")+)"|(?P<bare>[^,;]+)?)[,;]*')


@dataclass(frozen=True)
class Spelling:
    """How words become units: by the lexicon in `path`, or else by their characters."""

    path: str | None = None
    alphabet: Sequence[str] = ()
    preferred: Sequence[str] = ()
    unstressed: bool = False
    case: Case | None = None
    """That of the transcripts, to which other words are matched. None: words must match exactly."""
    guesses: bool = False
    """Whether the words that the lexicon lacks are given pronunciations."""
    guessed: str | None = None
    """The file that has those, once it is written."""
    turkic: bool = False
    unspaced: bool = False
    """As in the transcripts' `TextForm`."""
    entries: Mapping[str, Sequence[Sequence[str]]] | None = None
    """The pronunciations, where `path` is a graph that they were read from."""

    def lexicon(self, words: Collection[str]) -> Lexicon:
        """One that has as many of `words` as can be had."""
        if not self.path:
            return spell(words, self.alphabet, self.unspaced)
        lexicon = self.as_listed()
        if self.case:
            lexicon = lexicon.matching(self.case, words, self.turkic)
        if self.guessed:
            rows = (line.split() for _, line in read_lines(Path(self.guessed)))
            lexicon = lexicon.adding({word: tuple(phones) for word, *phones in rows}, words)
        return lexicon.preferring(self.preferred)

    def as_listed(self) -> Lexicon:
        assert self.path
        if self.entries:
            return Lexicon({word: list(map(tuple, ways)) for word, ways in self.entries.items()})
        lexicon = read_lexicon(Path(self.path))
        return lexicon.unstressed() if self.unstressed else lexicon

    def words_of(self, lm: Path | None, trained: Container[str]) -> dict[str, list[str]]:
        """A model's words as the transcripts would write them, the likeliest first.

        Each has the model's own forms of it, of which the search uses the first.
        """
        return self.recased(ranked_words(lm) if lm else (), trained)

    def recased(self, words: Iterable[str], trained: Container[str]) -> dict[str, list[str]]:
        return recased(words, self.case or "keep", self.turkic, trained)


def read_alphabet(path: Path) -> list[str]:
    """DeepSpeech's `alphabet.txt`. Its entry for the space is blank, and is implied."""
    characters = set()
    with collecting(None) as problems:
        for number, line in read_lines(path, problems):
            line = _as_cell(line)
            if not line or line.startswith("#"):
                continue
            character = "#" if line == "\\#" else line if len(line) == 1 else compose(line)
            if len(character) != 1 and not is_marker(character):
                advice = "Write one on each line, or # before a comment."
                problems.error("bad-line", path, number, f"{line[:60]!a} is {len(line)} characters. {advice}")
            characters.add(character)
    if not characters:
        raise InputError(path, None, "the alphabet is empty. Write one character on each line.")
    return sorted(characters)


def _as_cell(line: str) -> str:
    """A spreadsheet saves some entries in quotes, and with separators after them."""
    if len(line) > 1 and (cell := _CELL.fullmatch(line)):
        return (cell["bare"] or "") if cell["quoted"] is None else cell["quoted"].replace('""', '"').strip()
    return line


def alphabet_of(words: Iterable[str]) -> list[str]:
    """A marker is one unit."""
    return sorted({character for word in words for character in characters_of(word)})


def spell(words: Iterable[str], alphabet: Sequence[str], unspaced: bool = False) -> Lexicon:
    """The lexicon of those words that the alphabet can spell. A marker that it lacks is spelled out."""
    known, spellings = set(alphabet), {}
    # Text without spaces has a closed vocabulary: any character may be said.
    for word in sorted({*words, *filter(needs_no_space, alphabet if unspaced else ())}):
        units = [unit for each in characters_of(word) for unit in ([each] if each in known else each)]
        if known.issuperset(units):
            spellings[word] = [tuple(units) if unspaced and needs_no_space(word) else (*units, WORD_END)]
    return Lexicon(spellings, (*alphabet, WORD_END), unspaced)
