"""A language model that is too large for the graph. It takes the place of the graph's own in the lattices."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from orchestrator.base.console import say
from orchestrator.base.tensors import Array, map_tensors, write_tensors
from orchestrator.corpus.arpa import SENTENCE_END, SENTENCE_START
from orchestrator.decode.beam import fan_out, joined
from orchestrator.decode.lattice import SENTENCE_END_LABEL, Lattice
from orchestrator.decode.ngram_model import NONE, Level, NgramModel
from orchestrator.decode.symbols import RESCORING_FILE

FORMAT_VERSION = 1

_MOST_HISTORIES = 16
# So much of the graph's costs stays, to settle the ties of homophones.
_GRAPH_SHARE = 1e-4


def split_model(lm: Path, names: Mapping[str, str], size: int, pruned: Path, directory: Path) -> Path:
    """Writes `size` of its n-grams to `pruned`, and the tables of them all. `names` renames its words."""
    model, path = NgramModel.read(lm, names), directory / RESCORING_FILE
    say(f"the language model is pruned to graph_size={size} for the graph, and rescores what that finds")
    model.pruned(size).write(pruned)
    tensors = {
        f"{name}.{number}": column
        for number, level in enumerate(model.levels)
        for name, column in level._asdict().items()
    }
    write_tensors(path, FORMAT_VERSION, tensors, {"order": model.order, "words": list(model.words)})
    return path


class Rescorer:
    def __init__(self, path: Path, words: list[str]) -> None:
        """`words` are the graph's, by label."""
        tensors, fields = map_tensors(path, FORMAT_VERSION)
        levels = [Level(*(tensors[f"{name}.{k}"] for name in Level._fields)) for k in range(fields["order"])]
        self._model = NgramModel(fields["words"], levels)
        (self._start,) = self._model.numbers([SENTENCE_START])
        # The last but one stands for every piece, and the last is at `SENTENCE_END_LABEL`.
        self._first_piece, self._numbers = len(words), self._model.numbers([*words, None, SENTENCE_END])

    def rescored(self, lattice: Lattice, beam: float) -> Lattice:
        """`beam` is that of the lattice."""
        if not len(lattice.links):
            return lattice
        lattice, ngrams = self._with_histories(lattice, beam)
        links = lattice.links.copy()
        is_piece = links["output"] >= self._first_piece
        links["graph"][~is_piece] *= _GRAPH_SHARE
        scored = links["is_word"] | (links["output"] == SENTENCE_END_LABEL)
        # A new word keeps its cost, and pays what <s> would for backing off to the unigrams.
        ngrams[is_piece, -1] = self._start
        scores = self._model.log10_probabilities(ngrams[scored])
        scores[is_piece[scored]] -= self._model.levels[0].log10_probabilities[self._start]
        links["graph"][scored] -= math.log(10) * scores
        return Lattice(lattice.utterances, lattice.nodes, links)

    def _with_histories(self, lattice: Lattice, beam: float) -> tuple[Lattice, Array]:
        """Each node gets a copy for each history that leads to it. Also gives each link's history and word.

        Only the histories that the graph's own costs rank highest go on.
        """
        count, reach = lattice.utterances, self._model.order - 1
        firsts, copies = np.arange(lattice.nodes), np.zeros(lattice.nodes, int)
        copies[:count] = 1
        # The system hands out only the pages that get used.
        histories = np.empty((lattice.nodes * _MOST_HISTORIES, reach), np.int32)
        behind = np.zeros(len(histories))
        histories[:count] = [*[NONE] * reach, self._start][1:]
        made, layers, ngrams = count, [], []
        for layer in lattice.layers():
            rows, sources = fan_out(firsts[layer["source"]], copies[layer["source"]])
            trailing = behind[sources] + layer["trailing"][rows]
            near = np.flatnonzero(trailing <= beam)
            links, sources, trailing = layer.take(rows[near]), sources[near], trailing[near]
            links["source"] = sources
            words = self._numbers[np.minimum(links["output"], self._first_piece)]
            ngram = np.column_stack([histories[sources], words])
            if layer["output"][0] != SENTENCE_END_LABEL:
                after = np.where(links["is_word"][:, None], ngram[:, 1:], ngram[:, :-1])
                leaders, ranks, groups = _ranked(links["target"], after, trailing)
                nodes, best = links["target"][leaders], trailing[leaders]
                new = slice(made, made + len(leaders))
                histories[new], behind[new] = after[leaders], best - best[np.arange(len(best)) - ranks]
                firsts[nodes] = np.arange(new.start, new.stop) - ranks
                np.add.at(copies, nodes, 1)
                links["target"], made = made + groups, new.stop
                links, ngram = links.compress(groups >= 0), ngram[groups >= 0]
            layers.append(links)
            ngrams.append(ngram)
        links = joined(layers).copy()
        links["target"][links["output"] == SENTENCE_END_LABEL] += made + count - lattice.nodes
        return Lattice(count, made + count, links), np.concatenate(ngrams)


def _ranked(nodes: Array, histories: Array, trailing: Array) -> tuple[Array, Array, Array]:
    """Groups the links that bring one history to one node, in the order of the nodes and then the best first.

    Gives each group's best link and its rank at its node, and each link's group, or -1 if that ranks too low.
    """
    keys = np.column_stack([histories, nodes])
    order = np.lexsort((trailing, *keys.T))
    is_new = np.ones(len(order), bool)
    is_new[1:] = (keys[order[1:]] != keys[order[:-1]]).any(1)
    leaders = order[is_new]
    by_rank = np.lexsort((trailing[leaders], nodes[leaders]))
    leaders = leaders[by_rank]
    ranks = np.arange(len(leaders)) - nodes[leaders].searchsorted(nodes[leaders])
    stays = ranks < _MOST_HISTORIES
    numbers, groups = np.full(len(leaders), -1), np.empty(len(order), int)
    numbers[by_rank[stays]] = np.arange(np.count_nonzero(stays))
    groups[order] = numbers[is_new.cumsum() - 1]
    return leaders[stays], ranks[stays], groups
