"""A system's errors in full, for people and for programs: rates, interval, speakers, worst utterances."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from orchestrator.corpus.text import split_unspaced
from orchestrator.scoring.alignment import (
    Edit,
    Transcripts,
    align,
    count,
    count_characters,
    format_rate,
    format_wer,
    measure_of,
    total,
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
        self.measure = measure = measure_of(references)
        if measure == "CER":
            references, hypotheses = (
                {key: split_unspaced(" ".join(words)) for key, words in each.items()}
                for each in (references, hypotheses)
            )
        alignments = dict(sorted(align(references, hypotheses).items()))
        words = {key: count([edits]) for key, edits in alignments.items()}
        characters = {key: count_characters(references[key], hypotheses[key]) for key in alignments}
        self.words, self._characters = total(words.values(), "WER"), total(characters.values(), "CER")
        self.utterances = words if measure == "WER" else characters
        self._interval = wer_interval(list(self.utterances.values())) if self.words.words else None
        spoken = defaultdict(list)
        for utterance in alignments if speakers else ():
            spoken[speakers[utterance]].append(self.utterances[utterance])
        self._speakers = {speaker: total(spoken[speaker], measure) for speaker in sorted(spoken)}
        wrong = [utterance for utterance, counts in self.utterances.items() if counts.errors]
        wrong.sort(key=lambda each: (-self.utterances[each].errors, self.utterances[each].words))
        self._worst = {utterance: alignments[utterance] for utterance in wrong[:worst]}

    def headline(self) -> str:
        """What `compute-wer` prints. A CER is followed by the WER, which Kaldi's scripts look for."""
        if self.measure == "WER":
            return format_wer(self.words)
        return f"{format_wer(self._characters)}{format_rate(self.words)}\n"

    def text(self) -> str:
        lines = [format_rate(self._characters)] if self.measure == "WER" else []
        if self._interval:
            lines.append("95% interval of the {}: {:.2f} to {:.2f}".format(self.measure, *self._interval))
        else:
            lines.append("There are no reference words, so there is no interval.")
        if self._speakers:
            width = max(map(cell_len, self._speakers))
            lines += ["", "By speaker:"]
            lines += [
                f"{_padded(speaker, width)}  {format_rate(counts)}"
                for speaker, counts in self._speakers.items()
            ]
        for utterance, edits in self._worst.items():
            lines += ["", f"{utterance}  {format_rate(self.utterances[utterance])}"]
            lines += _alignment_lines(edits)
        return self.headline() + "".join(f"{line}\n" for line in lines)

    def fields(self) -> dict[str, Any]:
        return {
            **self.words.fields(),
            "measure": self.measure,
            "ser": (self.words if self.measure == "WER" else self._characters).ser,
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
        width = max(map(cell_len, cells))
        for row, cell in zip(rows, cells, strict=True):
            row.append(_padded(cell, width))
        used += width + 1
        if used >= _LINE_COLUMNS or position == len(edits):
            for name, row in zip(("ref", "hyp", "   "), rows, strict=True):
                yield f"  {name} {' '.join(row)}".rstrip()
            rows, used = [[], [], []], 0


def _padded(text: str, width: int) -> str:
    return text + " " * (width - cell_len(text))
