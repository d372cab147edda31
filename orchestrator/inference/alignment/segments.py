"""Cuts alignments into utterances to train on, and leaves out where text and audio differ."""

import os
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from orchestrator.base.files import require_unused
from orchestrator.corpus.data_dir import write_data_dir
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import KorchError
from orchestrator.inference.alignment.result import CLEAR_MISFIT, Alignment

# In seconds.
_LONGEST, _SHORTEST_CUT, _LONG_PAUSE, _MARGIN = 15.0, 5.0, 1.0, 0.25
# Fewer may fit by chance, in the midst of a misfit.
_FEWEST_WORDS = 3


def write_segments(alignments: Iterable[Alignment], directory: str | os.PathLike[str]) -> None:
    """A Kaldi data directory, in a `directory` that is new or empty."""
    require_unused(Path(directory))
    write_cut(Path(directory), [segment for each in alignments for segment in segments_of(each)])


def write_cut(directory: Path, segments: list[Utterance]) -> None:
    if not segments:
        raise KorchError(f"none of the text fits its audio, so there is nothing to write in {directory}.")
    write_data_dir(directory, segments)


def segments_of(alignment: Alignment) -> Iterator[Utterance]:
    source, words, phones = alignment.utterance, alignment.words, alignment.phones
    if not source.audio:
        raise KorchError(f"{source.id or 'the speech'} has no audio file to cut. Give its recording.")
    offset = source.segment[0] if source.segment else 0.0
    for run in _fitting_runs(alignment):
        for places in _cut(alignment, run):
            start, end = words[places[0]].start, words[places[-1]].end
            # The phones also have the speech that has no text.
            first, after = (bisect_left(phones, time, key=attrgetter("start")) for time in (start, end))
            earliest = (phones[first - 1].end + start) / 2 if first else 0
            latest = (end + phones[after].start) / 2 if after < len(phones) else alignment.seconds
            start, end = max(start - _MARGIN, earliest), min(end + _MARGIN, latest)
            yield replace(
                source,
                id=f"{source.id}-{round(100 * start):07}-{round(100 * end):07}",
                words=tuple(alignment.transcript.joined([words[place].text for place in places]).split()),
                segment=(round(offset + start, 3), round(offset + end, 3)),
                features=None,
            )


def _fitting_runs(alignment: Alignment) -> Iterator[range]:
    count = len(alignment.words)
    unfit = [(each.words.start, each.words.stop) for each in alignment.misfits if each.score >= CLEAR_MISFIT]
    unfit += [(place, place + 1) for place, word in enumerate(alignment.words) if word.start == word.end]
    first = 0
    for start, stop in [*sorted(unfit), (count, count)]:
        if start - first >= min(_FEWEST_WORDS, max(count, 1)):
            yield range(first, start)
        first = max(first, stop)


def _cut(alignment: Alignment, run: range) -> Iterator[range]:
    """At each long pause, and otherwise at the longest one before a segment grows too long."""
    words, first = alignment.words, run.start

    def pause_before(place: int) -> float:
        return words[place].start - words[place - 1].end

    for place in run[1:]:
        while first < place:
            if pause_before(place) >= _LONG_PAUSE:
                cut = place
            elif words[place].end - words[first].start > _LONGEST - 2 * _MARGIN:
                late = (
                    k for k in range(first + 1, place) if words[k].start - words[first].start > _SHORTEST_CUT
                )
                cut = max([place, *late], key=pause_before)
            else:
                break
            yield range(first, cut)
            first = cut
    yield range(first, run.stop)
