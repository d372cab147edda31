"""Reading lists that have an id and a value on each line, such as `text` and `wav.scp`."""

from array import array
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.corpus.lines import read_lines
from orchestrator.corpus.problems import Problems, collecting
from orchestrator.corpus.sources import AmbiguousPathError, MissingFileError
from orchestrator.corpus.text import compose

Value = TypeVar("Value")

_EVERY_UTTERANCE = "Each utterance needs a line in both files."


class Table(dict[str, Value]):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines = array("q")
        """The line of each entry, in their order."""
        self.faulty: dict[str, int] = {}
        """The lines that were refused. Their ids count as listed, so that one fault gives one message."""

    def add(self, key: str, value: Value, line: int) -> None:
        self[key] = value
        self.lines.append(line)

    def lists(self, key: str) -> bool:
        return key in self or key in self.faulty

    def spell_like(self, ids: Iterable[str]) -> None:
        """An id that differs from one of `ids` only in Unicode form becomes that one."""
        if wanted := {compose(key): key for key in filterfalse(str.isascii, ids) if key not in self}:
            entries = [(wanted.pop(compose(key), key), value) for key, value in self.items()]
            self.clear()
            self.update(entries)
            vars(self).pop("_lines_by_key", None)

    def line_of(self, key: str) -> int | None:
        """Once the table is whole."""
        return self._lines_by_key.get(key)

    @cached_property
    def _lines_by_key(self) -> dict[str, int]:
        return dict(zip(self, self.lines, strict=True)) | self.faulty


def read_table(path: Path, parse: Callable[[str], Value], problems: Problems | None = None) -> Table[Value]:
    """`parse` gets the rest of each line. A ValueError from it is reported with the file and the line."""
    table: Table[Value] = Table(path)
    repeated = []
    with collecting(problems) as problems:
        for number, line in read_lines(path, problems):
            fields = line.split(None, 1)
            if (key := fields[0]) in table or key in table.faulty:
                repeated.append((key, number, fields[1] if len(fields) > 1 else ""))
                continue
            try:
                table[key] = parse(fields[1] if len(fields) > 1 else "")
                table.lines.append(number)
            except ValueError as error:
                table.faulty[key] = number
                problems.error(kind_of(error), path, number, f"{key}: {error}")
        for key, number, rest in repeated:
            with suppress(ValueError):
                if parse(rest) == table.get(key):
                    continue
            problem = f"the id {key} is also on line {table.line_of(key)}. Remove or rename one."
            problems.error("duplicate-id", path, number, problem)
    return table


def kind_of(error: ValueError) -> str:
    if isinstance(error, AmbiguousPathError):
        return "ambiguous-path"
    return "missing-file" if isinstance(error, MissingFileError) else "bad-line"


def require_same_ids(first: Table[Any], second: Table[Any], problems: Problems) -> None:
    if first.keys() != second.keys():
        require_listed(first, second, problems)
        require_listed(second, first, problems)


def require_listed(
    table: Table[Any], other: Table[Any], problems: Problems | None = None, advice: str = _EVERY_UTTERANCE
) -> None:
    """`other` takes the spelling that `table` gives the ids."""
    other.spell_like(table)
    with collecting(problems) as problems:
        for key, line in zip(table, table.lines, strict=True):
            if not other.lists(key):
                problems.error("unmatched-id", table.path, line, f"{key} is not in {other.path}. {advice}")
