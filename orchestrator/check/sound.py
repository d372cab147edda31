"""Whether each utterance's audio can be read, and is of a length that can be trained on."""

import math
from array import array
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

from orchestrator.check.places import SoundPlaces, place_of
from orchestrator.corpus.audio import AudioReader, channel_fault, segment_fault
from orchestrator.corpus.container import Header
from orchestrator.corpus.problems import Problems
from orchestrator.corpus.sources import SLOW_SUFFIXES, is_pipe
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import InputError
from orchestrator.features.config import FeatureConfig
from orchestrator.features.extract import matrix_shape
from orchestrator.slots.cpus import usable_cores

# CTC's memory grows with the square of an utterance's length.
MAX_TRAINING_SECONDS = 300

_MOST_READERS = 16
_SOURCES_AT_ONCE = 4096


def measure_seconds(
    utterances: Sequence[Utterance],
    config: FeatureConfig,
    problems: Problems,
    opens: bool,
    most_costly: int | None,
) -> Sequence[float]:
    """For each utterance; NaN where that is not known."""
    places = SoundPlaces()
    headers = dict(_read_headers(utterances, config, problems, places, most_costly)) if opens else {}
    seconds, usual_channel = array("d"), int(config["channel"])
    for each in utterances:
        header = headers.get(each.features or each.audio)
        whole = header.seconds if header else math.nan
        if each.features:
            seconds.append(whole)
            continue
        if header:
            if fault := channel_fault(
                usual_channel if each.channel is None else each.channel, header.channels
            ):
                problems.error("bad-channel", *places.of_clip(each), f"{each.id}: {fault}")
            if each.segment and (fault := segment_fault(each.segment, whole)):
                problems.error("bad-segment", *places.of_clip(each), f"{each.id}: {fault}")
                seconds.append(math.nan)
                continue
        start, end = each.segment or (0, -1)
        seconds.append((whole if end == -1 or end > whole else end) - start)
    return seconds


def _read_headers(
    utterances: Sequence[Utterance],
    config: FeatureConfig,
    problems: Problems,
    places: SoundPlaces,
    most_costly: int | None,
) -> Iterator[tuple[str | None, Header]]:
    files: dict[str, Utterance] = {}
    costly: dict[str, Utterance] = {}
    for each in utterances:
        if (source := each.features or each.audio) and source not in files:
            is_costly = each.features or is_pipe(source) or source.endswith(SLOW_SUFFIXES)
            (costly if is_costly else files).setdefault(source, each)
    stride = -(-len(costly) // most_costly) if most_costly and costly else 1
    read = partial(_read_header, config)

    def results() -> Iterator[tuple[Utterance, Header | InputError]]:
        # Threads only slow the headers down, which take less time than handing them over does.
        yield from map(read, files.values())
        waiting = islice(costly.values(), 0, None, stride)
        with ThreadPoolExecutor(min(usable_cores(), _MOST_READERS)) as readers:
            while batch := list(islice(waiting, _SOURCES_AT_ONCE)):
                yield from readers.map(read, batch)

    for each, found in results():
        if isinstance(found, InputError):
            problems.error("bad-audio", *places.of_recording(each), str(found))
        else:
            yield each.features or each.audio, found


def _read_header(config: FeatureConfig, utterance: Utterance) -> tuple[Utterance, Header | InputError]:
    try:
        if not utterance.features:
            return utterance, AudioReader().probe(utterance.audio or "")
        frames = matrix_shape(utterance.features, utterance)[0]
        return utterance, Header(frames * config.frame_shift_seconds, 0, 1)
    except InputError as error:
        return utterance, error


def check_longest(utterances: Sequence[Utterance], seconds: Sequence[float], problems: Problems) -> None:
    for each, length in zip(utterances, seconds, strict=True):
        if length > MAX_TRAINING_SECONDS:
            problem = (
                f"{each.id} lasts {length:,.0f} s, and the limit for training is {MAX_TRAINING_SECONDS} s"
            )
            problems.error("too-long", *place_of(each), f"{problem}. Cut it into segments.")
