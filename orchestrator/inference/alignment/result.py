"""What aligning an utterance gives."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from orchestrator.corpus.utterance import Utterance
from orchestrator.inference.transcript import TimedWord, Transcript

CLEAR_MISFIT = 10.0
"""A wrong word mostly has this score or more, and a right text seldom."""


class Phone(NamedTuple):
    """Or whichever unit the model has. Its times are in seconds."""

    text: str
    start: float
    end: float


class Misfit(NamedTuple):
    """A stretch where the text and the audio differ."""

    score: float
    """By how many nats the audio suits something else better, less an allowance for each unit."""
    start: float
    end: float
    words: range
    """Places in the alignment's words. There are none if the speech has no text."""


@dataclass(frozen=True)
class Alignment:
    utterance: Utterance
    seconds: float
    words: list[TimedWord]
    """All of the transcript's. One that was not found has no duration, and a confidence of 0."""
    phones: list[Phone]
    misfits: list[Misfit]
    """The worst first."""
    unspaced: bool = False

    @property
    def id(self) -> str:
        return self.utterance.id

    @property
    def misfit(self) -> float:
        return self.misfits[0].score if self.misfits else 0.0

    @cached_property
    def transcript(self) -> Transcript:
        """Of the words that were found, for `format_transcript`."""
        found = [word for word in self.words if word.start < word.end]
        times, confidences = [(word.start, word.end) for word in found], [word.confidence for word in found]
        return Transcript(self.id, [word.text for word in found], times, self.unspaced, confidences)
