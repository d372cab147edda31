"""Decoding with a graph that Kaldi made, whose input labels are transition ids."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from orchestrator.base.files import atomic_writer
from orchestrator.base.tensors import read_tensors, write_tensors
from orchestrator.corpus.lines import read_lines
from orchestrator.corpus.table import read_table
from orchestrator.decode.search import Searcher, Weights
from orchestrator.decode.symbols import GRAPH_FILE, TOKENS_FILE, WORDS_FILE, write_symbols
from orchestrator.errors import InputError, KorchError
from orchestrator.kaldi.hclg import read_graph
from orchestrator.kaldi.transitions import TransitionModel, read_transition_model

FORMAT_VERSION = 1

_BOUNDARIES_FILE = "boundaries.safetensors"


def import_graph(source: Path, model_path: Path, directory: Path, lang: Path | None = None) -> list[Path]:
    """Write it with labels that name pdfs, as the search reads them. Word times need `lang`."""
    graph, model = read_graph(source / "HCLG.fst"), read_transition_model(model_path)
    if not graph.fits(model):
        problem = f"it was made for another tree than that of {model_path}. Make it with utils/mkgraph.sh"
        raise InputError(source / "HCLG.fst", None, f"{problem} from {model_path.parent}.")
    words = _read_words(source / "words.txt")
    labels = np.unique(graph.arcs["output"])
    if missing := [label for label in labels.tolist() if label and label not in words]:
        raise InputError(
            source / "words.txt", None, f"it lacks the graph's word {missing[0]}. Give the graph's own."
        )
    # Only the words that occur are kept, so gaps in the numbering do no harm.
    labels = labels[labels > 0]
    graph.arcs["output"] = np.searchsorted(labels, graph.arcs["output"], side="right")
    ids = graph.arcs["input"].copy()
    graph.arcs["input"] = np.where(ids > 0, model.ids.pdf[ids] + 1, 0)
    graph, places = replace(graph, is_sorted=False).sorted()
    listing = lang and lang / "phones/word_boundary.int"
    written = _write_boundaries(ids[places], model, listing, directory) if listing else []
    write_symbols(directory / WORDS_FILE, [words[label] for label in labels.tolist()])
    write_symbols(directory / TOKENS_FILE, [str(pdf) for pdf in range(model.num_pdfs)])
    with atomic_writer(directory / GRAPH_FILE) as stream:
        stream.writelines(graph.encode())
    return [*written, *(directory / name for name in (GRAPH_FILE, WORDS_FILE, TOKENS_FILE))]


def _write_boundaries(ids: np.ndarray, model: TransitionModel, listing: Path, directory: Path) -> list[Path]:
    """Which arcs begin a word, by their transition `ids`. A phone's positions share their pdfs."""
    if not listing.exists():
        return []
    places = read_table(listing, str)

    def phones_at(*wanted: str) -> np.ndarray:
        phones = [int(phone) for phone, place in places.items() if place in wanted and phone.isdecimal()]
        return np.isin(model.ids.phone, phones)

    begins_word = phones_at("begin", "singleton") & (model.ids.source == 0) & (model.ids.target != 0)
    tensors = {
        "word_starts": np.packbits(begins_word[ids]),
        "pauses": np.isin(np.arange(model.num_pdfs), model.ids.pdf[phones_at("nonword")]),
    }
    write_tensors(directory / _BOUNDARIES_FILE, FORMAT_VERSION, tensors, {})
    return [directory / _BOUNDARIES_FILE]


def _read_words(path: Path) -> dict[int, str]:
    words = {}
    for number, line in read_lines(path):
        word, *rest = line.split()
        if len(rest) != 1 or not rest[0].isdecimal():
            raise InputError(path, number, "expected a word and its number. Give the graph's own words.txt.")
        words[int(rest[0])] = word
    return words


class HmmSearcher(Searcher):
    """As in Kaldi, the word penalty is a cost of the graph, so the LM weight multiplies it too."""

    labels_per_column = 1

    def penalty(self, weights: Weights) -> float:
        return weights.lm_weight * weights.word_insertion_penalty

    def _begin_words(self, links: np.ndarray) -> np.ndarray:
        places = links["arc"] if self._stored_places is None else self._stored_places[links["arc"]]
        return np.asarray((self._boundaries["word_starts"][places // 8] & (128 >> places % 8)) > 0)

    def _pauses(self) -> np.ndarray:
        return self._boundaries["pauses"]

    @cached_property
    def _boundaries(self) -> dict[str, np.ndarray]:
        if not (self._directory / _BOUNDARIES_FILE).exists():
            raise KorchError(
                f"{self._directory} cannot give word times, as its lang directory had no "
                "phones/word_boundary.int. Train with position-dependent phones, or do without times."
            )
        return read_tensors(self._directory / _BOUNDARIES_FILE, FORMAT_VERSION).tensors
