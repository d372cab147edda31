"""Viterbi beam search through a decoding graph."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import kaldi_decoder
import kaldifst
import numpy as np

from orchestrator.decode.symbols import GRAPH_FILE, TOKENS_FILE, WORDS_FILE, phone_of, read_symbols
from orchestrator.errors import DamagedFileError, KorchError
from orchestrator.units import SILENCE_NAME, WORD_END

# Kaldi's default: so many states are kept even outside the beam.
_MIN_ACTIVE = 20
# The decoder drops paths of infinite cost, and could be left with none.
_LOG_POSTERIOR_FLOOR = -1e4


@dataclass(frozen=True, order=True)
class Weights:
    """A path costs -log posterior + lm_weight * LM cost + word_insertion_penalty * words, in nats."""

    lm_weight: float
    word_insertion_penalty: float

    def __post_init__(self) -> None:
        if not 0 < self.lm_weight < math.inf:
            raise KorchError(f"lm_weights has {self.lm_weight}. Give weights above 0.")
        if not math.isfinite(self.word_insertion_penalty):
            raise KorchError(
                f"word_insertion_penalties has {self.word_insertion_penalty}. Give finite numbers."
            )


class Span(NamedTuple):
    """A word or a unit, from its first output frame to the one after its last."""

    text: str
    first: int
    end: int


def check_scores(log_posteriors: np.ndarray, columns: int, graph_directory: Path) -> None:
    if log_posteriors.shape[1:] != (columns,):
        raise KorchError(
            f"the graph in {graph_directory} reads {columns} outputs a frame, "
            f"but the network gives {log_posteriors.shape[-1]}. Use the lexicon that it was trained with."
        )
    if not log_posteriors.max() < math.inf:
        raise KorchError("the network's output is not finite. Train again with a lower learning rate.")


class Searcher:
    labels_per_column = 2

    def __init__(self, graph_directory: Path, beam: float, max_active: int) -> None:
        if not beam > 0 or max_active < 2:
            raise KorchError(f"beam={beam} must be above 0, and max_active={max_active} at least 2.")
        self._beam = beam
        self._max_active = min(max_active, 2**31 - 1)
        self._directory = graph_directory
        self._words = read_symbols(graph_directory / WORDS_FILE)
        self._tokens = read_symbols(graph_directory / TOKENS_FILE)[1:]
        self._columns = len(self._tokens) // self.labels_per_column
        self._graph = kaldifst.StdConstFst.read(str(graph_directory / GRAPH_FILE))
        if self._graph is None:
            raise DamagedFileError(graph_directory / GRAPH_FILE, "it is missing, cut short or overwritten")

    def decode(self, log_posteriors: np.ndarray, weights: Sequence[Weights]) -> list[list[str]]:
        """The best words under each setting, from `log_posteriors` of shape [frames, units + 1]."""
        if len(log_posteriors) == 0:
            return [[] for _ in weights]
        floored = self._floored(log_posteriors)
        return [self._best_path(*self._penalised(floored, setting), setting)[0] for setting in weights]

    def timed(self, log_posteriors: np.ndarray, weights: Weights) -> list[Span]:
        """The words that `decode` gives, each from its first unit to its last."""
        if len(log_posteriors) == 0:
            return []
        graph, scores = self._with_word_starts(self._floored(log_posteriors), weights)
        words, labels = self._best_path(graph, scores, weights)
        is_start, columns = np.divmod(np.array(labels) - 1, self._columns)
        spoken = ~self._pauses()[columns]
        # A path that stops short of a sentence's end can have named a word that it has not begun.
        starts = [*np.flatnonzero(is_start).tolist(), *[len(labels)] * (len(words) + 1)]
        return [
            Span(word, first, first + int(np.flatnonzero(spoken[first:following]).max(initial=-1)) + 1)
            for word, (first, following) in zip(words, pairwise(starts), strict=False)
        ]

    def _floored(self, log_posteriors: np.ndarray) -> np.ndarray:
        check_scores(log_posteriors, self._columns, self._directory)
        return np.asarray(np.maximum(log_posteriors, _LOG_POSTERIOR_FLOOR, dtype=np.float32))

    def _pauses(self) -> np.ndarray:
        """For each column, whether it stands between words."""
        phones = map(phone_of, self._tokens[1 : self._columns])
        return np.array([True, *(phone in (WORD_END, SILENCE_NAME) for phone in phones)])

    def _with_word_starts(
        self, scores: np.ndarray, weights: Weights
    ) -> tuple[kaldifst.StdConstFst, np.ndarray]:
        """As `_penalised`, with a second run of labels on the arcs that begin a word."""
        return self._penalised(scores, weights)

    def _penalised(self, scores: np.ndarray, weights: Weights) -> tuple[kaldifst.StdConstFst, np.ndarray]:
        """The graph, and the scores of its labels, with the word insertion penalty in one of them."""
        return self._graph, np.hstack([scores, scores - np.float32(weights.word_insertion_penalty)])

    def _best_path(
        self, graph: kaldifst.StdConstFst, scores: np.ndarray, weights: Weights
    ) -> tuple[list[str], list[int]]:
        """Its words, and its input label in each frame."""
        # The graph's weights are fixed, so every other cost is divided by the LM weight.
        scores = scores / np.float32(weights.lm_weight)
        options = kaldi_decoder.FasterDecoderOptions(
            # No path is pruned for trailing by less than the beam in either the network's or the LM's nats.
            beam=self._beam / min(weights.lm_weight, 1.0),
            max_active=self._max_active,
            min_active=min(_MIN_ACTIVE, self._max_active - 1),
        )
        # A used decoder keeps the size of its hash table, which changes the order of pruning and of ties.
        decoder = kaldi_decoder.FasterDecoder(graph, options)
        decoder.decode(kaldi_decoder.DecodableCtc(scores))
        _, best_path = decoder.get_best_path()
        _, frame_labels, word_labels, _ = kaldifst.get_linear_symbol_sequence(best_path)
        return [self._words[label] for label in word_labels], frame_labels
