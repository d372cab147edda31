"""Lists with a row for each utterance: CSV, TSV and `id|text`."""

import csv
import os
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from orchestrator.corpus.formats.columns import Columns, Rows, find_columns, find_roles, lacking
from orchestrator.corpus.formats.naming import Listing, as_id
from orchestrator.corpus.lines import read_lines, read_whole_lines
from orchestrator.corpus.problems import Problems
from orchestrator.corpus.sources import (
    AUDIO_SUFFIXES,
    AmbiguousPathError,
    FileFinder,
    MissingFileError,
    listable,
)
from orchestrator.corpus.table import kind_of
from orchestrator.errors import InputError

_DELIMITERS = ",\t;|"
_LINES_SEARCHED = 50
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_AUDIO_CELL = re.compile(rf"(?:{'|'.join(map(re.escape, AUDIO_SUFFIXES))})\"?\s*(?:[,;\t]|$)", re.IGNORECASE)
_QUOTE_ADVICE = 'Put the whole cell in quotes, and write each quote inside it as "".'


class _Layout(NamedTuple):
    delimiter: str
    header_line: int
    names: list[str]
    columns: Columns
    header_cells: int = 0
    """With the empty ones at its end."""

    def overflows(self, cells: list[str]) -> bool:
        """Empty cells at the end do no harm, unless a separator in the text may have pushed them there."""
        if len(cells) <= len(self.names):
            return False
        first_suspect = self.columns.text + 1 if len(cells) > self.header_cells else len(self.names)
        return bool("".join(cells[first_suspect:]).strip())

    @property
    def has_quoting(self) -> bool:
        """In Common Voice and in `id|text`, a quote is part of the sentence, and need not be closed."""
        names = self.names
        is_common_voice = names[self.columns.text] == "sentence" or {"client_id", "audio_file"} <= set(names)
        return self.delimiter != "|" and not (self.delimiter == "\t" and is_common_voice)


def read_delimited(path: Path, listing: Listing, problems: Problems) -> None:
    layout, finder = _find_layout(path, problems), _AudioFinder(path.parent)
    finder.from_one_base(lambda: _read_rows(path, layout, finder, problems)).add_to(listing)


def _read_rows(path: Path, layout: _Layout, finder: FileFinder, problems: Problems) -> Rows:
    rows, needed = Rows(path, finder), max(layout.columns.places) + 1
    split, splits = layout.names.index("split") if "split" in layout.names else None, set()
    for number, cells in (_quoted_rows if layout.has_quoting else _plain_rows)(path, layout, problems):
        if not any(cells) or "".join(cells).isspace():
            continue
        try:
            if len(cells) < needed or layout.overflows(cells):
                raise ValueError(_wrong_width(layout, len(cells)))
            rows.add(layout.columns, cells, number)
        except ValueError as error:
            # Lists that were joined with `cat` repeat their header.
            if not layout.header_line or _column_names(cells) != layout.names:
                problems.error(kind_of(error), path, number, str(error))
        if split is not None:
            splits.update(cells[split : split + 1])
    if {"train", "test"} <= splits:
        problem = "its column split has both train and test, and all rows are used. Give each its own list."
        problems.warn("train-test-overlap", path, layout.header_line, problem)
    return rows


def _wrong_width(layout: _Layout, cells: int) -> str:
    fix = "Fill in what is missing."
    if cells > len(layout.names):
        way = "Put the cell in quotes" if layout.has_quoting else "Remove it"
        fix = f"Is there a {layout.delimiter!r} in the transcript? {way}."
    return f"expected {len(layout.names)} cells ({', '.join(layout.names)}), and found {cells}. {fix}"


def _find_layout(path: Path, problems: Problems) -> _Layout:
    head = dict(islice(read_lines(path, Problems()), _LINES_SEARCHED))
    # A header may begin with an empty cell, which stripping its line would lose.
    for number, line in enumerate(islice(read_whole_lines(path, Problems()), max(head)), 1):
        for delimiter in _DELIMITERS:
            if layout := _as_header(path, number, line, delimiter):
                for above in (each for each in head if each < number and _AUDIO_CELL.search(head[each])):
                    problem = f"this row stands above the header, on line {number}. Move the header up."
                    problems.error("bad-line", path, above, problem)
                return layout
    number, first = next(iter(head.items()))
    names = max((_column_names(first.split(delimiter)) for delimiter in _DELIMITERS), key=len)
    if (
        len(names) > 1
        and not _AUDIO_CELL.search(first)
        and len(find_roles(names)) > ("|" in first and len(names) == 2)
    ):
        raise InputError(path, number, lacking(names, "column"))
    rows = [line.removesuffix("|").split("|") for line in head.values()]
    if "|" not in first:
        raise InputError(
            path,
            number,
            "expected a header that names the columns of the audio and of the text, such as "
            f"`wav_filename,wav_filesize,transcript`, or else `ID|TEXT`, not {first[:80]!r}.",
        )
    if 2 * sum(len(row) <= 2 for row in rows) >= len(rows):
        return _Layout("|", 0, ["id", "text"], Columns(0, 1))
    # LJSpeech has each text twice, the second time with its numbers spelled out.
    if any(len(row) == 3 and row[1] == row[2] for row in rows):
        return _Layout("|", 0, ["id", "written", "text"], Columns(0, 2))
    problem = "it is not clear which column is the text. Add a first line such as `id|speaker|text`."
    raise InputError(path, number, problem)


def _as_header(path: Path, number: int, line: str, delimiter: str) -> _Layout | None:
    names = _column_names(line.split(delimiter))
    try:
        columns = find_columns(names)
    except ValueError as error:
        raise InputError(path, number, str(error)) from None
    return columns and _Layout(delimiter, number, names, columns, line.count(delimiter) + 1)


def _column_names(cells: list[str]) -> list[str]:
    names = [as_id(cell.strip().strip('"').replace("-", " ")).lower() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _plain_rows(path: Path, layout: _Layout, problems: Problems) -> Iterator[tuple[int, list[str]]]:
    for number, line in islice(enumerate(read_whole_lines(path, problems), 1), layout.header_line, None):
        cells = line.split(layout.delimiter)
        if '"' in line:
            cells = [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in cells]
        yield number, cells


def _quoted_rows(path: Path, layout: _Layout, problems: Problems) -> Iterator[tuple[int, list[str]]]:
    lines = islice(read_whole_lines(path, problems), layout.header_line, None)
    taken: list[str] = []
    given_back: deque[str] = deque()

    def feed() -> Iterator[str]:
        while (line := given_back.popleft() if given_back else next(lines, None)) is not None:
            taken.append(line)
            yield line.rstrip(" ") + "\n"

    number = layout.header_line + 1
    while True:
        try:
            for cells in csv.reader(feed(), delimiter=layout.delimiter, skipinitialspace=True, strict=True):
                if len(taken) > 1 and any("\n" in cell and _AUDIO_CELL.search(cell) for cell in cells):
                    problem = "a quote is not closed, so the cell takes in the next row."
                    break
                yield number, cells
                number += len(taken)
                taken.clear()
            else:
                return
        except csv.Error as error:
            problem = f"a quote is out of place, or a cell is too long ({error})."
        problems.error("bad-line", path, number, f"{problem} {_QUOTE_ADVICE}")
        # The rows that an open quote has taken in may have faults of their own.
        resumed = next((k for k in range(1, len(taken)) if _AUDIO_CELL.search(taken[k])), len(taken))
        given_back.extendleft(reversed(taken[resumed:]))
        number += resumed
        taken.clear()


class _AudioFinder(FileFinder):
    """Also finds a file without its suffix, or by its name alone in a folder just below the list's."""

    def __init__(self, folder: Path) -> None:
        own = [folder, *filter(Path.is_dir, [folder / "clips"])]
        super().__init__([*own, Path()], own)
        self._folder, self._clips = os.path.realpath(folder), os.path.realpath(folder / "clips")
        self._resolved: Callable[[str], str] = cache(os.path.realpath)

    def require(self, name: str) -> str:
        if found := self.find(name):
            return listable(found)
        if not name or "/" in name:
            return super().require(name)
        raise MissingFileError(
            f"there is no audio file {name} in {self._folder} or a folder just below. Correct the name."
        )

    def _search(self, name: str) -> dict[str, str]:
        paths = self._search_exactly(name) or super()._search(name)
        if not paths and name and "/" not in name:
            return self._search_below(name)
        if not paths and not name.lower().endswith(AUDIO_SUFFIXES):
            for suffix in AUDIO_SUFFIXES:
                for base, path in super()._search(name + suffix).items():
                    paths.setdefault(base, path)
        # `clips/a.wav` agrees with a row that has just `b.wav`.
        if self._folder in paths and name.startswith(("clips/", "./clips/")):
            paths.setdefault(self._clips, paths[self._folder])
        return paths

    def _search_below(self, name: str) -> dict[str, str]:
        stem = name.rpartition(".")[0] if name.lower().endswith(AUDIO_SUFFIXES) else name
        paths = [path for path in self._by_stem.get(stem, ()) if name == stem or path.endswith(name)]
        if len(paths) > 1:
            raise AmbiguousPathError(
                f"{name} may be {' or '.join(sorted(paths))}. Write the path of one of them."
            )
        return {self._resolved(path.rpartition("/")[0]): path for path in paths}

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for folder in (self._folder, *(each.path for each in os.scandir(self._folder) if each.is_dir())):
            with suppress(PermissionError):
                for name in os.listdir(folder):
                    if name.lower().endswith(AUDIO_SUFFIXES):
                        found[name.rpartition(".")[0]].append(f"{folder}/{name}")
        return found
