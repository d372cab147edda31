"""A system's errors in full, for people and for programs: rates, interval, speakers, worst utterances."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from orchestrator.scoring.alignment import (
    Edit,
    Transcripts,
    align,
    count,
    count_characters,
    format_rate,
    format_wer,
)
from orchestrator.scoring.bootstrap import wer_interval

FORMAT_VERSION = 1

_LINE_COLUMNS = 100
_SHOWN_GAP = "***"


class Scorecard:
    def __init__(
        self, references: Transcripts, hypotheses: Transcripts, speakers: Mapping[str, str], worst: int
    ) -> None:
        """`speakers` is by utterance, and may be empty. There must be a reference."""
        alignments = dict(sorted(align(references, hypotheses).items()))
        self.utterances = {utterance: count([edits]) for utterance, edits in alignments.items()}
        self.words = count(alignments.values())
        self._characters = count_characters(alignments.values())
        self._interval = wer_interval(list(self.utterances.values()))
        spoken = defaultdict(list)
        for utterance in alignments if speakers else ():
            spoken[speakers[utterance]].append(alignments[utterance])
        self._speakers = {speaker: count(spoken[speaker]) for speaker in sorted(spoken)}
        wrong = [utterance for utterance, counts in self.utterances.items() if counts.errors]
        wrong.sort(key=lambda each: (-self.utterances[each].errors, self.utterances[each].words))
        self._worst = {utterance: alignments[utterance] for utterance in wrong[:worst]}

    def text(self) -> str:
        """It begins with what `compute-wer` prints."""
        lines = [
            format_rate("CER", self._characters),
            "95% interval of the WER: {:.2f} to {:.2f}".format(*self._interval),
        ]
        if self._speakers:
            width = max(map(_columns, self._speakers))
            lines += ["", "By speaker:"]
            lines += [
                f"{_padded(speaker, width)}  {format_rate('WER', counts)}"
                for speaker, counts in self._speakers.items()
            ]
        for utterance, edits in self._worst.items():
            lines += ["", f"{utterance}  {format_rate('WER', self.utterances[utterance])}"]
            lines += _alignment_lines(edits)
        return format_wer(self.words) + "".join(f"{line}\n" for line in lines)

    def fields(self) -> dict[str, Any]:
        return {
            **self.words.fields(),
            "ser": self.words.ser,
            "interval": self._interval,
            "cer": self._characters.fields()["wer"],
            "characters": self._characters.words,
            "character_errors": self._characters.errors,
            "speakers": {speaker: counts.fields() for speaker, counts in self._speakers.items()},
            "worst": [
                {"utterance": utterance, **self.utterances[utterance].fields(), "alignment": edits}
                for utterance, edits in self._worst.items()
            ],
        }


def _alignment_lines(edits: Sequence[Edit]) -> Iterator[str]:
    rows: list[list[str]] = [[], [], []]
    used = 0
    for position, edit in enumerate(edits, 1):
        cells = edit.reference or _SHOWN_GAP, edit.hypothesis or _SHOWN_GAP, edit.kind.strip("C")
        width = max(map(_columns, cells))
        for row, cell in zip(rows, cells, strict=True):
            row.append(_padded(cell, width))
        used += width + 1
        if used >= _LINE_COLUMNS or position == len(edits):
            for name, row in zip(("ref", "hyp", "   "), rows, strict=True):
                yield f"  {name} {' '.join(row)}".rstrip()
            rows, used = [[], [], []], 0


def _padded(text: str, width: int) -> str:
    return text + " " * (width - _columns(text))


def _columns(text: str) -> int:
    """On a terminal."""
    visible = (letter for letter in text if not unicodedata.combining(letter))
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in visible)
