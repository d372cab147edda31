"""From a path through the frames to an utterance's words, phones and misfits."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from orchestrator.corpus.utterance import Utterance
from orchestrator.inference.alignment.boundaries import NO_WORD, UNIT
from orchestrator.inference.alignment.frames import Frames, Outputs
from orchestrator.inference.alignment.result import CLEAR_MISFIT, Alignment, Misfit, Phone
from orchestrator.inference.alignment.viterbi import EXTRA_SPEECH_COST, MISSING_UNIT_COST, Found, Ways
from orchestrator.inference.transcript import TimedWord
from orchestrator.units import WORD_END
from orchestrator.units.guesses import SPOKEN_NOISE

# In nats for a unit: by how much a right word may trail the free path.
_ALLOWANCE = 1.0
# Of a word that stands for any speech, since nothing speaks for or against it.
_UNCHECKED_CONFIDENCE = 0.5


class Draft:
    """Its `units` have the network's times, until they are refined."""

    def __init__(
        self,
        words: Sequence[str],
        ways: Sequence[Ways],
        found: Sequence[Found],
        frames: Frames,
        outputs: Outputs,
        step: float,
    ) -> None:
        self._words, self._outputs, self._frames = words, outputs, frames
        self._confidences = [0.0] * len(words)
        self._unspelt: set[int] = set()
        self._excess = np.zeros(2 * len(words) + 1)
        """By how much each gap, and each word between two, trails the free path beyond its allowance."""
        self._excess[1::2] = [MISSING_UNIT_COST * min(map(len, each)) for each in ways]
        self.units = np.fromiter(
            (
                (word, unit, frames.seconds[first], frames.seconds[first] + step * (end - first))
                for word, unit, first, end in self._read(found)
            ),
            UNIT,
        )
        del self._frames

    def _read(self, found: Sequence[Found]) -> Iterator[tuple[int, int, int, int]]:
        """The units that have a sound, each with its word and its frames."""
        outputs, done = self._outputs, 0
        for each in found:
            yield from self._gap(each.word, done, each.first)
            units, done = [unit for unit in each.units if not outputs.soundless[unit[0]]], each.end
            if each.units[0][0] == outputs.any_speech:
                units = list(self._heard(each.first, each.end)) or units
                self._unspelt.add(each.word)
                self._excess[2 * each.word + 1], self._confidences[each.word] = 0, _UNCHECKED_CONFIDENCE
            else:
                deficit = outputs.unit_cost - each.gain / len(each.units)
                self._excess[2 * each.word + 1] = (deficit - _ALLOWANCE) * len(each.units)
                self._confidences[each.word] = math.exp(-max(deficit, 0))
            yield from ((each.word, *unit) for unit in units)
        yield from self._gap(len(self._words), done, len(self._frames.units))

    def _gap(self, before_word: int, first: int, end: int) -> Iterator[tuple[int, int, int, int]]:
        self._excess[2 * before_word] = excess = self._frames.unexplained[first:end].sum()
        if excess > EXTRA_SPEECH_COST:
            yield from ((NO_WORD, *unit) for unit in self._heard(first, end))

    def _heard(self, first: int, end: int) -> Iterator[tuple[int, int, int]]:
        """The units of the free path."""
        starts = (first + np.flatnonzero(self._frames.entries[first:end])).tolist()
        for start, stop in zip(starts, [*starts[1:], end], strict=False):
            if not self._outputs.soundless[unit := int(self._frames.units[start])]:
                yield unit, start, stop

    def finished(self, utterance: Utterance, seconds: float, unspaced: bool) -> Alignment:
        spans, phones = {}, []
        rows = (
            (word, unit, *(round(min(t, seconds), 3) for t in times)) for word, unit, *times in self.units
        )
        for word, group in groupby(rows, lambda row: int(row[0])):
            own = [(int(unit), float(start), float(end)) for _, unit, start, end in group]
            spans[word] = own[0][1], own[-1][2]
            if word == NO_WORD or word in self._unspelt:
                phones.append(Phone(SPOKEN_NOISE, *spans[word]))
            else:
                phones += [Phone(self._outputs.names[unit].removesuffix(WORD_END), *at) for unit, *at in own]
        words, now = [], 0.0
        for place, (text, confidence) in enumerate(zip(self._words, self._confidences, strict=True)):
            start, now = spans.get(place, (now, now))
            words.append(TimedWord(text, start, now, confidence))
        edges = [0.0, *(time for word in words for time in (word.start, word.end)), seconds]
        misfits = [
            Misfit(score, edges[first], edges[last + 1], range(first // 2, (last + 1) // 2))
            for score, first, last in _stretches(self._excess.tolist())
        ]
        misfits.sort(key=lambda each: -each.score)
        return Alignment(utterance, seconds, words, phones, misfits, unspaced)


def _stretches(excess: Sequence[float]) -> list[tuple[float, int, int]]:
    """The sum, first place and last of each. Two join across a few words, if that adds to both."""
    stretches: list[tuple[float, int, int]] = []
    between = 0.0
    for place, own in enumerate(excess):
        if own < 0.01:
            between += own
            continue
        score, first = own, place
        if stretches and -between < min(own, stretches[-1][0], CLEAR_MISFIT):
            before, first, _ = stretches.pop()
            score += before + between
        stretches.append((score, first, place))
        between = 0.0
    return stretches
