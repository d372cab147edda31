"""Pronunciation dictionaries: Kaldi's `lexicon.txt` and `lexiconp.txt`, and CMU's."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain, dropwhile
from pathlib import Path

from orchestrator.corpus.case import recased
from orchestrator.corpus.lines import read_lines
from orchestrator.corpus.problems import Problems
from orchestrator.corpus.text import Case, compose
from orchestrator.errors import InputError

_COMMENT_MARKS = (";;", "##", "# ")
_VARIANT_NUMBER = re.compile(r"(?<=.)\(\d+\)$")
_STRESS_MARK = re.compile(r"(?<=[A-Za-z])[012]$")
# A whole number is not enough to tell a probability, since phones may be numbered.
_FRACTION = re.compile(r"\d*[.,]\d+([eE][-+]?\d+)?|\d+[eE]-\d+")


@dataclass(frozen=True)
class Lexicon:
    pronunciations: dict[str, list[tuple[str, ...]]]
    """In the file's order. CTC trains on the first."""
    alphabet: tuple[str, ...] = ()
    """If the words are spelled from one: all its units, used or not."""

    @property
    def lacks(self) -> str:
        """Begins a message about a word that is not in it."""
        return "the alphabet cannot spell" if self.alphabet else "the lexicon lacks"

    @property
    def units(self) -> list[str]:
        """Sorted. Column 0 of the network is blank, and column k is `units[k - 1]`."""
        used = {unit for variants in self.pronunciations.values() for v in variants for unit in v}
        return sorted(used.union(self.alphabet))

    def has(self, entry: str) -> bool:
        """`entry` is a word and its phones, as on a line of the file."""
        word, *phones = entry.split()
        return tuple(phones) in self.pronunciations.get(word, ())

    def preferring(self, entries: Iterable[str]) -> "Lexicon":
        """Those of the entries that it has come first among their words' pronunciations."""
        pronunciations = dict(self.pronunciations)
        for word, *phones in map(str.split, filter(self.has, entries)):
            pronunciations[word] = sorted(pronunciations[word], key=lambda way: way != tuple(phones))
        return replace(self, pronunciations=pronunciations)

    def unstressed(self) -> "Lexicon":
        """CMU's `AH0`, `AH1` and `AH2` become `AH`."""
        plain = {unit: _STRESS_MARK.sub("", unit) for unit in self.units}.__getitem__
        pronunciations = {
            word: list(dict.fromkeys([tuple(map(plain, way)) for way in ways]))
            for word, ways in self.pronunciations.items()
        }
        return replace(self, pronunciations=pronunciations)

    def matching(self, case: Case, words: Iterable[str]) -> "Lexicon":
        """Its words in `case`, and those of `words` that it has in any case.

        An exact match wins. Without one, a word is said in the ways of all its forms.
        """
        listed = self.pronunciations

        def ways(word: str, forms: list[str]) -> list[tuple[str, ...]]:
            if word in listed or len(forms) == 1:
                return listed.get(word) or listed[forms[0]]
            return list(dict.fromkeys(chain.from_iterable(map(listed.__getitem__, forms))))

        matched = {word: ways(word, forms) for word, forms in recased(listed, case).items()}
        if others := sorted(set(words) - matched.keys()):
            twins = self.twins(others)
            matched |= {word: ways(word, twins[word]) for word in others if twins[word]}
        return replace(self, pronunciations=matched)

    def twins(self, words: Collection[str]) -> dict[str, list[str]]:
        """For each of `words`, its own that differ from it in case at most."""
        forms: dict[str, list[str]] = {word.casefold(): [] for word in words}
        for word in self.pronunciations:
            if (folded := word.casefold()) in forms:
                forms[folded].append(word)
        return {word: forms[word.casefold()] for word in words}

    def adding(self, entries: Mapping[str, tuple[str, ...]], words: Iterable[str]) -> "Lexicon":
        """With those of `words` that `entries` has."""
        added = {word: [entries[word]] for word in sorted(entries.keys() & words)}
        return replace(self, pronunciations=self.pronunciations | added)


def read_lexicon(path: Path) -> Lexicon:
    problems = Problems()
    entries = [
        (number, _fields(line))
        for number, line in read_lines(path, problems)
        if not f"{line} ".startswith(_COMMENT_MARKS)
    ]
    if not entries:
        raise InputError(path, None, "the lexicon is empty. Write a word and its phones on each line.")
    second_column = {fields[1] for _, fields in entries if len(fields) > 1}
    has_probabilities = second_column == {"1"} or any(map(_FRACTION.fullmatch, second_column))

    pronunciations: dict[str, list[tuple[str, ...]]] = {}
    for number, (word, *phones) in entries:
        if has_probabilities and phones and (phones[0] == "1" or _FRACTION.fullmatch(phones[0])):
            # Probabilities of silence may follow that of the pronunciation.
            phones = list(dropwhile(_FRACTION.fullmatch, phones[1:]))
        if not phones:
            problems.error(
                "bad-line",
                path,
                number,
                f"{word[:60]!r} has no phones. Write them after the word, with spaces between, "
                "or remove the line.",
            )
        variants = pronunciations.setdefault(_VARIANT_NUMBER.sub("", compose(word)), [])
        if tuple(phones) not in variants:
            variants.append(tuple(phones))
    problems.raise_errors()
    return Lexicon(pronunciations)


def _fields(line: str) -> list[str]:
    fields = line.split()
    # cmudict ends some entries with `# remark`, but a word that is spelled out may have a # of its own.
    if "#" in fields and "#" not in fields[0]:
        return fields[: fields.index("#")]
    return fields
