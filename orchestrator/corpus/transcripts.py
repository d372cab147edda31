"""The files that are scored: references, hypotheses and speakers, checked against each other."""

import unicodedata
from collections.abc import Collection
from pathlib import Path

from orchestrator.base.console import warn
from orchestrator.corpus.data_dir import parse_speaker
from orchestrator.corpus.table import Table, read_table, require_listed
from orchestrator.corpus.text import TextForm
from orchestrator.errors import InputError


def read_references(path: Path, form: TextForm) -> Table[list[str]]:
    if references := read_table(path, form.words):
        return references
    raise InputError(path, None, "it is empty. Write a line `ID WORD WORD ...` per utterance.")


def read_hypotheses(path: Path, references: Table[list[str]], form: TextForm) -> Table[list[str]]:
    hypotheses = read_table(path, form.words)
    advice = "Each line is `ID WORD WORD ...`, and an id alone is an empty hypothesis."
    require_listed(references, hypotheses, advice=advice)
    if extra := [key for key in hypotheses if key not in references]:
        warn(
            f"{path}:{hypotheses.line_of(extra[0])}: {extra[0]} is not in {references.path}. "
            f"Hypotheses without a reference are not scored: {len(extra):,} of {len(hypotheses):,}."
        )
    _warn_of_spelling(path, references.values(), hypotheses.values())
    return hypotheses


def read_speakers(path: Path, references: Table[list[str]]) -> dict[str, str]:
    speakers = read_table(path, parse_speaker)
    require_listed(references, speakers)
    return speakers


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
