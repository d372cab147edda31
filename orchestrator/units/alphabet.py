"""Characters as the units, for a corpus that has no lexicon."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator.corpus.lines import read_lines
from orchestrator.corpus.problems import collecting
from orchestrator.corpus.text import characters_of, compose, is_marker, needs_no_space, recase
from orchestrator.errors import InputError
from orchestrator.options import Options, Section, option
from orchestrator.options.section import UserPath
from orchestrator.units import WORD_END, Spelling, TrainingText, Units
from orchestrator.units.lexicon import Lexicon

MAX_CHARACTERS = 10_000
_CELL = re.compile(r'(?:"(?P<quoted>(?:[^"]|"")+)"|(?P<bare>[^,;]+)?)[,;]*')


class CharacterOptions(Section):
    alphabet: UserPath | None = option(
        None, "input", "Characters to use as units. With no lexicon either, those of the training text."
    )


class Characters(Units):
    sections: tuple[type[Section], ...] = (CharacterOptions,)

    def spelling(self, options: Options, text: TrainingText, base: Spelling) -> Spelling | None:
        path, is_literal = CharacterOptions.of(options).alphabet, options.tokenization == "literal"
        if path:
            markers = () if is_literal else filter(is_marker, alphabet_of(text.words | text.held_out))
            alphabet = alphabet_of([*map(compose, read_alphabet(path)), *markers])
        elif not text.utterances:
            return None
        else:
            alphabet = (
                sorted(set("".join(text.words))) if is_literal else alphabet_of(text.words | text.held_out)
            )
            if WORD_END in text.inherited:
                own = alphabet_of(unit.removesuffix(WORD_END) for unit in text.inherited)
                recased = [
                    recase(unit, base.case or "keep", base.turkic) if len(unit) == 1 else unit for unit in own
                ]
                alphabet = sorted({*alphabet, *alphabet_of(recased)})
        source = path or text.utterances[0].listed_in or "the training text"
        if not alphabet:
            raise InputError(
                source, None, "the training transcripts are all empty. Write each utterance's words."
            )
        if len(alphabet) > MAX_CHARACTERS:
            problem = f"it has {len(alphabet):,} different characters, and the limit is {MAX_CHARACTERS:,}"
            raise InputError(source, None, f"{problem}. Give an alphabet of the common ones, or a lexicon.")
        return replace(base, alphabet=alphabet)

    def lexicon(self, spelling: Spelling, words: Collection[str]) -> Lexicon:
        return spell(words, spelling.alphabet, spelling.unspaced)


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
        units: Sequence[str] = word
        if not word.isalnum():
            units = [unit for each in characters_of(word) for unit in ([each] if each in known else each)]
        if known.issuperset(units):
            spellings[word] = [tuple(units) if unspaced and needs_no_space(word) else (*units, WORD_END)]
    return Lexicon(spellings, (*alphabet, WORD_END), unspaced)
