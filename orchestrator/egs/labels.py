"""A transcript's labels, and whether its audio has room for them."""

from array import array
from collections.abc import Iterable

import numpy as np

from orchestrator.base.tensors import Array
from orchestrator.units.lexicon import Lexicon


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
