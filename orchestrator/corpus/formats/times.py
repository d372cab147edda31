"""The part of a recording that a row means: its times, in whichever unit, and its channel."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple, Self

from orchestrator.corpus.sampling import sample_of
from orchestrator.errors import InputError

Unit = Literal["s", "ms", "samples"]
Segment = tuple[float, float] | None

# Times are sums of floats. This is finer than any sample.
DIGITS = 7

_WORDS = {
    "start": "start begin beg onset offset tmin xmin stime from",
    "end": "end stop finish tmax xmax etime to",
    "duration": "duration dur length num n",
}
_UNITS: dict[Unit, str] = {
    # The last two are ELAN's.
    "s": "s|secs?|seconds?|(?:hh?)?mmss|hhmmssms|ssmsec",
    "ms": "ms|msecs?|millis|milliseconds?",
    "samples": "samples?|frames?",
}
_UNIT = "|".join(_UNITS.values())
_WORD = "|".join(word for words in _WORDS.values() for word in words.split())
_NAME = re.compile(
    r"(?:segment|seg|audio|clip|utterance|utt|speech|sentence|word|turn|chunk)?(?:timestamp|time|ts|t)?"
    rf"(sample|frame)?({_WORD})"
    rf"(?:time|timestamp|offset)?(?:in)?({_UNIT})?"
)
# As 1:02:03.5, or as pandas, SRT files and decimal commas have it.
_CLOCK = re.compile(r"(?:0 days )?(?:(?:([0-9]+):)?([0-9]+):)?([0-9]+(?:[.,][0-9]+)?) ?s?")
_NO_TIME = ("", "nan", "none", "null", "na", "n/a")
_SIDES = {"L": 0, "R": 1, "LEFT": 0, "RIGHT": 1} | {letter: k for k, letter in enumerate("ABCDEFGH")}
_SAMPLED_ROWS = 20
_SHORTEST_SPEECH_SECONDS, _ROUNDING_SECONDS, _PADDING_SECONDS, _OVERSHOOT_SECONDS = 0.1, 0.006, 0.15, 0.5


class _Column(NamedTuple):
    place: int
    name: str
    unit: Unit | None


class Times(NamedTuple):
    start: _Column | None
    end: _Column | None
    duration: _Column | None
    unit: Unit | None
    """That of the start and the end, if their names give it."""
    duration_cuts: bool
    """In NeMo's manifests it does so even with no start."""

    @property
    def places(self) -> list[int]:
        return [each.place for each in (self.start, self.end, self.duration) if each]

    @property
    def is_nemo(self) -> bool:
        return self.duration_cuts and not self.end and (not self.start or self.start.name == "offset")


def find_times(names: Sequence[str], is_nemo: bool) -> Times | None:
    """None if no column cuts the audio. Raises ValueError, with the cause and the fix."""
    by_word: dict[str, list[_Column]] = {}
    for place, name in enumerate(names):
        if match := _NAME.fullmatch(re.sub(r"[\W_]", "", name.lower())):
            spelt = match[1] or match[3] or ""
            unit = next((unit for unit, forms in _UNITS.items() if re.fullmatch(forms, spelt)), None)
            if unit == "samples" or match[2] not in ("num", "n"):
                by_word.setdefault(match[2], []).append(_Column(place, name, unit))
    # Alone, either is as likely to be a place or a person.
    if not {"from", "to"} <= by_word.keys():
        by_word |= {"from": [], "to": []}
    if "onset" in by_word:
        by_word.setdefault("end", by_word.pop("offset", []))
    starts, ends, durations = (
        [column for word in words.split() for column in by_word.get(word, ())] for words in _WORDS.values()
    )
    if is_nemo and ("offset" in names or not (starts or ends)):
        own = {
            name: _Column(place, name, "s")
            for place, name in enumerate(names)
            if name in ("offset", "duration")
        }
        return Times(own.get("offset"), None, own.get("duration"), "s", True) if own else None
    if not (starts or ends):
        return None
    start = starts[0] if starts else None
    unit = (start or ends[0]).unit
    end, duration = (
        min(each, key=lambda column: column.unit != unit, default=None) for each in (ends, durations)
    )
    if start and (other := end or duration) and other.unit != unit:
        if {unit, other.unit} != {"s", None}:
            fix = "Give both one unit, and name it, as in start_ms and end_ms."
            raise ValueError(f"{start.name} and {other.name} may have different units. {fix}")
        unit = "s"
    return Times(start, end, duration, unit, is_nemo)


class Clip(NamedTuple):
    """As a row has it."""

    audio: str
    line: int
    channel: str
    times: Times | None = None
    start: float = 0
    end: float = math.inf
    duration: float = 0

    @classmethod
    def read(
        cls, audio: str, line: int, cells: Sequence[str], times: Times | None, channel: int | None
    ) -> Self:
        side = "" if channel is None else cells[channel].strip().upper()
        if not times:
            return cls(audio, line, side)
        start, end = _number(cells, times.start), _number(cells, times.end, to_the_end=True)
        try:
            duration = _number(cells, times.duration)
        except ValueError:
            # Beside an end, it only tells the unit.
            if not times.end:
                raise
            duration = 0
        if (end and end <= start) or (start and times.end and cells[times.end.place].strip() in ("0", "0.0")):
            raise ValueError(f"the row runs from {start:g} to {end:g}. Give an end after the start.")
        if end and not start and times.start and cells[times.start.place].strip().lower() in _NO_TIME:
            raise ValueError(f"{times.start.name} is missing, though the row has an end. Fill it in.")
        # As in NeMo, a duration of 0 is the rest of the file.
        end = end or (start + duration if duration and not times.end else math.inf)
        return cls(audio, line, side, times, start, end, duration)


def _number(cells: Sequence[str], column: _Column | None, *, to_the_end: bool = False) -> float:
    """0 if there is none."""
    if not column:
        return 0.0
    cell = cells[column.place].strip()
    try:
        if 0 <= (value := float(cell)) < 1e12:
            return value
        if value == -1 and to_the_end:
            return 0.0
    except ValueError:
        if column.unit in (None, "s") and (clock := _CLOCK.fullmatch(cell)):
            hours, minutes, seconds = (float(each.replace(",", ".")) for each in clock.groups("0"))
            return 3600 * hours + 60 * minutes + seconds
    if cell.lower() in _NO_TIME:
        return 0.0
    raise ValueError(
        f"{column.name} is {cell[:60]}. Write a time such as 1.5 or 0:01:30.5, 0 or more. "
        "If this is no time within the audio, rename the column."
    )


class _Headers:
    """A file that cannot be read has none here. The check of the audio reports it."""

    def __init__(self) -> None:
        self.seconds: Callable[[str], float] = cache(self._seconds)
        self.format: Callable[[str], tuple[int, int]] = cache(self._format)

    @staticmethod
    def _seconds(audio: str) -> float:
        # Imported late, since it needs numpy.
        from orchestrator.corpus.audio import AudioReader

        try:
            return AudioReader().probe(audio).seconds
        except InputError:
            return math.nan

    @staticmethod
    def _format(audio: str) -> tuple[int, int]:
        from orchestrator.corpus.audio import rate_and_channels

        return rate_and_channels(audio) or (16000, 1)

    def span(self, clip: Clip, unit: Unit) -> tuple[float, float]:
        scale = 1 if unit == "s" else 1000 if unit == "ms" else self.format(clip.audio)[0]
        return clip.start / scale, round(clip.end / scale, DIGITS)

    def is_all_of_its_file(self, clip: Clip, unit: Unit) -> bool:
        """A clip that has been cut out already often keeps the times that it had in its recording."""
        start, end = self.span(clip, unit)
        return abs(end - start - self.seconds(clip.audio)) <= min(
            _ROUNDING_SECONDS + start / 2, _PADDING_SECONDS
        )


def settle_segments(path: Path, clips: Sequence[Clip]) -> Iterator[Segment]:
    headers = _Headers()
    unclear = [each for each in clips if each.times and not each.times.unit]
    usual = _find_unit(path, unclear, headers)
    timed = [each for each in clips if each.times and not each.times.is_nemo]
    uses = Counter(each.audio for each in timed)
    alone = [each for each in timed if uses[each.audio] == 1 and each.end < math.inf]
    may_be_cut = any(
        headers.is_all_of_its_file(each, (each.times and each.times.unit) or usual)
        for each in sample_of(alone, _SAMPLED_ROWS)
    )
    for clip in clips:
        if not clip.times or (clip.start, clip.end) == (0, math.inf):
            yield None
        elif (
            may_be_cut
            and uses[clip.audio] == 1
            and headers.is_all_of_its_file(clip, clip.times.unit or usual)
        ):
            yield (0.0, clip.duration) if clip.times.duration_cuts and clip.duration else None
        else:
            start, end = headers.span(clip, clip.times.unit or usual)
            yield start, -1.0 if end == math.inf else end


def _find_unit(path: Path, clips: Sequence[Clip], headers: _Headers) -> Unit:
    """Seconds, unless the rows lie outside their recordings then, and fit with just one other unit."""
    sample = sample_of([each for each in clips if each.end < math.inf], _SAMPLED_ROWS)

    def mostly(holds: Callable[[Clip, float, float], bool], unit: Unit) -> bool:
        return 2 * sum(holds(each, *headers.span(each, unit)) for each in sample) > len(sample)

    def fits(unit: Unit) -> bool:
        def lies_inside(clip: Clip, _: float, end: float) -> bool:
            overshoots = end > headers.seconds(clip.audio) + _OVERSHOOT_SECONDS
            return not overshoots or headers.is_all_of_its_file(clip, unit)

        is_speech = mostly(lambda _, start, end: end - start >= _SHORTEST_SPEECH_SECONDS, unit)
        return is_speech and mostly(lies_inside, unit)

    if not sample or median(each.end - each.start for each in sample) < 1000 * _SHORTEST_SPEECH_SECONDS:
        return "s"
    others: list[Unit] = ["ms", "samples"]
    # SpeechBrain has its start and stop in samples, beside a duration in seconds.
    for unit in others:
        if mostly(lambda clip, start, end: math.isclose(end - start, clip.duration, rel_tol=0.05), unit):
            return unit
    if fits("s") or not (units := list(filter(fits, others))):
        return "s"
    if len(units) > 1:
        fix = "Name the unit in both columns, as in start_ms and end_ms, or start_sample and end_sample."
        raise InputError(path, sample[0].line, f"its times may be milliseconds or samples. {fix}")
    return units[0]


def choose_channels(path: Path, clips: Sequence[Clip]) -> list[int | None]:
    """Counted from 0. The column may hold something else, such as the name of a station."""
    values, headers = {each.channel for each in clips} - {""}, _Headers()
    if not values or not all(each in _SIDES or (each.isdecimal() and len(each) < 3) for each in values):
        return [None] * len(clips)
    counts = [headers.format(each.audio)[1] if each.channel else 1 for each in clips]
    numbered = [
        (int(each.channel), n, each.line)
        for each, n in zip(clips, counts, strict=True)
        if n > 1 and each.channel.isdecimal()
    ]
    is_last = [number == count for number, count, _ in numbered]
    if numbered and all(is_last):
        # It is the number of channels.
        return [None] * len(clips)
    if numbered and "0" not in values and not any(is_last):
        problem = "it is not clear whether its channels count from 0 or from 1. Write A, B and so on."
        raise InputError(path, numbered[0][2], problem)
    first = int("0" not in values)
    numbers = {each: int(each) - first if each.isdecimal() else _SIDES[each] for each in values}
    return [None if count == 1 else numbers[each.channel] for each, count in zip(clips, counts, strict=True)]
