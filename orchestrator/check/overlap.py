"""Finds scored audio that was also trained or tuned on: by its files, and by its sound."""

import math
import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from orchestrator.base.console import warn
from orchestrator.base.files import digest_file
from orchestrator.base.wording import counted
from orchestrator.check.places import place_of
from orchestrator.corpus.audio import AudioReader
from orchestrator.corpus.problems import Problems
from orchestrator.corpus.sources import is_pipe
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import DamagedFileError, InputError
from orchestrator.experiment.paths import DEV, TRAIN, Experiment
from orchestrator.features.config import FeatureConfig
from orchestrator.features.copies import LEAST_SHARED, CopyFinder
from orchestrator.features.extract import read_matrix
from orchestrator.features.kinds import kind_of, kind_of_features
from orchestrator.features.store import FeatureSet
from orchestrator.kaldi.matrix import Matrix

_USED_SETS = {TRAIN: ("train-test-overlap", "the training data"), DEV: ("dev-test-overlap", "the dev set")}
# A check listens to this much audio, in a corpus up to this size. A run compares everything.
_MOST_SECONDS, _MOST_UTTERANCES = 3600, 100_000
_MIDDLE_BYTES = 1024

Sets = Mapping[str, Sequence[Utterance]]
_Mark = TypeVar("_Mark")


def check_overlap(sets: Sets, problems: Problems, config: FeatureConfig, seconds: float) -> None:
    """It also listens, unless the `seconds` of all sets together are given as 0."""
    for other, (kind, title) in _USED_SETS.items():
        scored = [(name, each) for name in sets if name not in (TRAIN, other) for each in sets[name]]
        if not (scored and sets.get(other)):
            continue
        ours = [each for _, each in scored]
        twins = _listed_twice(ours, sets[other])
        count = sum(map(len, sets.values()))
        if seconds and count <= _MOST_UTTERANCES and len(twins) < len(ours) and not problems.errors:
            twins = _heard_twice(ours, sets[other], config, int(count * _MOST_SECONDS / seconds)) | twins
        for position, twin in twins.items():
            (name, each), (file, line) = scored[position], place_of(twin)
            problem = (
                f"{each.id} of the {name} set has the same audio as {twin.id} of {title} "
                f"({file}{f':{line}' if line else ''}), which flatters its WER. Remove it there."
            )
            problems.warn(kind, *place_of(each), problem)


def overlap_of(experiment: Experiment, name: str) -> dict[str, Any]:
    """For a set's scores: its utterances that made the model or chose its weights, and a warning if any."""
    ours = FeatureSet(experiment.features(name), "none")
    finder = CopyFinder(ours.__getitem__, len(ours), kind_of(1 / ours.scale()))
    overlap, remarks = {}, []
    for other in (each for each in _USED_SETS if each != name):
        title = _USED_SETS[other][1]
        try:
            theirs = FeatureSet(experiment.features(other), "none")
            rows = [row for row, key in enumerate(theirs.ids) if key == theirs.source_ids[row]]
            found = finder.find(map(theirs.__getitem__, rows))
        except (DamagedFileError, InputError):
            # They may be another experiment's, or the user's own.
            warn(f"the features of {title} are gone, so the {name} set is not compared with them.")
            continue
        if found:
            overlap[other] = {ours.ids[own]: theirs.ids[rows[found[own]]] for own in sorted(found)}
            remarks.append(f"{title} ({len(found):,} of {counted(len(ours), 'utterance')})")
    warning = f"flattered by audio that is also in {' and '.join(remarks)}"
    return {"overlap": overlap, "warning": warning} if overlap else {}


def _heard_twice(
    ours: Sequence[Utterance], theirs: Sequence[Utterance], config: FeatureConfig, most: int
) -> dict[int, Utterance]:
    """Of more than `most` utterances, only some that have the same words are compared."""
    positions: Sequence[int] = range(len(ours))
    if len(ours) + len(theirs) > most:
        said = {each.words for each in theirs}
        positions = [position for position in positions if ours[position].words in said][: most // 2]
        said = {ours[position].words for position in positions}
        theirs = [each for each in theirs if each.words in said][: most // 2]
    reader, computer = AudioReader(int(config["channel"])), config.computer()

    def features(each: Utterance) -> Matrix:
        # Damage in the middle of a file is left to the features stage.
        with suppress(InputError):
            if each.features:
                return read_matrix(each.features, each)
            return computer.compute(reader.read(each).resampled(config.sample_rate), each.id)
        return np.empty((0, config.dim), np.float32)

    # The segments of a recording go together, so that its pipe runs once.
    positions = sorted(positions, key=lambda position: ours[position].audio or "")
    theirs = sorted(theirs, key=lambda each: each.audio or "")
    matrices = [features(ours[position]) for position in positions]
    finder = CopyFinder(matrices.__getitem__, len(matrices), kind_of_features(list(filter(len, matrices))))
    return {positions[own]: theirs[twin] for own, twin in finder.find(map(features, theirs)).items()}


def _listed_twice(ours: Sequence[Utterance], theirs: Sequence[Utterance]) -> dict[int, Utterance]:
    """By position in `ours`: the same file, pipe or matrix, or an exact copy of a file."""
    same = _copies(_files(ours), _files(theirs))

    def source(utterance: Utterance) -> str:
        name = utterance.features or utterance.audio or utterance.id
        return same.get(name, name)

    wanted = set(map(source, ours))
    used = defaultdict(list)
    for each in theirs:
        if (key := source(each)) in wanted:
            used[key].append(each)
    segments = {key: _Segments(utterances) for key, utterances in used.items()}
    return {
        position: twin
        for position, each in enumerate(ours)
        if (own := segments.get(source(each))) and (twin := own.twin_of(each))
    }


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
    return shared >= LEAST_SHARED * min(end - start, other_end - other_start)


def _span(utterance: Utterance) -> tuple[float, float]:
    """A ready-made matrix is cut already."""
    start, end = (None if utterance.features else utterance.segment) or (0, -1)
    return start, math.inf if end == -1 else end
