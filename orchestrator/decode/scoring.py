"""Word errors as Kaldi's `compute-wer` counts them, and the choice of weights that they decide."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import kaldialign
import numpy as np

from orchestrator.decode.search import Weights
from orchestrator.errors import KorchError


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
        return _percent(self.errors, self.words)


def score(references: Mapping[str, Sequence[str]], hypotheses: Mapping[str, Sequence[str]]) -> ErrorCounts:
    """Every reference needs a hypothesis, which may be empty. Other hypotheses are ignored."""
    if missing := [utterance for utterance in references if utterance not in hypotheses]:
        raise KorchError(
            f"there is no hypothesis for {len(missing):,} of {len(references):,} utterances, first "
            f"{missing[0]!r}. Decode them too; an id with no words after it is an empty hypothesis."
        )
    edits = [
        kaldialign.edit_distance(words, hypotheses[utterance]) for utterance, words in references.items()
    ]
    return ErrorCounts(
        words=sum(map(len, references.values())),
        insertions=sum(edit["ins"] for edit in edits),
        deletions=sum(edit["del"] for edit in edits),
        substitutions=sum(edit["sub"] for edit in edits),
        sentences=len(edits),
        wrong_sentences=sum(edit["total"] > 0 for edit in edits),
    )


def format_wer(counts: ErrorCounts) -> str:
    """The three lines that `compute-wer` prints, each with its newline."""
    # Kaldi rounds from single precision, which can change the last digit.
    wer = float(np.float32(counts.wer))
    ser = float(np.float32(_percent(counts.wrong_sentences, counts.sentences)))
    return (
        f"%WER {wer:.2f} [ {counts.errors} / {counts.words}, "
        f"{counts.insertions} ins, {counts.deletions} del, {counts.substitutions} sub ]\n"
        f"%SER {ser:.2f} [ {counts.wrong_sentences} / {counts.sentences} ]\n"
        f"Scored {counts.sentences} sentences, 0 not present in hyp.\n"
    )


def choose_weights(errors: Mapping[Weights, int]) -> Weights:
    """The setting with the fewest errors. Among equals: the best neighbours, then the most central."""
    lm_weights = sorted({setting.lm_weight for setting in errors})
    penalties = sorted({setting.word_insertion_penalty for setting in errors})
    places = {s: (lm_weights.index(s.lm_weight), penalties.index(s.word_insertion_penalty)) for s in errors}
    fewest = min(errors.values())
    plateau = [setting for setting in errors if errors[setting] == fewest]

    def squared_steps(one: Weights, other: Weights) -> int:
        return sum((a - b) ** 2 for a, b in zip(places[one], places[other], strict=True))

    def preference(setting: Weights) -> tuple[float, int, Weights]:
        around = fmean(errors[other] for other in errors if squared_steps(setting, other) <= 2)
        return around, sum(squared_steps(setting, other) for other in plateau), setting

    return min(plateau, key=preference)


def _percent(part: int, whole: int) -> float:
    if whole == 0:
        return math.inf if part else 0.0
    return 100 * part / whole
