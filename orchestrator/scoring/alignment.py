"""Word errors as Kaldi's `compute-wer` counts them. Every figure for words comes from one alignment."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

import kaldialign
import numpy as np

from orchestrator.corpus.text import characters_of, compose, is_in_characters
from orchestrator.errors import KorchError

Transcripts = Mapping[str, Sequence[str]]
Measure = Literal["WER", "CER"]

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
    measure: Measure = "WER"
    """With CER, each character counts as a word."""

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
    _require_hypotheses(references, hypotheses)
    alignments = {}
    for utterance, words in references.items():
        if (length := max(len(words), len(hypotheses[utterance]))) > MAX_WORDS:
            raise KorchError(
                f"{utterance} has {length:,} words, and at most {MAX_WORDS:,} can be aligned. "
                "Cut it into segments."
            )
        alignments[utterance] = [Edit(*pair) for pair in kaldialign.align(words, hypotheses[utterance], GAP)]
    return alignments


def _require_hypotheses(references: Transcripts, hypotheses: Transcripts) -> None:
    if missing := [utterance for utterance in references if utterance not in hypotheses]:
        raise KorchError(
            f"there is no hypothesis for {len(missing):,} of {len(references):,} utterances, first "
            f"{missing[0]!r}. Decode them too; an id with no words after it is an empty hypothesis."
        )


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


def total(parts: Iterable[ErrorCounts], measure: Measure) -> ErrorCounts:
    names = "words", "insertions", "deletions", "substitutions", "sentences", "wrong_sentences"
    counts = list(parts)
    return ErrorCounts(
        **{name: sum(getattr(each, name) for each in counts) for name in names}, measure=measure
    )


def measure_of(references: Transcripts) -> Measure:
    """The figure that a set is judged by."""
    return "CER" if is_in_characters(list(references.values())) else "WER"


def score(references: Transcripts, hypotheses: Transcripts) -> ErrorCounts:
    """By the measure that suits the references."""
    if measure_of(references) == "WER":
        return count(align(references, hypotheses).values())
    _require_hypotheses(references, hypotheses)
    return total((count_characters(words, hypotheses[key]) for key, words in references.items()), "CER")


def count_characters(reference: Sequence[str], hypothesis: Sequence[str]) -> ErrorCounts:
    """Of one utterance. As in Kaldi's CER, spaces are left out and a marker is one character."""
    edits = kaldialign.edit_distance(_characters(reference), _characters(hypothesis))
    characters, insertions, deletions, substitutions = (
        edits[each] for each in ("ref_len", "ins", "del", "sub")
    )
    return ErrorCounts(characters, insertions, deletions, substitutions, 1, int(edits["total"] > 0), "CER")


def format_rate(counts: ErrorCounts) -> str:
    return (
        f"%{counts.measure} {_as_kaldi_rounds(counts.wer)} [ {counts.errors} / {counts.words}, "
        f"{counts.insertions} ins, {counts.deletions} del, {counts.substitutions} sub ]"
    )


def format_wer(counts: ErrorCounts) -> str:
    """The three lines that `compute-wer` prints, each with its newline."""
    return (
        f"{format_rate(counts)}\n"
        f"%SER {_as_kaldi_rounds(counts.ser)} [ {counts.wrong_sentences} / {counts.sentences} ]\n"
        f"Scored {counts.sentences} sentences, 0 not present in hyp.\n"
    )


def percent(part: int, whole: int) -> float:
    if whole == 0:
        return math.inf if part else 0.0
    return 100 * part / whole


def _characters(words: Iterable[str]) -> list[str]:
    """A letter with its accent is one character, however it was stored."""
    return [character for word in words for character in characters_of(compose(word))]


def _as_kaldi_rounds(rate: float) -> str:
    # From single precision, which can change the last digit.
    return f"{float(np.float32(rate)):.2f}"
