"""From the network's scores to words, by a search through the decoding graph."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from itertools import chain, compress, pairwise
from pathlib import Path
from statistics import median_low
from typing import NamedTuple, TypeVar

import numpy as np

from orchestrator.base.tensors import Array
from orchestrator.decode.beam import MOST_UTTERANCES, BeamSearch, Limits
from orchestrator.decode.confidence import Named, confidence, named_words, word_posteriors
from orchestrator.decode.favoured import Favoured
from orchestrator.decode.lattice import Lattice, weighed
from orchestrator.decode.nbest import Alternative, cheapest_readings, different
from orchestrator.decode.rescoring import Rescorer
from orchestrator.decode.symbols import (
    GRAPH_FILE,
    PIECES_FILE,
    RESCORING_FILE,
    TOKENS_FILE,
    WORDS_FILE,
    phone_of,
    read_symbols,
)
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


class Span(NamedTuple):
    """A word or a unit, from its first output frame to the one after its last."""

    text: str
    first: int
    end: int


class Recognised(NamedTuple):
    """All but the words are empty unless they were asked for."""

    words: list[str]
    spans: list[Span]
    confidences: list[float]
    nbest: list[Alternative]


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
        self._words = read_symbols(graph_directory / WORDS_FILE)
        pieces = graph_directory / PIECES_FILE
        units = [unit.removesuffix(WORD_END) for unit in read_symbols(pieces)[1:]] if pieces.exists() else []
        self._favoured = Favoured.read(graph_directory)
        self._texts = [*self._words, *self._favoured.added, *units, *units, ""]
        self._first_piece = len(self._words) + len(self._favoured.added)
        self._last_word = self._first_piece + len(units) - 1
        self._tokens = read_symbols(graph_directory / TOKENS_FILE)[1:]
        self._columns = len(self._tokens) // self.labels_per_column
        try:
            self._graph, self._stored_places = map_graph(graph_directory / GRAPH_FILE).sorted()
        except (FileNotFoundError, InputError):
            raise self._damaged() from None
        # In a frame of an utterance, as last seen. It changes the speed, and no result.
        self._paths: float = min(max_active, len(self._graph.states))
        tables = graph_directory / RESCORING_FILE
        self._rescorer = Rescorer(tables, self._words) if tables.exists() else None

    def decode(self, log_posteriors: Array, weights: Sequence[Weights]) -> list[list[str]]:
        """The best words under each setting, from `log_posteriors` of shape [frames, units + 1]."""
        return next(self.decode_all([(None, log_posteriors)], weights))[1]

    def decode_all(
        self, utterances: Iterable[tuple[Key, Array]], weights: Sequence[Weights]
    ) -> Iterator[tuple[Key, list[list[str]]]]:
        """As `decode`, and faster than one by one. One search serves all settings."""
        lm_weights, penalties = [each.lm_weight for each in weights], list(map(self._penalty, weights))
        for batch in self._batches(utterances):
            keys, costs = zip(*batch, strict=True)
            lattice = self._search(costs, middle(weights), keeps_others=len(weights) > 1)
            for key, paths in zip(keys, lattice.best_paths(lm_weights, penalties), strict=True):
                yield key, [list(filter(None, self._words_of(path))) for path in paths]

    def timed(self, log_posteriors: Array, weights: Weights) -> list[Span]:
        """The words that `decode` gives, each from its first unit to its last."""
        return next(self.recognise([log_posteriors], weights, times=True)).spans

    def recognise(
        self, utterances: Iterable[Array], weights: Weights, *, times: bool = False, nbest: int = 0
    ) -> Iterator[Recognised]:
        """The words that `decode` gives. With `times` come their confidences."""
        for batch in self._batches(enumerate(utterances)):
            costs = [each for _, each in batch]
            lattice = self._search(costs, weights, keeps_others=times or nbest > 1)
            links, link_costs = lattice.links, self._weighed(lattice, weights)
            paths = lattice.best_paths([weights.lm_weight], [self._penalty(weights)])
            if times:
                # As in Kaldi, a large LM weight stands for a small acoustic scale.
                posteriors = lattice.posteriors(link_costs / max(weights.lm_weight, 1.0))
            others = self._readings(lattice, weights, nbest)
            for number, (path,) in enumerate(paths):
                found = Recognised(list(filter(None, self._words_of(path))), [], [], [])
                if times:
                    own = links["utterance"] == number
                    named = named_words(links[own], posteriors[own], self._texts, self._first_piece)
                    found = Recognised(found.words, *self._judged(path, named, costs[number]), [])
                if nbest:
                    readings = chain([Alternative(found.words, 0.0)], others[number])
                    wider = self._wider_readings(costs[number], weights, nbest)
                    best = different(chain(readings, wider), nbest)
                    found.nbest.extend(sorted(best, key=lambda each: each.cost))
                yield found

    def _judged(self, path: Array, named: Iterable[Named], costs: Array) -> tuple[list[Span], list[float]]:
        words, frames = self._words_of(path), path[path["input"] > 0]
        spoken = ~self._pauses()[(frames["input"] - 1) % self._columns]
        # A path that stops short of a sentence's end can have named a word that it has not begun.
        starts = [*np.flatnonzero(self._begin_words(frames)).tolist(), *[len(frames)] * (len(words) + 1)]
        spans = [
            Span(word, first, first + int(np.flatnonzero(spoken[first:following]).max(initial=-1)) + 1)
            for word, (first, following) in zip(words, pairwise(starts), strict=False)
        ]
        posteriors = word_posteriors(words, path["frame"][path["is_word"]].tolist(), named)
        misfits = frames["acoustic"] - costs[: len(frames), 1:].min(1)
        confidences = [
            confidence(posterior, misfits[span.first : span.end])
            for span, posterior in zip(spans, posteriors, strict=True)
        ]
        return list(compress(spans, words)), list(compress(confidences, words))

    def _readings(self, lattice: Lattice, weights: Weights, count: int) -> list[Iterable[Alternative]]:
        """Of each utterance."""
        if count < 2:
            return [()] * lattice.utterances
        links, detours = lattice.links, lattice.detours(self._weighed(lattice, weights))
        masks = ((links["utterance"] == number) & (detours < np.inf) for number in range(lattice.utterances))
        return [
            cheapest_readings(number, links[own], detours[own], self._additions, count)
            for number, own in enumerate(masks)
        ]

    def _wider_readings(self, costs: Array, weights: Weights, count: int) -> Iterator[Alternative]:
        lattice = self._search([costs], weights, keeps_others=True, widening=_WIDER)
        yield from self._readings(lattice, weights, count)[0]

    @cached_property
    def _additions(self) -> list[str]:
        """What each output label adds to a sentence."""
        return [
            "",
            *(" " * (label <= self._last_word) + text for label, text in enumerate(self._texts) if label),
        ]

    def _words_of(self, path: Array) -> list[str]:
        """A word is empty if the search has spelt nothing but its end."""
        words: list[str] = []
        for label in path["output"][path["output"] > 0].tolist():
            if label <= self._last_word:
                words.append(self._texts[label])
            elif self._texts[label]:
                words[-1] += self._texts[label]
        return words

    def _pauses(self) -> Array:
        """For each column, whether it stands between words."""
        phones = map(phone_of, self._tokens[1 : self._columns])
        return np.array([True, *(phone in (WORD_END, SILENCE_NAME) for phone in phones)])

    def _begin_words(self, links: Array) -> Array:
        return np.asarray(links["input"] > self._columns)

    def _penalty(self, weights: Weights) -> float:
        """In the network's nats."""
        return weights.word_insertion_penalty

    def _weighed(self, lattice: Lattice, weights: Weights) -> Array:
        return weighed(lattice.links, np.float64(weights.lm_weight), np.float64(self._penalty(weights)))

    def _search(
        self, costs: Sequence[Array], weights: Weights, *, keeps_others: bool, widening: float = 1
    ) -> Lattice:
        # No path is pruned for trailing by less than the beam in either the network's or the LM's nats.
        beam = widening * self._beam / min(weights.lm_weight, 1.0)
        limits = Limits(beam, self._max_active, _LATTICE_BEAM * beam if keeps_others or self._rescorer else 0)
        search = BeamSearch(
            self._graph, self._last_word, costs, weights.lm_weight, self._penalty(weights), limits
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
                check_scores(log_posteriors, self._columns, self._directory)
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
