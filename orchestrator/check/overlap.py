"""Finds audio that is both trained on and scored, also as a copy under another name."""

import math
import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

from orchestrator.base.files import digest_file
from orchestrator.check.places import place_of
from orchestrator.corpus.problems import Problems
from orchestrator.corpus.sources import is_pipe
from orchestrator.corpus.utterance import Utterance
from orchestrator.experiment.paths import TRAIN

# Neighbouring segments often share a margin.
_LEAST_SHARED = 0.5
_MIDDLE_BYTES = 1024

_Mark = TypeVar("_Mark")


def check_overlap(sets: Mapping[str, Sequence[Utterance]], problems: Problems) -> None:
    scored = [(name, each) for name, utterances in sets.items() if name != TRAIN for each in utterances]
    if not scored:
        return
    same = _copies(_files(each for _, each in scored), _files(sets[TRAIN]))

    def source(utterance: Utterance) -> str:
        name = utterance.features or utterance.audio or utterance.id
        return same.get(name, name)

    wanted = {source(each) for _, each in scored}
    trained = defaultdict(list)
    for each in sets[TRAIN]:
        if (key := source(each)) in wanted:
            trained[key].append(each)
    segments = {key: _Segments(utterances) for key, utterances in trained.items()}
    for name, each in scored:
        if (own := segments.get(source(each))) and (twin := own.twin_of(each)):
            file, line = place_of(twin)
            problem = (
                f"{each.id} of the {name} set has the same audio as {twin.id} of the training data "
                f"({file}{f':{line}' if line else ''}), which flatters its WER. Remove it there."
            )
            problems.warn("train-test-overlap", *place_of(each), problem)


def _files(utterances: Iterable[Utterance]) -> set[str]:
    return {each.audio for each in utterances if each.audio and not each.features and not is_pipe(each.audio)}


def _copies(few: set[str], many: set[str]) -> dict[str, str]:
    """A digest for each file that may be in both. Clips often have one size, so few are read to the end."""
    for mark in (os.path.getsize, _middle):
        ours, theirs = _marked(few, mark), _marked(many, mark)
        shared = set(ours.values()).intersection(filter(None, theirs.values()))
        few, many = ({path for path, value in side.items() if value in shared} for side in (ours, theirs))
    return _marked(few | many, lambda path: digest_file(Path(path)))


def _marked(paths: Iterable[str], mark: Callable[[str], _Mark]) -> dict[str, _Mark]:
    marks = {}
    for path in paths:
        with suppress(OSError):
            marks[path] = mark(path)
    return marks


def _middle(path: str) -> int:
    with open(path, "rb", buffering=0) as stream:
        size = stream.seek(0, os.SEEK_END)
        stream.seek(size // 2)
        return hash((size, stream.read(_MIDDLE_BYTES)))


class _Segments:
    """Those of one recording, which may be many thousands."""

    def __init__(self, utterances: Iterable[Utterance]) -> None:
        self._ordered = sorted(utterances, key=_span)
        self._reach = list(accumulate((_span(each)[1] for each in self._ordered), max))

    def twin_of(self, utterance: Utterance) -> Utterance | None:
        start, end = _span(utterance)
        for place in range(bisect_right(self._reach, start), len(self._ordered)):
            if _span(other := self._ordered[place])[0] >= end:
                break
            if _overlap(utterance, other):
                return other
        return None


def _overlap(one: Utterance, other: Utterance) -> bool:
    if not one.features and None not in (one.channel, other.channel) and one.channel != other.channel:
        return False
    (start, end), (other_start, other_end) = _span(one), _span(other)
    shared = min(end, other_end) - max(start, other_start)
    return shared >= _LEAST_SHARED * min(end - start, other_end - other_start)


def _span(utterance: Utterance) -> tuple[float, float]:
    """A ready-made matrix is cut already."""
    start, end = (None if utterance.features else utterance.segment) or (0, -1)
    return start, math.inf if end == -1 else end
