"""What was said in a recording, and when."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.corpus.text import join_unspaced
from orchestrator.decode.nbest import Alternative


class TimedWord(NamedTuple):
    """Its times are in seconds, and its confidence is from 0 to 1."""

    text: str
    start: float
    end: float
    confidence: float


class Segment(NamedTuple):
    """A part of a recording that was decoded as one sentence."""

    start: float
    end: float
    nbest: list[Alternative]


@dataclass(frozen=True)
class Transcript:
    id: str
    words: list[str]
    times: list[tuple[float, float]] | None = None
    """If they were asked for: each word's start and end, in seconds."""
    unspaced: bool = False
    """Whether the text is written without spaces, as Chinese is. Its words are then characters."""
    confidences: list[float] | None = None
    """They come with the times."""
    nbest: list[Alternative] = field(default_factory=list)
    """If they were asked for: the likeliest readings of the whole, of which `words` is the first."""
    segments: list[Segment] = field(default_factory=list)
    """They come with `nbest`."""

    @property
    def text(self) -> str:
        return self.joined(self.words)

    def joined(self, words: Sequence[str]) -> str:
        return join_unspaced(words) if self.unspaced else " ".join(words)

    @property
    def timed_words(self) -> list[TimedWord]:
        if self.times is None or self.confidences is None:
            raise ValueError("this transcript has no times. Ask for them with times=True.")
        rows = zip(self.words, self.times, self.confidences, strict=True)
        return [TimedWord(word, *times, confidence) for word, times, confidence in rows]
