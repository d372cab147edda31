"""Reading lists that have an id and a value on each line, such as `text` and `wav.scp`."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from orchestrator.corpus.lines import read_lines
from orchestrator.errors import InputError

Value = TypeVar("Value")


def read_table(path: Path, parse: Callable[[str], Value]) -> dict[str, Value]:
    """`parse` gets the rest of each line. A ValueError from it is reported with the file and the line."""
    table: dict[str, Value] = {}
    for number, line in read_lines(path):
        key, *rest = line.split(maxsplit=1)
        if key in table:
            raise InputError(
                path, number, f"the id {key} is also on line {line_of(path, key)}. Remove or rename one."
            )
        try:
            table[key] = parse(rest[0] if rest else "")
        except ValueError as error:
            raise InputError(path, number, f"{key}: {error}") from None
    return table


def line_of(path: Path, key: str) -> int | None:
    """Looked up only for an error message, so that reading need not keep a million line numbers."""
    return next((number for number, line in read_lines(path) if line.split(maxsplit=1)[0] == key), None)


def require_same_ids(
    first: Path, first_ids: Collection[str], second: Path, second_ids: Collection[str]
) -> None:
    require_listed(first, first_ids, second, second_ids)
    if len(first_ids) != len(second_ids):
        require_listed(second, second_ids, first, first_ids)


def require_listed(
    path: Path,
    ids: Collection[str],
    other: Path,
    other_ids: Collection[str],
    advice: str = "Each utterance needs a line in both files.",
) -> None:
    if missing := [key for key in ids if key not in other_ids]:
        others = f", nor are {len(missing) - 1:,} more" if len(missing) > 1 else ""
        raise InputError(path, line_of(path, missing[0]), f"{missing[0]} is not in {other}{others}. {advice}")
