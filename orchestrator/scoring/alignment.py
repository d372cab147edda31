"""Word errors as Kaldi's `compute-wer` counts them. Every figure for words comes from one alignment."""

import math
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import kaldialign
import numpy as np

from orchestrator.errors import KorchError

Transcripts = Mapping[str, Sequence[str]]

# An alignment takes four bytes for each pair of a reference word and a hypothesis word.
MAX_WORDS = 15_000
GAP = ""


class Edit(NamedTuple):
    """A column of an alignment. One side may be a `GAP`."""

    reference: str
    hypothesis: str

    @property
    def kind(self) -> str:
        """Correct, Substitution, Insertion or Deletion, by its initial."""
        if self.reference == self.hypothesis:
            return "C"
        return "I" if self.reference == GAP else "D" if self.hypothesis == GAP else "S"


@dataclass(frozen=True)
class ErrorCounts:
    words: int
    """In the references."""
    insertions: int
    deletions: int
    substitutions: int
    sentences: int
    wrong_sentences: int

    @property
    def errors(self) -> int:
        return self.insertions + self.deletions + self.substitutions

    @property
    def wer(self) -> float:
        """In percent, over the whole corpus."""
        return percent(self.errors, self.words)

    @property
    def ser(self) -> float:
        return percent(self.wrong_sentences, self.sentences)

    def fields(self) -> dict[str, Any]:
        """For JSON, which has no infinity."""
        return {"wer": self.wer if math.isfinite(self.wer) else None, "errors": self.errors, **asdict(self)}


def align(references: Transcripts, hypotheses: Transcripts) -> dict[str, list[Edit]]:
    """Every reference needs a hypothesis, which may be empty. Other hypotheses are ignored."""
    if missing := [utterance for utterance in references if utterance not in hypotheses]:
        raise KorchError(
            f"there is no hypothesis for {len(missing):,} of {len(references):,} utterances, first "
            f"{missing[0]!r}. Decode them too; an id with no words after it is an empty hypothesis."
        )
    alignments = {}
    for utterance, words in references.items():
        if (length := max(len(words), len(hypotheses[utterance]))) > MAX_WORDS:
            raise KorchError(
                f"{utterance} has {length:,} words, and at most {MAX_WORDS:,} can be aligned. "
                "Cut it into segments."
            )
        alignments[utterance] = [Edit(*pair) for pair in kaldialign.align(words, hypotheses[utterance], GAP)]
    return alignments


def count(alignments: Iterable[Sequence[Edit]]) -> ErrorCounts:
    kinds = ["".join(edit.kind for edit in edits) for edits in alignments]
    joined = "".join(kinds)
    return ErrorCounts(
        words=len(joined) - joined.count("I"),
        insertions=joined.count("I"),
        deletions=joined.count("D"),
        substitutions=joined.count("S"),
        sentences=len(kinds),
        wrong_sentences=sum(bool(each.strip("C")) for each in kinds),
    )


def score(references: Transcripts, hypotheses: Transcripts) -> ErrorCounts:
    return count(align(references, hypotheses).values())


def count_characters(alignments: Iterable[Sequence[Edit]]) -> ErrorCounts:
    """Each character counts as a word. As in Kaldi's CER, spaces are left out."""
    edits = [
        kaldialign.edit_distance(
            _letters(edit.reference for edit in words), _letters(edit.hypothesis for edit in words)
        )
        for words in alignments
    ]
    characters, insertions, deletions, substitutions = (
        sum(edit[name] for edit in edits) for name in ("ref_len", "ins", "del", "sub")
    )
    wrong = sum(edit["total"] > 0 for edit in edits)
    return ErrorCounts(characters, insertions, deletions, substitutions, len(edits), wrong)


def format_rate(name: str, counts: ErrorCounts) -> str:
    return (
        f"%{name} {_as_kaldi_rounds(counts.wer)} [ {counts.errors} / {counts.words}, "
        f"{counts.insertions} ins, {counts.deletions} del, {counts.substitutions} sub ]"
    )


def format_wer(counts: ErrorCounts) -> str:
    """The three lines that `compute-wer` prints, each with its newline."""
    return (
        f"{format_rate('WER', counts)}\n"
        f"%SER {_as_kaldi_rounds(counts.ser)} [ {counts.wrong_sentences} / {counts.sentences} ]\n"
        f"Scored {counts.sentences} sentences, 0 not present in hyp.\n"
    )


def percent(part: int, whole: int) -> float:
    if whole == 0:
        return math.inf if part else 0.0
    return 100 * part / whole


def _letters(words: Iterable[str]) -> str:
    """A letter with its accent is one character, however it was stored."""
    return unicodedata.normalize("NFC", "".join(words))


def _as_kaldi_rounds(rate: float) -> str:
    # From single precision, which can change the last digit.
    return f"{float(np.float32(rate)):.2f}"
