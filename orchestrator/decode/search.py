"""Viterbi beam search through a decoding graph."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import kaldi_decoder
import kaldifst
import numpy as np

from orchestrator.decode.symbols import GRAPH_FILE, TOKENS_FILE, WORDS_FILE, read_symbols
from orchestrator.errors import DamagedFileError, KorchError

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


class Searcher:
    labels_per_column = 2

    def __init__(self, graph_directory: Path, beam: float, max_active: int) -> None:
        if not beam > 0 or max_active < 2:
            raise KorchError(f"beam={beam} must be above 0, and max_active={max_active} at least 2.")
        self._beam = beam
        self._max_active = min(max_active, 2**31 - 1)
        self._directory = graph_directory
        self._words = read_symbols(graph_directory / WORDS_FILE)
        self._columns = len(read_symbols(graph_directory / TOKENS_FILE)[1:]) // self.labels_per_column
        self._graph = kaldifst.StdConstFst.read(str(graph_directory / GRAPH_FILE))
        if self._graph is None:
            raise DamagedFileError(graph_directory / GRAPH_FILE, "it is missing, cut short or overwritten")

    def decode(self, log_posteriors: np.ndarray, weights: Sequence[Weights]) -> list[list[str]]:
        """The best words under each setting, from `log_posteriors` of shape [frames, units + 1]."""
        if len(log_posteriors) == 0:
            return [[] for _ in weights]
        if log_posteriors.shape[1:] != (self._columns,):
            raise KorchError(
                f"the graph in {self._directory} reads {self._columns} outputs a frame, "
                f"but the network gives {log_posteriors.shape[-1]}. Use the lexicon that it was trained with."
            )
        if not log_posteriors.max() < math.inf:
            raise KorchError("the network's output is not finite. Train again with a lower learning rate.")
        floored = np.maximum(log_posteriors, _LOG_POSTERIOR_FLOOR, dtype=np.float32)
        return [self._best_words(floored, setting) for setting in weights]

    def _penalised(self, scores: np.ndarray, weights: Weights) -> tuple[kaldifst.StdConstFst, np.ndarray]:
        """The graph, and the scores of its labels, with the word insertion penalty in one of them."""
        return self._graph, np.hstack([scores, scores - np.float32(weights.word_insertion_penalty)])

    def _best_words(self, log_posteriors: np.ndarray, weights: Weights) -> list[str]:
        graph, scores = self._penalised(log_posteriors, weights)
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
        _, _, word_labels, _ = kaldifst.get_linear_symbol_sequence(best_path)
        return [self._words[label] for label in word_labels]
