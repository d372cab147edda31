"""The kinds of search, and which one an experiment uses."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from orchestrator.decode.greedy import GreedySearcher
from orchestrator.decode.hmm import HmmSearcher
from orchestrator.decode.search import Searcher
from orchestrator.options import Options
from orchestrator.registry import OBJECTIVES

AnySearcher = Searcher | GreedySearcher


@dataclass(frozen=True)
class Search:
    kind: Literal["beam", "greedy", "hmm"]
    beam: float
    max_active: int
    unspaced: bool = False
    """Whether its words are written with no spaces between, as in Chinese."""

    @classmethod
    def of(cls, options: Options) -> Self:
        return cls(OBJECTIVES[options.objective].search(options), options.beam, options.max_active)

    def open(self, graph_directory: Path) -> AnySearcher:
        if self.kind == "greedy":
            return GreedySearcher(graph_directory)
        return (HmmSearcher if self.kind == "hmm" else Searcher)(graph_directory, self.beam, self.max_active)
