"""A transcript as text, CTM, SubRip, WebVTT or JSON."""

import html
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from orchestrator.decode.nbest import Alternative
from orchestrator.errors import KorchError
from orchestrator.inference.subtitles import Cue, cues
from orchestrator.inference.transcript import TimedWord, Transcript

# SubRip has no escapes. An invisible word joiner at these places keeps players from finding a tag, an entity,
# one of ASS's codes or a line of times.
_SRT_MARKUP = re.compile(r"(?<=[<{\\])|(?<=&)(?=#?\w+;)|(?<=--)(?=>)")
_WORD_JOINER = "\u2060"
# They stand for the bytes of a file's name that are not UTF-8.
_SURROGATE = re.compile("[\ud800-\udfff]")


def ctm_lines(key: str, words: Iterable[TimedWord], *, confidences: bool = True) -> Iterator[str]:
    """`ID 1 START DURATION WORD CONFIDENCE`, each with its newline."""
    for word in words:
        # The duration is taken after rounding, so that words which touch do not overlap.
        start, end = round(word.start, 2), round(word.end, 2)
        confidence = f" {word.confidence:.3f}" if confidences else ""
        yield f"{key} 1 {start:.2f} {end - start:.2f} {word.text}{confidence}\n"


def _text(transcript: Transcript) -> Iterator[str]:
    """Alternatives are numbered as Kaldi's lattice-to-nbest does."""
    numbered = [(f"{transcript.id}-{rank}", each.words) for rank, each in enumerate(transcript.nbest, 1)]
    for key, words in numbered or [(transcript.id, transcript.words)]:
        yield f"{key} {transcript.joined(words)}\n" if words else f"{key}\n"


def _srt(transcript: Transcript) -> Iterator[str]:
    for number, cue in enumerate(cues(transcript.timed_words, transcript.joined), 1):
        text = _SRT_MARKUP.sub(_WORD_JOINER, "\n".join(cue.lines))
        yield f"{number}\n{_times(cue, ',')}\n{text}\n\n"


def _vtt(transcript: Transcript) -> Iterator[str]:
    yield "WEBVTT\n\n"
    for cue in cues(transcript.timed_words, transcript.joined):
        text = html.escape("\n".join(cue.lines), quote=False)
        yield f"{_times(cue, '.')}\n{text}\n\n"


def _times(cue: Cue, point: str) -> str:
    return " --> ".join(
        f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}{point}{ms % 1000:03}"
        for ms in (cue.start_ms, cue.end_ms)
    )


def _json(transcript: Transcript) -> Iterator[str]:
    def listed(nbest: Sequence[Alternative]) -> list[dict[str, Any]]:
        return [{"text": transcript.joined(words), "cost": round(cost, 3)} for words, cost in nbest]

    words = [
        {"word": text, "start": round(start, 3), "end": round(end, 3), "confidence": round(confidence, 3)}
        for text, start, end, confidence in transcript.timed_words
    ]
    fields: dict[str, Any] = {"id": transcript.id, "text": transcript.text, "words": words}
    if transcript.nbest:
        fields["nbest"] = listed(transcript.nbest)
        fields["segments"] = [
            {"start": round(start, 3), "end": round(end, 3), "nbest": listed(nbest)}
            for start, end, nbest in transcript.segments
        ]
    line = json.dumps(fields, ensure_ascii=False)
    yield _SURROGATE.sub(lambda found: f"\\u{ord(found[0]):04x}", line) + "\n"


_WRITERS: dict[str, Callable[[Transcript], Iterator[str]]] = {
    "text": _text,
    "ctm": lambda transcript: ctm_lines(transcript.id, transcript.timed_words),
    "srt": _srt,
    "vtt": _vtt,
    "json": _json,
}


def format_transcript(transcript: Transcript, format: str) -> str:
    """All formats but `text` need a transcript with times."""
    if format not in _WRITERS:
        raise KorchError(f"there is no format {format!r}. Give one of {', '.join(_WRITERS)}.")
    return "".join(_WRITERS[format](transcript))
