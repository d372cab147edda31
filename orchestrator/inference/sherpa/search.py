"""korch's search as a graph, tokens and scores from which sherpa-onnx's decoder prints words.

That decoder prints the tokens of a path's input labels, and not its output labels. So words become input
labels, which need frames to be read in: some text frames stand before and after each of the network's. An arc
with a word leads into a chain that reads one piece of the word in each of them. All other paths wait, on a
loop of blanks. The network's own columns get a token that prints nothing.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.base.files import read_record
from orchestrator.base.tensors import Array
from orchestrator.corpus.text import join_unspaced
from orchestrator.decode import greedy
from orchestrator.decode.search import Searcher, Weights
from orchestrator.decode.searchers import Search
from orchestrator.decode.symbols import GRAPH_FILE, SPELLINGS_FILE
from orchestrator.errors import KorchError
from orchestrator.kaldi.hclg import Graph, map_graph
from orchestrator.units import WORD_END

# sherpa-onnx has no setting for it, so all costs are scaled until it is korch's beam.
_BEAM = 16.0
_BLANK = 1
# A token cannot be empty, but sherpa-onnx drops from a text what is not UTF-8.
_SILENT = b"\xff"
_SPACE = "▁"
# sherpa-onnx drops the first token of each of these names.
_DROPPED = (b"SIL", b"</s>")
# sherpa-onnx gives no text unless a path ends in a final state, where korch takes the best unfinished one.
_UNFINISHED_COST = 1e4
_SCORE_FLOOR = -1e4
# So that a unit's second frame continues it.
_GREEDY_UNIT_COST = 1e-4
_MOST_TEXT_FRAMES = 5
# A frame takes as long to search as so many scores take to fill.
_FRAME_COST = 10_000


class _Source(NamedTuple):
    """A path costs its arcs, and `penalties` for their outputs, less `acoustic_scale` times its scores."""

    graph: Graph
    columns: int
    texts: list[str]
    """By output label, with their spaces."""
    penalties: Array
    acoustic_scale: float
    beam: float


class SherpaSearch:
    """Input labels are blank, then the network's columns, then the pieces of the words."""

    def __init__(self, directory: Path, search: Search, weights: Weights, name: Path) -> None:
        source = _greedy(directory, name) if search.kind == "greedy" else _beam(directory, search, weights)
        self._source, self._scale = source, _BEAM / source.beam
        # More frames make the search longer, and leave fewer different pieces to give a score.
        fewest = 1 + any(map(_ends_in_space, source.texts))
        self._pieces, self._labels = min(
            (_pieces(source, frames) for frames in range(fewest, _MOST_TEXT_FRAMES + 1)),
            key=lambda way: (len(way[0]) + _FRAME_COST) * (way[1].shape[1] + 1),
        )

    def scores(self) -> nn.Module:
        scale = self._scale * self._source.acoustic_scale
        return _WithTextFrames(self._source.columns, len(self._pieces), self._labels.shape[1], scale)

    def tokens(self) -> Iterator[bytes]:
        """The lines of tokens.txt."""
        tokens = [b"<blk>", *[_SILENT] * self._source.columns, *map(_token, self._pieces)]
        for number, token in (*enumerate(_DROPPED, len(tokens)), *enumerate(tokens)):
            yield b"%s %d\n" % (token, number)

    def graph(self) -> Graph:
        source, frames = self._source, self._labels.shape[1]
        states, arcs = source.graph.states, source.graph.arcs.copy()
        arcs["input"] = np.where(arcs["input"] > 0, (arcs["input"] - 1) % source.columns + _BLANK + 1, 0)
        arcs["cost"] = (arcs["cost"] + source.penalties[arcs["output"]]) * self._scale

        prints = (self._labels != _BLANK).any(1)[arcs["output"]]
        keys = arcs["output"][prints].astype(np.int64) * len(states) + arcs["target"][prints]
        keys, chain_numbers = np.unique(keys, return_inverse=True)
        arcs["target"][prints], arcs["output"] = len(states) + frames * chain_numbers, 0
        chains = np.zeros((len(keys), frames), arcs.dtype)
        chains["input"] = self._labels[keys // len(states)]
        chains["target"] = len(states) + 1 + np.arange(chains.size).reshape(chains.shape)
        chains["target"][:, -1] = keys % len(states)

        loops = np.zeros(len(states), arcs.dtype)
        loops["input"], loops["target"] = _BLANK, np.arange(len(states))
        arcs = np.insert(arcs, states["arcs"].cumsum(dtype=int), loops)
        finals = np.minimum(states["final"] * self._scale, _UNFINISHED_COST)
        return Graph.of(
            source.graph.start,
            np.concatenate([finals, np.full(chains.size, np.inf)]),
            np.concatenate([states["arcs"] + 1, np.ones(chains.size, np.uint32)]),
            np.concatenate([arcs, chains.ravel()]),
        )


class _WithTextFrames(nn.Module):
    """From the network's scores [frame, column] to [1, frame or text frame, input label - 1]."""

    def __init__(self, columns: int, pieces: int, text_frames: int, scale: float) -> None:
        super().__init__()
        self.scale = scale
        self.text = nn.Buffer(torch.tensor([0, *[-math.inf] * columns]).repeat(text_frames, 1))
        # A piece has the score of blank. It is copied last, since there may be thousands.
        self.order = nn.Buffer(functional.pad(torch.arange(1 + columns), (0, pieces)))

    def forward(self, scores: Tensor) -> Tensor:
        own = functional.pad(scores.clamp(min=_SCORE_FLOOR) * self.scale, (1, 0), value=-math.inf)
        followed = torch.cat([own[:, None], self.text.expand(own.shape[0], -1, -1)], 1)
        return torch.cat([self.text, followed.flatten(0, 1)])[None].index_select(2, self.order)


def _beam(directory: Path, search: Search, weights: Weights) -> _Source:
    """On the graph's scale."""
    searcher = search.open(directory)
    assert isinstance(searcher, Searcher)
    texts, beginnings = ["", *searcher.labels.texts[1:]], slice(1, searcher.labels.last_word + 1)
    texts[beginnings] = [
        join_unspaced(["a", text])[1:] if search.unspaced else f" {text}" for text in texts[beginnings]
    ]
    penalties = np.zeros(len(texts), np.float32)
    penalties[beginnings] = searcher.penalty(weights) / weights.lm_weight
    graph = map_graph(directory / GRAPH_FILE)
    return _Source(graph, searcher.columns, texts, penalties, 1 / weights.lm_weight, searcher.beam(weights))


def _greedy(directory: Path, name: Path) -> _Source:
    """A state for each column, which is that of the last frame. Units begin from the blank's."""
    stored = read_record(directory / SPELLINGS_FILE, greedy.FORMAT_VERSION)
    if stored["words"]:
        raise KorchError(
            f"{name} has search=greedy, and sherpa-onnx cannot look words up by their phones. "
            "Run the experiment with search=beam, which trains nothing again, and export that."
        )
    texts = ["", *(unit.replace(WORD_END, " ") for unit in stored["units"])]
    columns = len(texts)
    arcs = [(column + 1, column, 0, column) for column in range(columns)]
    arcs += [arc for column in range(1, columns) for arc in ((0, 0, 0, 0), (column + 1, 0, 0, column))]
    graph = Graph.of(0, np.zeros(columns), np.array([columns, *[2] * (columns - 1)]), arcs)
    return _Source(graph, columns, texts, _GREEDY_UNIT_COST * (np.arange(columns) > 0), 1.0, _BEAM)


def _pieces(source: _Source, frames: int) -> tuple[list[str], Array]:
    """The different pieces of the texts, and their labels [output label, text frame]."""
    # sherpa-onnx prints a repeated label once, so neighbouring frames share none.
    labels: dict[tuple[int, str], int] = {}
    first = _BLANK + source.columns + 1
    rows = [
        [
            labels.setdefault((frame % 2, piece), first + len(labels)) if piece else _BLANK
            for frame, piece in enumerate(_cut(text, frames))
        ]
        for text in source.texts
    ]
    return [piece for _, piece in labels], np.array(rows, np.int32)


def _cut(text: str, count: int) -> Sequence[str]:
    """A token can have a space only at its start."""
    if _ends_in_space(text):
        return [*_cut(text[:-1], count - 1), " "]
    return [text[len(text) * k // count : len(text) * (k + 1) // count] for k in range(count)]


def _ends_in_space(text: str) -> bool:
    return text[1:].endswith(" ")


def _token(piece: str) -> bytes:
    return _SILENT * piece.startswith(_SPACE) + piece.replace(" ", _SPACE).encode()
