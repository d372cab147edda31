"""Manifests in JSON: entries with named keys, and lhotse's cuts or supervisions and recordings."""

import json
import math
import re
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from orchestrator.corpus.data_dir import split_words
from orchestrator.corpus.formats.columns import Columns, Rows, find_columns, find_roles, lacking
from orchestrator.corpus.formats.naming import Listing, as_id
from orchestrator.corpus.formats.times import DIGITS
from orchestrator.corpus.lines import read_lines, read_whole_lines
from orchestrator.corpus.problems import Problems
from orchestrator.corpus.sources import FileFinder
from orchestrator.corpus.table import kind_of
from orchestrator.corpus.text import compose
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import InputError

_Entry = dict[str, Any]

_JSON = json.JSONDecoder()
# What stands before an entry of an array, or of SpeechBrain's object of entries by id.
_BEFORE_ENTRY = re.compile(r"""\s*[\[{,]\s*(?:("(?:[^"\\]|\\.)*")\s*:\s*)?(?=\{)""")


def read_manifest(path: Path, listing: Listing, problems: Problems) -> None:
    finder = FileFinder([path.parent, Path()], own=[path.parent])

    def read() -> _Manifest:
        manifest = _Manifest(path, finder, problems)
        _for_each_entry(path, manifest.add, problems)
        return manifest

    found = finder.from_one_base(read)
    listing.named += found.supervisions
    found.rows.add_to(listing)


def _for_each_entry(path: Path, take: Callable[[_Entry, int], None], problems: Problems) -> None:
    first = next(read_lines(path, Problems()), (0, ""))[1]
    is_one_value = first == "{" or first.startswith("[") or _is_by_id(first)
    for number, entry in (
        _entries_of_one_value(path, problems) if is_one_value else read_lines(path, problems)
    ):
        try:
            take(json.loads(entry) if isinstance(entry, str) else entry, number)
        except json.JSONDecodeError as error:
            problems.error("bad-line", path, number, _not_json(error))
        except ValueError as error:
            problems.error(kind_of(error), path, number, str(error))
        except KeyError as error:
            problems.error("bad-line", path, number, f"the key {error} is missing. Add it.")
        except (TypeError, AttributeError, OverflowError, RecursionError):
            problem = "this does not have the shape of an entry of a manifest. Correct the line."
            problems.error("bad-line", path, number, problem)


def _not_json(error: json.JSONDecodeError) -> str:
    return f"this is not JSON: {error.msg} at column {error.colno}. Correct the line."


def _is_by_id(line: str) -> bool:
    try:
        entries = json.loads(line)
        return all(isinstance(each, dict) for each in entries.values()) and not _has_audio(tuple(entries))
    except (ValueError, AttributeError, RecursionError):
        return False


def _entries_of_one_value(path: Path, problems: Problems) -> Iterator[tuple[int, _Entry]]:
    """They are decoded one by one, so that each has its line."""
    text, number, counted, place = "\n".join(read_whole_lines(path, problems)), 1, 0, 0
    while before := _BEFORE_ENTRY.match(text, place):
        number, counted = number + text.count("\n", counted, before.end()), before.end()
        try:
            entry, place = _JSON.raw_decode(text, before.end())
            yield number, {"id": json.loads(before[1]), **entry} if before[1] else entry
        except json.JSONDecodeError as error:
            raise InputError(path, max(error.lineno, number), _not_json(error)) from None
        except (ValueError, RecursionError):
            break
    if text[place:].strip() not in ("]", "}", "[]", "{}"):
        problem = "expected an array of entries, an object of entries by id, or an entry on each line."
        raise InputError(path, number + text.count("\n", counted, place), f"{problem} Is the file whole?")


class _Manifest:
    def __init__(self, path: Path, finder: FileFinder, problems: Problems) -> None:
        self._path, self._finder, self._problems = path, finder, problems
        self.rows = Rows(path, finder)
        self.supervisions: list[Utterance] = []

    def add(self, entry: _Entry, line: int) -> None:
        if "supervisions" in entry:
            self.supervisions += self._of_cut(entry, line)
        elif "recording_id" in entry and not _has_audio(tuple(entry)):
            if (recording := self._recordings.get(compose(_string(entry, "recording_id")))) is None:
                raise ValueError(f"its recording {entry['recording_id']} is not listed. Add it.")
            self.supervisions.append(self._of_supervision(entry, recording, 0.0, line))
        elif "sources" in entry and not _has_audio(tuple(entry)):
            raise InputError(self._path, line, "recordings have no text. Give the supervisions or the cuts.")
        elif "tracks" in entry:
            raise ValueError("a mixed cut has no one recording. Give the cuts before mixing or padding.")
        else:
            self._add_row(entry, line)

    def _add_row(self, entry: _Entry, line: int) -> None:
        # Hugging Face and SpeechBrain may have the file, and its times, in an object.
        for name in ("audio", "wav"):
            if isinstance(inner := entry.get(name), dict):
                entry = {key: value for key, value in entry.items() if key != name} | inner
        columns, places = _columns_of(names := tuple(entry))
        cells = [""] * len(names)
        for place in places:
            value = entry[names[place]]
            if type(value) is str or place in (columns.audio, columns.text):
                cells[place] = _string(entry, names[place])
            elif value is not None:
                cells[place] = str(value)
        self.rows.add(columns, cells, line)

    def _of_cut(self, cut: _Entry, line: int) -> Iterator[Utterance]:
        if not cut["supervisions"]:
            self._problems.warn("no-text", self._path, line, "the cut has no supervision, so it is not used.")
        for supervision in cut["supervisions"]:
            yield self._of_supervision(supervision, cut["recording"], _seconds(cut, "start"), line)

    def _of_supervision(self, entry: _Entry, recording: _Entry, origin: float, line: int) -> Utterance:
        if changes := {each["name"] for each in recording.get("transforms") or ()} - {"Resample"}:
            raise ValueError(
                f"the recording has the transform {min(changes)}. Give the manifest without it; "
                "korch changes the speed itself."
            )
        start = round(origin + entry["start"], DIGITS)
        end = round(start + _seconds(entry, "duration"), DIGITS)
        if not 0 <= start < end < math.inf:
            raise ValueError(f"the supervision runs from {start} to {end} s. Correct its times.")
        whole = (start, end) == (0, round(recording.get("duration", 0), DIGITS))
        audio, channel = self._source(recording, entry.get("channel", 0))
        if not (key := as_id(_string(entry, "id"))):
            raise ValueError("the id is empty. Give the supervision one.")
        words, segment = split_words(_string(entry, "text")), None if whole else (start, end)
        return Utterance(key, _speaker(entry) or key, words, audio, segment, None, channel, self._path, line)

    def _source(self, recording: _Entry, channel: int | list[int]) -> tuple[str, int | None]:
        """The audio, and the channel within it."""
        wanted = set(channel) if isinstance(channel, list) else {channel}
        for source in recording["sources"]:
            channels = source["channels"]
            if wanted == set(channels) or (len(wanted) == 1 and wanted < set(channels)):
                break
        else:
            raise ValueError(f"no one source of the recording is channel {channel}. Choose one channel.")
        if source["type"] not in ("file", "command"):
            raise ValueError(f"the audio is of type {source['type']!r}. Store it in files.")
        name = _string(source, "source")
        if source["type"] == "file":
            audio = self._finder.require(name)
        elif len(name.strip().splitlines()) != 1:
            raise ValueError("the command is empty, or has a line break. Write it on one line.")
        else:
            audio = self._finder.anchor_pipe(f"{name.strip().removesuffix('|').rstrip()} |")
        return audio, None if wanted == set(channels) else channels.index(min(wanted))

    @cached_property
    def _recordings(self) -> dict[str, _Entry]:
        path = self._path.with_name("recordings".join(self._path.name.rsplit("supervisions", 1)))
        if path == self._path or not path.exists():
            problem = (
                "its recordings are not beside it. Name the two alike, with supervisions and recordings."
            )
            raise InputError(self._path, None, problem)
        found: dict[str, _Entry] = {}

        def add(entry: _Entry, _line: int) -> None:
            if found.setdefault(compose(_string(entry, "id")), entry) != entry:
                raise ValueError(f"an earlier recording also has the id {entry['id']}. Rename one.")

        _for_each_entry(path, add, self._problems)
        return found


@lru_cache
def _has_audio(names: tuple[str, ...]) -> bool:
    return "audio" in find_roles([name for name in names if name != "id"])


@lru_cache
def _columns_of(names: tuple[str, ...]) -> tuple[Columns, list[int]]:
    if not (columns := find_columns(names, is_manifest=True)):
        raise ValueError(lacking(names, "key"))
    return columns, columns.places


def _string(entry: _Entry, key: str) -> str:
    # pandas writes the transcript 123 as a number.
    if type(value := entry[key]) not in (str, int):
        raise ValueError(f"{key} is {json.dumps(value)[:60]}. Write it as text, in quotes.")
    # JSON can spell what no text file holds.
    if "\0" in (text := str(value)) or not (text.isascii() or text.encode(errors="replace").decode() == text):
        raise ValueError(f"{key} holds a NUL or half of a surrogate pair. Remove it.")
    return text


def _seconds(entry: _Entry, key: str) -> float:
    try:
        if 0 <= (value := float(entry[key])) < 1e9:
            return value
    except ValueError:
        pass
    raise ValueError(f"{key} is {json.dumps(entry[key])[:60]}. Write a number of seconds, 0 or more.")


def _speaker(entry: _Entry) -> str:
    keys = (key for key in ("speaker", "speaker_id") if entry.get(key) is not None)
    return next((as_id(_string(entry, key)) for key in keys), "")
