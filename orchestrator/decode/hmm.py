"""Decoding with a graph that Kaldi made, whose input labels are transition ids."""

import tempfile
from pathlib import Path

import kaldifst
import numpy as np

from orchestrator.corpus.lines import read_lines
from orchestrator.decode.search import Searcher, Weights
from orchestrator.decode.symbols import GRAPH_FILE, TOKENS_FILE, WORDS_FILE, write_symbols
from orchestrator.errors import InputError
from orchestrator.files import atomic_writer
from orchestrator.kaldi.hclg import read_graph
from orchestrator.kaldi.transitions import read_transition_model


def import_graph(source: Path, model_path: Path, directory: Path) -> list[Path]:
    """Write it with labels that name pdfs, as the search reads them."""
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
    graph.arcs["input"] = np.where(graph.arcs["input"] > 0, model.ids.pdf[graph.arcs["input"]] + 1, 0)
    write_symbols(directory / WORDS_FILE, [words[label] for label in labels.tolist()])
    write_symbols(directory / TOKENS_FILE, [str(pdf) for pdf in range(model.num_pdfs)])
    with atomic_writer(directory / GRAPH_FILE) as stream:
        stream.writelines(graph.encode())
    return [directory / name for name in (GRAPH_FILE, WORDS_FILE, TOKENS_FILE)]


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

    def __init__(self, graph_directory: Path, beam: float, max_active: int) -> None:
        super().__init__(graph_directory, beam, max_active)
        self._graphs = {0.0: self._graph}

    def _penalised(self, scores: np.ndarray, weights: Weights) -> tuple[kaldifst.StdConstFst, np.ndarray]:
        # Words can begin on arcs that read no frame, so the penalty cannot go into the scores.
        penalty = weights.word_insertion_penalty
        if penalty not in self._graphs:
            graph = read_graph(self._directory / GRAPH_FILE)
            graph.arcs["cost"][graph.arcs["output"] > 0] += penalty
            with tempfile.NamedTemporaryFile(prefix="korch-") as scratch:
                scratch.writelines(graph.encode())
                scratch.flush()
                self._graphs[penalty] = kaldifst.StdConstFst.read(scratch.name)
        return self._graphs[penalty], scores
