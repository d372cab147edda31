"""Which utterances are trained on, and their labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from orchestrator.console import warn
from orchestrator.corpus.lexicon import Lexicon
from orchestrator.errors import KorchError
from orchestrator.features.store import FeatureSet
from orchestrator.files import write_text
from orchestrator.tensors import Array, read_tensors, write_tensors

FORMAT_VERSION = 1

# Past this share, the lexicon or the audio is the wrong one, and training would waste days.
_MOST_LEFT_OUT = 0.5


@dataclass(frozen=True)
class Egs:
    rows: Array
    """Each example's row in the feature set."""
    frames: Array
    label_ends: Array
    labels: Array
    """All examples' labels, end to end: each frame's pdf, or for CTC `units[label - 1]`, as 0 is blank."""
    units: list[str]

    def labels_of(self, example: int) -> Array:
        return self.labels[self.label_ends[example - 1] if example else 0 : self.label_ends[example]]


def read_egs(directory: Path, name: str) -> Egs:
    stored = read_tensors(directory / f"{name}.safetensors", FORMAT_VERSION)
    return Egs(**stored.tensors, units=stored.fields["units"])


def write_egs(
    directory: Path,
    name: str,
    features: FeatureSet,
    transcripts: Mapping[str, Sequence[str]],
    lexicon: Lexicon,
    subsampling: int,
) -> list[Path]:
    units = lexicon.units
    label_of = {unit: label for label, unit in enumerate(units, 1)}
    spelling = {word: [label_of[unit] for unit in ways[0]] for word, ways in lexicon.pronunciations.items()}

    def labels_or_fault(row: int) -> Array | str:
        words = transcripts[features.source_ids[row]]
        if unknown := [word for word in words if word not in spelling]:
            return f"{lexicon.lacks} {unknown[0]!r}"
        sequence = [label for word in words for label in spelling[word]]
        if -(-int(features.frames[row]) // subsampling) < _outputs_needed(sequence):
            return "its audio is too short for its transcript"
        return np.array(sequence, np.int32)

    advice = "Check that the lexicon or alphabet matches the transcripts, also in case."
    return write_index(directory, name, features, labels_or_fault, units, advice)


def write_index(
    directory: Path,
    name: str,
    features: FeatureSet,
    labels_or_fault: Callable[[int], Array | str],
    units: list[str],
    advice: str,
) -> list[Path]:
    """`advice` is for the case that most rows of the features have a fault."""
    rows, labels, left_out = [], [], []
    for row, utterance in enumerate(features.ids):
        if isinstance(found := labels_or_fault(row), str):
            left_out.append((utterance, found))
        else:
            rows.append(row)
            labels.append(found)

    listing = directory / f"{name}.left_out.tsv"
    write_text(listing, "".join(f"{utterance}\t{reason}\n" for utterance, reason in left_out))
    _report(name, left_out, len(features), listing, advice)
    index = directory / f"{name}.safetensors"
    tensors = {
        "rows": np.array(rows, np.int32),
        "frames": features.frames[rows].astype(np.int32),
        "label_ends": np.cumsum([len(sequence) for sequence in labels]),
        "labels": np.concatenate(labels),
    }
    write_tensors(index, FORMAT_VERSION, tensors, {"units": units})
    return [index, listing]


def _outputs_needed(labels: Sequence[int]) -> int:
    """CTC puts a blank between equal labels."""
    return max(1, len(labels) + sum(before == after for before, after in pairwise(labels)))


def _report(name: str, left_out: Sequence[tuple[str, str]], total: int, listing: Path, advice: str) -> None:
    if not left_out:
        return
    utterance, reason = left_out[0]
    summary = (
        f"{len(left_out)} of {total} {name} utterances cannot be examples, such as {utterance}: {reason}. "
        f"{listing} lists them."
    )
    if len(left_out) > _MOST_LEFT_OUT * total:
        raise KorchError(f"{summary} {advice}")
    warn(summary)
