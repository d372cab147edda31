"""The files that are scored: references, hypotheses and speakers, checked against each other."""

import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal

import regex

from orchestrator.base.console import warn
from orchestrator.base.wording import counted
from orchestrator.corpus.arpa import SENTENCE_END, SENTENCE_START
from orchestrator.corpus.data_dir import parse_speaker
from orchestrator.corpus.lines import read_whole_lines
from orchestrator.corpus.table import Table, read_table, require_listed
from orchestrator.corpus.text import Case, Punctuation, TextForm
from orchestrator.errors import InputError

Format = Literal["text", "trn", "lines"]
"""Kaldi's `ID WORD ...`, sclite's `WORD ... (ID)`, or words alone, which are paired by their line."""

# Sphinx writes a score after the id.
_TRN_LINE = regex.compile(r"(.*?)\s*\(([^\s()]+)(?: -?\d+)?\)")
_TRN_ALTERNATIVES = regex.compile(r"\{[^{}]*/[^{}]*\}")
# Forms that would pass for `ID WORD ...`.
_OTHER_FORMS = {
    "a CTM": regex.compile(r"\S+\s+\w\s+\d+\.\d+\s+\d+\.\d+\s+\S+(?:\s+\S+)?"),
    "an STM": regex.compile(r"\S+\s+\w\s+\S+\s+\d+\.\d+\s+\d+\.\d+(?:\s.*)?"),
}
# An id has a digit, `_`, `-`, `.` or `/` in it.
_PLAIN_WORD = regex.compile(r"\p{P}*[\p{L}\p{M}][[\p{L}\p{M}\p{Cf}\p{P}]--[_\-./]]*\.*", regex.V1)
# The sentences of a longer file do not all begin with different words.
_MOST_LINES_IN_DOUBT = 10


def read_scored(
    paths: Sequence[Path], form: Format | None, case: Case, punctuation: Punctuation
) -> list[Table[list[str]]]:
    """The references, then each system's hypotheses. Without a `form`, the content tells."""
    # Each is read once, as it may be a pipe.
    files = [list(map(str.strip, read_whole_lines(path))) for path in paths]
    for path, lines in zip(paths, files, strict=True) if not form else ():
        _refuse_other_form(path, lines)
    forms = (
        [form] * len(paths) if form else _tell_formats(paths[0], [[*filter(None, each)] for each in files])
    )
    references, *systems = tables = list(map(_as_table, paths, files, forms))
    if forms[0] == "lines":
        _pair_lines(tables)
    if not references:
        raise InputError(paths[0], None, "it is empty. Write a line `ID WORD WORD ...` per utterance.")
    unspaced = TextForm.of(list(references.values()), case, punctuation).unspaced
    # Turkish in capitals, or in small letters, may have its telling letters in only one of the files.
    turkic = TextForm.of([words for table in tables for words in table.values()], case, punctuation).turkic
    text_form = TextForm(case, punctuation, turkic, unspaced)
    for table in tables:
        table.update({key: text_form.words(" ".join(words)) for key, words in table.items()})
    for hypotheses in systems:
        _compare(references, hypotheses)
    return tables


def read_speakers(path: Path, references: Table[list[str]]) -> dict[str, str]:
    speakers = read_table(path, parse_speaker)
    require_listed(references, speakers)
    return speakers


def _refuse_other_form(path: Path, lines: Sequence[str]) -> None:
    rows = [line for line in lines if line and not line.startswith(";;")]
    found = [name for name, form in _OTHER_FORMS.items() if rows and all(map(form.fullmatch, rows))]
    if found := found or ["HTK's MLF"] * (rows[:1] == ["#!MLF!#"]):
        problem = f"this is {found[0]}, which korch does not score"
        raise InputError(path, None, f"{problem}. Write a line `ID WORD WORD ...` for each utterance.")


def _tell_formats(path: Path, files: Sequence[Sequence[str]]) -> list[Format]:
    """From the lines that are not blank. `path` is the first file's."""
    forms: list[Format] = ["trn" if _is_trn(lines) else "text" for lines in files]
    if "trn" in forms or not all(map(_begin_with_words, filter(None, files))):
        return forms
    keys, *others = ([line.split()[0] for line in lines] for lines in files)
    is_unique = len(set(keys)) == len(keys)
    if is_unique and any(len(line.split()) > 1 for line in files[0]):
        if len(keys) > _MOST_LINES_IN_DOUBT and all(2 * len({*own} & {*keys}) > len(keys) for own in others):
            return forms
        if all(set(own) >= set(keys) for own in others):
            if any(own != keys for own in others):
                return forms
            raise InputError(
                path,
                None,
                f"its lines begin with {', '.join(map(repr, keys[:3]))}, which may be ids or words. Add "
                "--format text if each line is `ID WORD WORD ...`, or --format lines if there are no ids.",
            )
    if not keys:
        return forms
    warn(f"{path} has no ids, so the files are paired line by line. If it has, add --format text.")
    return ["lines"] * len(files)


def _begin_with_words(lines: Sequence[str]) -> bool:
    firsts = [line.split(None, 1)[0] for line in lines]
    # Single letters are ids, unless words stand beside them.
    judged = [first for first in firsts if first == "I" or not (len(first) == 1 and first.isascii())]
    return 2 * sum(map(bool, map(_PLAIN_WORD.fullmatch, judged))) > len(judged)


def _is_trn(lines: Sequence[str]) -> bool:
    """Transcripts may end in a remark such as `(laughs)`, but those repeat, and follow an id."""
    keys = [found[2] for line in lines if line.endswith(")") and (found := _TRN_LINE.fullmatch(line))]
    if 2 * len(set(keys)) <= len(lines):
        return False
    return not all(map(_PLAIN_WORD.fullmatch, keys)) or _begin_with_words(lines)


def _as_table(path: Path, lines: Sequence[str], form: Format) -> Table[list[str]]:
    table: Table[list[str]] = Table(path)
    for number, line in enumerate(lines, 1):
        if form == "lines":
            key, words = f"line-{number}", line.split()
        elif not line or (form == "trn" and line.startswith(";;")):
            continue
        else:
            key, *words = _parse_trn(path, number, line) if form == "trn" else line.split()
        if key in table:
            problem = f"the id {key} is also on line {table.line_of(key)}. Remove or rename one."
            raise InputError(path, number, problem)
        table.add(key, words, number)
    return table


def _parse_trn(path: Path, number: int, line: str) -> list[str]:
    """The id, then the words."""
    if not (found := _TRN_LINE.fullmatch(line)):
        raise InputError(path, number, "a line of sclite's trn format ends in `(ID)`. Add the id.")
    if choice := _TRN_ALTERNATIVES.search(found[1]):
        raise InputError(path, number, f"korch does not score sclite's choice {choice[0]}. Keep one side.")
    return [found[2], *(word for word in found[1].split() if word not in (SENTENCE_START, SENTENCE_END))]


def _pair_lines(tables: Sequence[Table[list[str]]]) -> None:
    """A blank line is an empty transcript, except after the last line on which some file has words."""
    last = max((k for table in tables for k, words in enumerate(table.values(), 1) if words), default=0)
    for table in tables:
        if len(table) < last:
            longest = max(tables, key=len)
            raise InputError(
                table.path,
                None,
                f"it has {counted(len(table), 'line')}, and {longest.path} has {len(longest):,}. Files with "
                "no ids need a line for each utterance, and a blank one where there are no words.",
            )
        while len(table) > last:
            table.popitem()
            table.lines.pop()


def _compare(references: Table[list[str]], hypotheses: Table[list[str]]) -> None:
    advice = "Each line is `ID WORD WORD ...`, and an id alone is an empty hypothesis."
    require_listed(references, hypotheses, advice=advice)
    if extra := [key for key in hypotheses if key not in references]:
        warn(
            f"{hypotheses.path}:{hypotheses.line_of(extra[0])}: {extra[0]} is not in {references.path}. "
            f"Hypotheses without a reference are not scored: {len(extra):,} of {len(hypotheses):,}."
        )
    _warn_of_spelling(hypotheses.path, references.values(), hypotheses.values())


def _warn_of_spelling(
    path: Path, references: Collection[list[str]], hypotheses: Collection[list[str]]
) -> None:
    def folded(word: str) -> str:
        return unicodedata.normalize("NFKC", word).casefold()

    known = {word for words in references for word in words}
    by_form = {folded(word): word for word in sorted(known)}
    unknown = {word for words in hypotheses for word in words} - known
    if alike := sorted(word for word in unknown if folded(word) in by_form):
        warn(
            f"{path}: {len(alike):,} of its words differ from the references' only in case or Unicode form, "
            f"such as {alike[0]!a} and {by_form[folded(alike[0])]!a}. They count as errors."
        )
