"""Manifests with a JSON object on each line: NeMo's, and lhotse's cuts or supervisions and recordings."""

import json
import math
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from orchestrator.corpus.data_dir import split_words
from orchestrator.corpus.formats.naming import Listing, as_id, id_of_file
from orchestrator.corpus.lines import read_lines
from orchestrator.corpus.problems import Problems
from orchestrator.corpus.sources import FileFinder
from orchestrator.corpus.table import kind_of
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import InputError

_Entry = dict[str, Any]

# Times are sums of floats. This is finer than any sample.
_DIGITS = 7


def read_manifest(path: Path, listing: Listing, problems: Problems) -> None:
    finder = FileFinder([path.parent, Path()], own=[path.parent])

    def read() -> Listing:
        found = Listing()
        _for_each_entry(path, _Manifest(path, finder, found, problems).add, problems)
        return found

    found = finder.from_one_base(read)
    listing.named += found.named
    listing.named_by_file += found.named_by_file


def _for_each_entry(path: Path, take: Callable[[_Entry, int], None], problems: Problems) -> None:
    for number, line in read_lines(path, problems):
        if line.startswith("[") or line == "{":
            fix = "jq -c '.[]'" if line.startswith("[") else "jq -c ."
            raise InputError(path, number, f"expected a JSON object on each line. Convert it with `{fix}`.")
        try:
            take(json.loads(line), number)
        except json.JSONDecodeError as error:
            problem = f"this is not JSON: {error.msg} at column {error.colno}. Correct the line."
            problems.error("bad-line", path, number, problem)
        except ValueError as error:
            problems.error(kind_of(error), path, number, str(error))
        except KeyError as error:
            problems.error("bad-line", path, number, f"the key {error} is missing. Add it.")
        except (TypeError, AttributeError, OverflowError, RecursionError):
            problem = "this does not have the shape of an entry of NeMo or lhotse. Correct the line."
            problems.error("bad-line", path, number, problem)


class _Manifest:
    def __init__(self, path: Path, finder: FileFinder, listing: Listing, problems: Problems) -> None:
        self._path, self._finder, self._listing, self._problems = path, finder, listing, problems

    def add(self, entry: _Entry, line: int) -> None:
        if "supervisions" in entry:
            self._listing.named += self._of_cut(entry, line)
        elif "recording_id" in entry and "audio_filepath" not in entry:
            if (recording := self._recordings.get(entry["recording_id"])) is None:
                raise ValueError(f"its recording {entry['recording_id']} is not listed. Add it.")
            self._listing.named.append(self._of_supervision(entry, recording, 0.0, line))
        elif "sources" in entry:
            raise InputError(self._path, line, "recordings have no text. Give the supervisions or the cuts.")
        elif "tracks" in entry:
            raise ValueError("a mixed cut has no one recording. Give the cuts before mixing or padding.")
        else:
            self._listing.named_by_file.append(self._of_nemo(entry, line))

    def _of_nemo(self, entry: _Entry, line: int) -> Utterance:
        audio = self._finder.require(_string(entry, "audio_filepath"))
        start = _seconds(entry, "offset") if entry.get("offset") else 0.0
        # As in NeMo, a duration of 0 is the rest of the file.
        end = round(start + _seconds(entry, "duration"), _DIGITS) if entry.get("duration") else -1.0
        key = id_of_file(audio) + (f"-{round(1000 * start):08d}" if start else "")
        words, segment = (
            split_words(_string(entry, "text")),
            None if (start, end) == (0, -1) else (start, end),
        )
        return Utterance(key, _speaker(entry) or key, words, audio, segment, listed_in=self._path, line=line)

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
        start = round(origin + entry["start"], _DIGITS)
        end = round(start + _seconds(entry, "duration"), _DIGITS)
        if not 0 <= start < end < math.inf:
            raise ValueError(f"the supervision runs from {start} to {end} s. Correct its times.")
        whole = (start, end) == (0, round(recording.get("duration", 0), _DIGITS))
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
            if found.setdefault(entry["id"], entry) != entry:
                raise ValueError(f"an earlier recording also has the id {entry['id']}. Rename one.")

        _for_each_entry(path, add, self._problems)
        return found


def _string(entry: _Entry, key: str) -> str:
    # pandas writes the transcript 123 as a number.
    if type(value := entry[key]) not in (str, int):
        raise ValueError(f"{key} is {json.dumps(value)[:60]}. Write it as text, in quotes.")
    # JSON can spell what no text file holds.
    if "\0" in (text := str(value)) or text.encode(errors="replace").decode() != text:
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
