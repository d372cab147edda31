"""Estimates from a few utterances, so that a large corpus costs no more than a small one."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from orchestrator.corpus.utterance import Utterance

_Row = TypeVar("_Row")


def sample_of(utterances: Sequence[_Row], most: int) -> Sequence[_Row]:
    return utterances[:: -(-len(utterances) // most) or 1]


def sampled_sum(
    measure: Callable[[Utterance], float], utterances: Sequence[Utterance], most: int = 1000
) -> float:
    sample = sample_of(utterances, most)
    return sum(map(measure, sample)) * len(utterances) / max(len(sample), 1)
