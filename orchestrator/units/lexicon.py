"""Pronunciation dictionaries, as Kaldi, CMU, HTK and the Montreal Forced Aligner write them."""

import re
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, takewhile
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from orchestrator.corpus.lines import encoding_fault, read_lines, read_whole_lines
from orchestrator.corpus.problems import Problem, Problems
from orchestrator.corpus.text import Case, compose, is_marker, recase, recased
from orchestrator.corpus.utterance import Corpus
from orchestrator.errors import InputError, KorchError
from orchestrator.options import Options, Section, option
from orchestrator.options.section import CommaList, UserPath
from orchestrator.registry import UNITS
from orchestrator.units import Spelling, TrainingText, Units

_COMMENT_MARKS = (";;", "##", "# ", "#\t")
# cmudict's `# remark`, or Kaldi's disambiguation symbol. A word that is spelled out may have a # of its own.
_REMARK = re.compile(r"^([^#\s]+(?:\s.*?)??)\s+#(?:\s.*|\d*)$")
# CMU's number of a variant, and HTK's backslash before a quote.
_WORD_MARKUP = re.compile(r"""(?<=.)\(\d+\)$|^\\(?=['"])""")
# HTK may also put quotes around a word that has a space, or begins with a quote of the other kind.
_QUOTED = re.compile(r"""^"('[^"\t]*[^"\s]|[^"\s]+ [^"\t]*[^"\s])" +""")
_OUTPUT = re.compile(r"([^\t]+\t\s*|\S+\s+)(\[(?! )[^\t]*?\])(?:\s+|$)(.*)")
_WIDE_GAP = re.compile(r"\S+[^\S \t][^\t]*$")
_STRESS_MARK = re.compile(r"(?<=[A-Za-z])[012]$")
# A whole number is not enough to tell a probability, since phones may be numbered.
_FRACTION = re.compile(r"-?(\d*[.,]\d+|\d+\.|\d+(?=[eE][-+]))([eE][-+]?\d+)?")
# cmudict-0.7b has one line in Latin-1. With many, the file is in another encoding.
_MOST_UNDECODED = 5

_Entry = tuple[int, str, list[str]]
"""A line's number, its word and its other columns."""


@dataclass(frozen=True)
class Lexicon:
    pronunciations: dict[str, list[tuple[str, ...]]]
    """In the file's order. CTC trains on the first."""
    alphabet: tuple[str, ...] = ()
    """If the words are spelled from one: all its units, used or not."""
    unspaced: bool = False
    """Whether it spells text that has no spaces, so that no unit marks the end of a word."""
    skipped: Sequence[Problem] = field(default=(), compare=False)
    """The entries of its file that it does not have."""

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

    def matching(self, case: Case, words: Iterable[str], turkic: bool = False) -> "Lexicon":
        """Its words in `case`, and those of `words` that it has in any case.

        An exact match wins. Without one, a word is said in the ways of all its forms.
        """
        listed = self.pronunciations

        def ways(word: str, forms: list[str]) -> list[tuple[str, ...]]:
            if word in listed or len(forms) == 1:
                return listed.get(word) or listed[forms[0]]
            return list(dict.fromkeys(chain.from_iterable(map(listed.__getitem__, forms))))

        matched = {word: ways(word, forms) for word, forms in recased(listed, case, turkic).items()}
        if others := sorted(set(words) - matched.keys()):
            twins = self.twins(others, turkic)
            matched |= {word: ways(word, twins[word]) for word in others if twins[word]}
        return replace(self, pronunciations=matched)

    def twins(self, words: Collection[str], turkic: bool) -> dict[str, list[str]]:
        """For each of `words`, its own that differ from it in case at most."""

        def fold(word: str) -> str:
            return (recase(word, "lower", turkic) if turkic else word).casefold()

        forms: dict[str, list[str]] = {fold(word): [] for word in words}
        for word in self.pronunciations:
            if (folded := fold(word)) in forms:
                forms[folded].append(word)
        return {word: forms[fold(word)] for word in words}

    def adding(self, entries: Mapping[str, tuple[str, ...]], words: Iterable[str]) -> "Lexicon":
        """With those of `words` that `entries` has."""
        added = {word: [entries[word]] for word in sorted(entries.keys() & words)}
        return replace(self, pronunciations=self.pronunciations | added)


class PhoneOptions(Section):
    lexicon: UserPath | None = option(None, "input", "Pronunciations, in Kaldi's or CMU's format.")
    stress_marks: Literal["keep", "remove"] = option(
        "keep", "input", "What becomes of the 0, 1 or 2 that ends a vowel of the lexicon, as in CMU's `AH0`."
    )
    unknown_words: Literal["guess", "leave_out"] = option(
        "guess",
        "input",
        "Whether a word that the lexicon lacks is [guessed](lexicons.md#words-that-the-lexicon-lacks).",
    )


class PreferenceOptions(Section):
    """For an objective that trains on one pronunciation of each word."""

    train_pronunciations: CommaList[Annotated[str, Field(pattern=r"\S\s+\S")]] = option(
        [], "egs", "Entries of the lexicon, such as `A EY`, to train on in place of a word's first."
    )


class Phones(Units):
    sections = (PhoneOptions,)

    def is_implied(self, options: Options, corpus: Corpus) -> bool:
        """A recipe's lexicon gives way to the options of other units."""
        others = (units for units in UNITS.values() if units is not self)
        return bool(_path(options, corpus)) and not any(each.is_implied(options, corpus) for each in others)

    def listed_words(self, options: Options, corpus: Corpus) -> Container[str]:
        return read_lexicon(path).pronunciations if (path := _path(options, corpus)) else ()

    def spelling(self, options: Options, text: TrainingText, base: Spelling) -> Spelling:
        if not (path := _path(options, text.corpus)):
            raise KorchError("units=phones needs pronunciations. Add lexicon=FILE, or leave units out.")
        own = PhoneOptions.of(options)
        return replace(
            base,
            path=str(path),
            preferred=PreferenceOptions.of(options).train_pronunciations,
            unstressed=base.entries is None and own.stress_marks == "remove",
            guesses=own.unknown_words == "guess",
        )

    def lexicon(self, spelling: Spelling, words: Collection[str]) -> Lexicon:
        lexicon = as_listed(spelling)
        if spelling.case:
            lexicon = lexicon.matching(spelling.case, words, spelling.turkic)
        if spelling.guessed:
            rows = (line.split() for _, line in read_lines(Path(spelling.guessed)))
            lexicon = lexicon.adding({word: tuple(phones) for word, *phones in rows}, words)
        return lexicon.preferring(spelling.preferred)


def _path(options: Options, corpus: Corpus) -> Path | None:
    return PhoneOptions.of(options).lexicon or corpus.lexicon


def as_listed(spelling: Spelling) -> Lexicon:
    assert spelling.path
    if spelling.entries:
        return Lexicon({word: list(map(tuple, ways)) for word, ways in spelling.entries.items()})
    lexicon = read_lexicon(Path(spelling.path))
    return lexicon.unstressed() if spelling.unstressed else lexicon


def read_lexicon(path: Path) -> Lexicon:
    problems = Problems()
    entries = _read_entries(path, problems)
    _drop_columns(entries)
    pronunciations: dict[str, list[tuple[str, ...]]] = {}
    for number, word, phones in entries:
        if not phones:
            advice = "Write them after the word, with spaces between, or remove the line."
            problems.error("bad-line", path, number, f"{word[:60]!r} has no phones. {advice}")
        variants = pronunciations.setdefault(_WORD_MARKUP.sub("", compose(word)), [])
        if tuple(phones) not in variants:
            variants.append(tuple(phones))
    problems.raise_errors()
    if not entries:
        line, problem = problems.warnings[0][3:] if problems.warnings else (None, "the lexicon is empty.")
        raise InputError(path, line, f"{problem} Write a word and its phones on each line.")
    return Lexicon(pronunciations, skipped=problems.warnings)


def _read_entries(path: Path, problems: Problems) -> list[_Entry]:
    """Without comments, phrases and HTK's output symbols."""
    lines = [
        (number, _REMARK.sub(r"\1", line) if "#" in line else line)
        for number, line in enumerate(map(str.strip, read_whole_lines(path, strict=False)), 1)
        if line and not f"{line} ".startswith(_COMMENT_MARKS)
    ]
    faults = {number: fault for number, line in lines if (fault := encoding_fault(line))}
    for number, fault in faults.items():
        if len(faults) > _MOST_UNDECODED:
            problems.error("encoding", path, number, f"{fault}. Save the file as UTF-8.")
        else:
            problems.warn("skipped-entry", path, number, f"{fault}, so the entry is skipped.")
    # A no-break or ideographic space is part of a word, unless it is what the file has between its columns.
    has_wide_gaps = 2 * sum(bool(_WIDE_GAP.match(line)) for _, line in lines) > len(lines)
    has_outputs = any((found := _OUTPUT.match(line)) and found[3] for _, line in lines if "[" in line)
    entries = []
    for number, line in lines:
        line = _QUOTED.sub(r"\1\t", line) if line[0] == '"' else line
        if has_outputs and (found := _OUTPUT.match(line)):
            if found[2] == "[]" and not found[3]:
                continue  # HTK's way to say nothing and write nothing
            line = found[1] + found[3] if found[3] or not is_marker(found[1].strip()) else line
        word, *phones = line.split()
        head = word if has_wide_gaps else line.partition("\t" if "\t" in line else " ")[0]
        if head != word and not all(map(_FRACTION.fullmatch, head.split()[1:])):
            problem = f"{head[:60]!r} is skipped, since a word holds no spaces."
            problems.warn("skipped-entry", path, number, problem)
        elif number not in faults:
            entries.append((number, word, phones))
    return entries


def _drop_columns(entries: list[_Entry]) -> None:
    """Leaves only the phones."""
    if all(phones[:1] == [word] for _, word, phones in entries) and all(each[2][1:] for each in entries):
        # Kaldi's align_lexicon.txt has each word twice.
        for _, _, phones in entries:
            del phones[0]
    firsts = {phones[0] for _, _, phones in entries if phones}
    has_probabilities = firsts == {"1"} or any(map(_FRACTION.fullmatch, firsts))
    if "1" in firsts and not has_probabilities:
        has_probabilities = not any(phone.isdigit() for _, _, phones in entries for phone in phones[1:])
    for _, _, phones in entries if has_probabilities else ():
        if not (phones and (phones[0] in ("0", "1") or _FRACTION.fullmatch(phones[0]))):
            continue
        # Three figures for silence may follow. Where they are whole numbers, so may the phones be.
        fractions = len(list(takewhile(_FRACTION.fullmatch, phones[1:])))
        numbers = len(list(takewhile(lambda each: each.isdigit() or _FRACTION.fullmatch(each), phones[1:])))
        has_silence = numbers >= 3 and not all(map(str.isdigit, phones[1:]))
        del phones[: 1 + max(fractions, 3 * has_silence)]
