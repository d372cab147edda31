"""Which utterances are trained on, and their labels."""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from orchestrator.base.console import warn
from orchestrator.base.files import write_text
from orchestrator.base.tensors import Array, open_tensors, write_tensors
from orchestrator.errors import KorchError
from orchestrator.features.store import FeatureSet
from orchestrator.units.lexicon import Lexicon

FORMAT_VERSION = 1

# Past this share, the lexicon or the audio is the wrong one, and training would waste days.
MOST_LEFT_OUT = 0.5


class Speller:
    """For CTC, whose labels are the units of each word's first pronunciation."""

    def __init__(self, lexicon: Lexicon) -> None:
        label_of = {unit: label for label, unit in enumerate(lexicon.units, 1)}
        # Every worker holds all labels, so they get the smallest type that will do.
        self._type = np.min_scalar_type(len(label_of))
        self._encoded = {
            word: array(self._type.char, map(label_of.__getitem__, ways[0])).tobytes()
            for word, ways in lexicon.pronunciations.items()
        }

    def labels(self, words: Iterable[str]) -> Array:
        """Raises KeyError, with the first word that the lexicon lacks."""
        return np.frombuffer(b"".join(map(self._encoded.__getitem__, words)), self._type)

    def want(self, labels: Array, outputs: int) -> str | None:
        """What the labels need, if that is more than so many outputs."""
        # Nearly all utterances pass this test, which is much the quicker.
        if outputs > 2 * len(labels):
            return None
        needed = max(1, len(labels) + int(np.count_nonzero(labels[1:] == labels[:-1])))
        want = f"its {len(labels)} units need {needed}, with a blank between equal ones"
        return want if outputs < needed else None


@dataclass(frozen=True)
class Egs:
    rows: Array
    """Each example's row in the feature set."""
    frames: Array
    label_ends: Array
    labels: Array
    """All examples' labels, end to end: each frame's pdf, LF-MMI's words, or for CTC `units[label - 1]`."""
    units: list[str]

    def labels_of(self, example: int) -> Array:
        return self.labels[self.label_ends[example - 1] if example else 0 : self.label_ends[example]]


class StoredEgs:
    """A set's egs in their file, of which a job reads its own."""

    def __init__(self, directory: Path, name: str) -> None:
        self._columns, fields = open_tensors(directory / f"{name}.safetensors", FORMAT_VERSION)
        self.frames, self.labels = self._columns["frames"], self._columns["labels"]
        self.units: list[str] = fields["units"]

    def __len__(self) -> int:
        return len(self.frames)

    def count_frames(self) -> int:
        return sum(int(block.sum(dtype=np.int64)) for block in self.frames.blocks())

    def whole(self) -> Egs:
        return Egs(**{name: column.whole() for name, column in self._columns.items()}, units=self.units)

    def select(self, examples: Array) -> Egs:
        """These, which are in rising order, numbered from 0."""
        rows, frames, ends = (self._columns[name].take(examples) for name in ("rows", "frames", "label_ends"))
        starts = np.where(examples > 0, self._columns["label_ends"].take(np.maximum(examples - 1, 0)), 0)
        return Egs(rows, frames, np.cumsum(ends - starts), self.labels.spans(starts, ends), self.units)


def read_egs(directory: Path, name: str) -> Egs:
    return StoredEgs(directory, name).whole()


def write_egs(
    directory: Path,
    name: str,
    features: FeatureSet,
    transcripts: Mapping[str, Sequence[str]],
    lexicon: Lexicon,
    subsampling: int,
    speller: Speller | None = None,
) -> list[Path]:
    speller = speller or Speller(lexicon)
    outputs = (-(-features.frames // subsampling)).tolist()

    def labels_or_fault(row: int) -> Array | str:
        words = transcripts[features.source_ids[row]]
        try:
            labels = speller.labels(words)
        except KeyError as unknown:
            return f"{lexicon.lacks} {unknown.args[0]!r}"
        return "its audio is too short for its transcript" if speller.want(labels, outputs[row]) else labels

    advice = "Check that the lexicon or alphabet matches the transcripts, also in case."
    return write_index(directory, name, features, labels_or_fault, lexicon.units, advice)


def write_index(
    directory: Path,
    name: str,
    features: FeatureSet,
    labels_or_fault: Callable[[int], Array | str],
    units: list[str],
    advice: str,
) -> list[Path]:
    """All labels have one type. `advice` is for the case that most rows of the features have a fault."""
    # One buffer, since an array for each of a million utterances would take several times their labels.
    rows, ends, labels, left_out = array("i"), array("q"), bytearray(), []
    dtype = np.dtype(np.uint8)
    for row, utterance in enumerate(features.ids):
        if isinstance(found := labels_or_fault(row), str):
            left_out.append((utterance, found))
        else:
            rows.append(row)
            labels += found.tobytes()
            dtype = found.dtype
            ends.append(len(labels) // dtype.itemsize)

    listing = directory / f"{name}.left_out.tsv"
    write_text(listing, "".join(f"{utterance}\t{reason}\n" for utterance, reason in left_out))
    _report(name, left_out, len(features), listing, advice)
    index = directory / f"{name}.safetensors"
    tensors = {
        "rows": np.array(rows, np.int32),
        "frames": features.frames[np.array(rows)].astype(np.int32),
        "label_ends": np.array(ends, np.int64),
        "labels": np.frombuffer(labels, dtype),
    }
    write_tensors(index, FORMAT_VERSION, tensors, {"units": units})
    return [index, listing]


def _report(name: str, left_out: Sequence[tuple[str, str]], total: int, listing: Path, advice: str) -> None:
    if not left_out:
        return
    utterance, reason = left_out[0]
    summary = (
        f"{len(left_out)} of {total} {name} utterances cannot be examples, such as {utterance}: {reason}. "
        f"{listing} lists them."
    )
    if len(left_out) > MOST_LEFT_OUT * total:
        raise KorchError(f"{summary} {advice}")
    warn(summary)
