"""What is wrong with the user's input, gathered so that all of it is told at once."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from orchestrator.errors import InputError

_SHOWN_OF_A_KIND = 10


class Problem(NamedTuple):
    severity: Literal["error", "warning"]
    kind: str
    file: str
    line: int | None
    message: str

    def __str__(self) -> str:
        return f"{self.file}{'' if self.line is None else f':{self.line}'}: {self.message}"


class Problems:
    """An error stops a run, and a warning does not."""

    def __init__(self) -> None:
        self.errors: list[Problem] = []
        self.warnings: list[Problem] = []

    def error(self, kind: str, path: str | Path, line: int | None, message: str) -> None:
        self.errors.append(Problem("error", kind, os.fspath(path), line, message))

    def warn(self, kind: str, path: str | Path, line: int | None, message: str) -> None:
        self.warnings.append(Problem("warning", kind, os.fspath(path), line, message))

    @contextmanager
    def noting(self) -> Iterator[None]:
        """A fault that ends the reading of one file does not end that of the others."""
        try:
            yield
        except InputErrors as error:
            self.errors += error.problems
        except InputError as error:
            self.error("unreadable", error.path, error.line, error.problem)

    def raise_errors(self) -> None:
        if self.errors:
            raise InputErrors(self.errors)


class InputErrors(InputError):
    def __init__(self, problems: list[Problem]) -> None:
        super().__init__(problems[0].file, problems[0].line, problems[0].message)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(abridged(self.problems, _SHOWN_OF_A_KIND))


@contextmanager
def collecting(problems: Problems | None) -> Iterator[Problems]:
    """The caller's `problems`; or else new ones, whose errors are raised together at the end."""
    if problems is not None:
        yield problems
        return
    own = Problems()
    with own.noting():
        yield own
    own.raise_errors()


def in_order(problems: Iterable[Problem]) -> list[Problem]:
    """By file and line. A file that two sets share is read twice, and its problems count once."""
    return sorted(dict.fromkeys(problems), key=lambda problem: (problem.file, problem.line or 0))


def abridged(problems: Iterable[Problem], most: int) -> Iterator[str]:
    """A few of each kind, then a count of the rest. A fault on every line of one file hides no other file."""
    ordered = in_order(problems)
    kinds: dict[str, list[tuple[int, int]]] = {}
    before: Counter[tuple[str, str]] = Counter()
    for place, problem in enumerate(ordered):
        kinds.setdefault(problem.kind, []).append((before[problem.kind, problem.file], place))
        before[problem.kind, problem.file] += 1
    shown = sorted(place for members in kinds.values() for _, place in sorted(members)[:most])
    yield from (str(ordered[place]) for place in shown)
    for kind, members in kinds.items():
        if files := [ordered[place].file for _, place in sorted(members)[most:]]:
            more = f"{len(files):,} more of the kind {kind}"
            yield f"{files[0]}: {more}" if len(set(files)) == 1 else f"{more}, in {len(set(files)):,} files"
