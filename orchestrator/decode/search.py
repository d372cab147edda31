"""From the network's scores to words, by a search through the decoding graph."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from itertools import chain
from pathlib import Path
from statistics import median_low
from typing import TypeVar

import numpy as np

from orchestrator.base.tensors import Array
from orchestrator.decode.beam import MOST_UTTERANCES, BeamSearch, Limits
from orchestrator.decode.confidence import named_words
from orchestrator.decode.favoured import Favoured
from orchestrator.decode.labels import OutputLabels
from orchestrator.decode.lattice import Lattice, weighed
from orchestrator.decode.nbest import Alternative, different
from orchestrator.decode.recognised import Recognised, Span, judged, readings, word_spans
from orchestrator.decode.rescoring import Rescorer
from orchestrator.decode.symbols import GRAPH_FILE, RESCORING_FILE, TOKENS_FILE, phone_of, read_symbols
from orchestrator.errors import DamagedFileError, InputError, KorchError
from orchestrator.kaldi.hclg import map_graph
from orchestrator.units import SILENCE_NAME, WORD_END

# The search drops paths of infinite cost, and could be left with none.
_LOG_POSTERIOR_FLOOR = -1e4
# As a share of the beam.
_LATTICE_BEAM = 0.625
# Where the beam leaves too few readings, a second search has one that is so many times as wide.
_WIDER = 4
# Utterances are searched side by side until their paths would outgrow the CPU's cache.
_PATHS_AT_ONCE = 16_000
_SCORES_AT_ONCE = 4_000_000
_FRAMES_AT_ONCE = 5000

Key = TypeVar("Key")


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


def check_scores(log_posteriors: np.ndarray, columns: int, graph_directory: Path) -> None:
    if log_posteriors.shape[1:] != (columns,):
        raise KorchError(
            f"the graph in {graph_directory} reads {columns} outputs a frame, "
            f"but the network gives {log_posteriors.shape[-1]}. Use the lexicon that it was trained with."
        )
    if not log_posteriors.max() < math.inf:
        raise KorchError("the network's output is not finite. Train again with a lower learning rate.")


def middle(settings: Sequence[Weights]) -> Weights:
    lm_weights, penalties = zip(*map(astuple, settings), strict=True)
    return Weights(median_low(lm_weights), median_low(penalties))


class Searcher:
    labels_per_column = 2

    def __init__(self, graph_directory: Path, beam: float, max_active: int) -> None:
        if not beam > 0 or max_active < 2:
            raise KorchError(f"beam={beam} must be above 0, and max_active={max_active} at least 2.")
        self._beam, self._max_active = beam, max_active
        self._directory = graph_directory
        self._favoured = Favoured.read(graph_directory)
        self.labels = OutputLabels(graph_directory, self._favoured.added)
        self._tokens = read_symbols(graph_directory / TOKENS_FILE)[1:]
        self.columns = len(self._tokens) // self.labels_per_column
        try:
            self._graph, self._stored_places = map_graph(graph_directory / GRAPH_FILE).sorted()
        except (FileNotFoundError, InputError):
            raise self._damaged() from None
        # In a frame of an utterance, as last seen. It changes the speed, and no result.
        self._paths: float = min(max_active, len(self._graph.states))
        tables = graph_directory / RESCORING_FILE
        self._rescorer = Rescorer(tables, self.labels.words) if tables.exists() else None

    def decode(self, log_posteriors: Array, weights: Sequence[Weights]) -> list[list[str]]:
        """The best words under each setting, from `log_posteriors` of shape [frames, units + 1]."""
        return next(self.decode_all([(None, log_posteriors)], weights))[1]

    def decode_all(
        self, utterances: Iterable[tuple[Key, Array]], weights: Sequence[Weights]
    ) -> Iterator[tuple[Key, list[list[str]]]]:
        """As `decode`, and faster than one by one. One search serves all settings."""
        lm_weights, penalties = [each.lm_weight for each in weights], list(map(self.penalty, weights))
        for batch in self._batches(utterances):
            keys, costs = zip(*batch, strict=True)
            lattice = self._search(costs, middle(weights), keeps_others=len(weights) > 1)
            for key, paths in zip(keys, lattice.best_paths(lm_weights, penalties), strict=True):
                yield key, [list(filter(None, self.labels.words_of(path))) for path in paths]

    def timed(self, log_posteriors: Array, weights: Weights) -> list[Span]:
        """The words that `decode` gives, each from its first unit to its last."""
        return next(self.recognise([log_posteriors], weights, times=True)).spans

    def recognise(
        self, utterances: Iterable[Array], weights: Weights, *, times: bool = False, nbest: int = 0
    ) -> Iterator[Recognised]:
        """The words that `decode` gives. With `times` come their confidences."""
        labels = self.labels
        for batch in self._batches(enumerate(utterances)):
            costs = [each for _, each in batch]
            lattice = self._search(costs, weights, keeps_others=times or nbest > 1)
            links, link_costs = lattice.links, self._weighed(lattice, weights)
            paths = lattice.best_paths([weights.lm_weight], [self.penalty(weights)])
            if times:
                # As in Kaldi, a large LM weight stands for a small acoustic scale.
                posteriors = lattice.posteriors(link_costs / max(weights.lm_weight, 1.0))
            others = readings(lattice, link_costs, labels.additions, nbest) if nbest else []
            for number, (path,) in enumerate(paths):
                if times:
                    own = links["utterance"] == number
                    named = named_words(links[own], posteriors[own], labels.texts, labels.first_piece)
                    found = judged(path, self._spans(path), named, costs[number])
                else:
                    found = Recognised(list(filter(None, labels.words_of(path))), [], [], [])
                if nbest:
                    wider = self._wider_readings(costs[number], weights, nbest)
                    best = different(chain([Alternative(found.words, 0.0)], others[number], wider), nbest)
                    found.nbest.extend(sorted(best, key=lambda each: each.cost))
                yield found

    def penalty(self, weights: Weights) -> float:
        """For a word, in the network's nats."""
        return weights.word_insertion_penalty

    def beam(self, weights: Weights) -> float:
        """No path is pruned for trailing by less than the beam in either the network's or the LM's nats."""
        return self._beam / min(weights.lm_weight, 1.0)

    def _spans(self, path: Array) -> list[Span]:
        frames = path[path["input"] > 0]
        is_spoken = ~self._pauses()[(frames["input"] - 1) % self.columns]
        return word_spans(self.labels.words_of(path), self._begin_words(frames), is_spoken)

    def _wider_readings(self, costs: Array, weights: Weights, count: int) -> Iterator[Alternative]:
        lattice = self._search([costs], weights, keeps_others=True, widening=_WIDER)
        yield from readings(lattice, self._weighed(lattice, weights), self.labels.additions, count)[0]

    def _pauses(self) -> Array:
        """For each column, whether it stands between words."""
        phones = map(phone_of, self._tokens[1 : self.columns])
        return np.array([True, *(phone in (WORD_END, SILENCE_NAME) for phone in phones)])

    def _begin_words(self, links: Array) -> Array:
        return np.asarray(links["input"] > self.columns)

    def _weighed(self, lattice: Lattice, weights: Weights) -> Array:
        return weighed(lattice.links, np.float64(weights.lm_weight), np.float64(self.penalty(weights)))

    def _search(
        self, costs: Sequence[Array], weights: Weights, *, keeps_others: bool, widening: float = 1
    ) -> Lattice:
        beam = widening * self.beam(weights)
        limits = Limits(beam, self._max_active, _LATTICE_BEAM * beam if keeps_others or self._rescorer else 0)
        search = BeamSearch(
            self._graph, self.labels.last_word, costs, weights.lm_weight, self.penalty(weights), limits
        )
        try:
            lattice = search.run()
        except IndexError as error:
            raise self._damaged() from error
        self._paths = search.tokens_per_frame()
        if self._rescorer:
            lattice = self._rescorer.rescored(lattice, limits.lattice_beam)
            # Their bonus went with the graph's costs.
            lattice.links["graph"][np.isin(lattice.links["output"], self._favoured.labels)] -= (
                self._favoured.bonus
            )
        return lattice

    def _batches(self, utterances: Iterable[tuple[Key, Array]]) -> Iterator[list[tuple[Key, Array]]]:
        """With the cost of each input label in each frame."""
        most_frames = min(_FRAMES_AT_ONCE, _SCORES_AT_ONCE // len(self._tokens))
        batch, frames = [], 0
        for key, log_posteriors in utterances:
            costs = np.zeros((len(log_posteriors), 1 + len(self._tokens)), np.float32)
            if len(costs):
                check_scores(log_posteriors, self.columns, self._directory)
                costs[:, 1:] = np.tile(
                    -np.maximum(log_posteriors, _LOG_POSTERIOR_FLOOR), self.labels_per_column
                )
            batch.append((key, costs))
            is_full = len(batch) == MOST_UTTERANCES or len(batch) * self._paths >= _PATHS_AT_ONCE
            if (frames := frames + len(costs)) >= most_frames or is_full:
                yield batch
                batch, frames = [], 0
        if batch:
            yield batch

    def _damaged(self) -> DamagedFileError:
        return DamagedFileError(self._directory / GRAPH_FILE, "it is missing, cut short or overwritten")
