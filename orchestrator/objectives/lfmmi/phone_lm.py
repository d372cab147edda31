"""The phone n-gram of the training text, over all the ways to say each transcript."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from orchestrator.units.lexicon import Lexicon

SILENCE = 0
"""Phone k is `lexicon.units[k - 1]`."""
EDGE = -1
"""What comes before a sentence's first phone, and after its last."""

Phones = tuple[int, ...]
Choice = tuple[tuple[Phones, float], ...]
"""The ways to say one part of a transcript, each with its share."""

# As in Kaldi's flat-start recipes.
_PAUSE_AT_EDGE: Choice = ((SILENCE,), 0.8), ((), 0.2)
_PAUSE_BETWEEN_WORDS: Choice = ((SILENCE,), 0.2), ((), 0.8)
# As in chain-est-phone-lm, no shorter history is ever pruned, and nothing is smoothed: both keep arcs few.
_UNPRUNED_HISTORY = 2
# Only held-out text can have an n-gram that the training text lacks.
_UNSEEN_LOG_PROBABILITY = math.log(1e-4)


def word_choices(lexicon: Lexicon) -> dict[str, Choice]:
    phones = {name: phone for phone, name in enumerate(lexicon.units, 1)}
    return {
        word: tuple((tuple(phones[name] for name in way), 1 / len(ways)) for way in ways)
        for word, ways in lexicon.pronunciations.items()
    }


def with_pauses(words: Sequence[Choice]) -> Iterator[Choice]:
    if not words:
        yield (((SILENCE,), 1.0),)
        return
    for place, word in enumerate(words):
        yield _PAUSE_BETWEEN_WORDS if place else _PAUSE_AT_EDGE
        yield word
    yield _PAUSE_AT_EDGE


@dataclass(frozen=True)
class PhoneLm:
    order: int
    counts: Mapping[Phones, Mapping[int, float]]
    """By history, the expected count of each phone that follows it."""

    @classmethod
    def estimate(
        cls, choices: Mapping[str, Choice], text: Iterable[Sequence[str]], order: int, extra_states: int = 0
    ) -> Self:
        """Of the histories of three phones, the `extra_states` most frequent are kept."""
        sentences = ([choices[word] for word in words] for words in text if choices.keys() >= set(words))
        counts = _count(sentences, order - 1)
        long = [history for history in counts if len(history) > _UNPRUNED_HISTORY]
        long.sort(key=lambda history: (-sum(counts[history].values()), history))
        for history in long[extra_states:]:
            for phone, count in counts.pop(history).items():
                counts[history[-_UNPRUNED_HISTORY:]][phone] += count
        return cls(order, {history: dict(counts[history]) for history in counts})

    def after(self, history: Phones, phone: int) -> Phones:
        longest = (*history, phone)[1 - self.order :]
        return longest if longest in self.counts else longest[-_UNPRUNED_HISTORY:]

    def log_probability(self, history: Phones, phone: int) -> float:
        followers = self.counts.get(history, {})
        if phone not in followers:
            return _UNSEEN_LOG_PROBABILITY
        return math.log(followers[phone] / sum(followers.values()))


def _count(sentences: Iterable[Sequence[Choice]], context: int) -> dict[Phones, dict[int, float]]:
    # Whole words are counted first, so that each is spelled out once for each history, not for each use.
    said: dict[tuple[Phones, Phones], float] = defaultdict(float)
    for words, times in Counter(map(tuple, sentences)).items():
        shares: dict[Phones, float] = {(EDGE,): times}
        for choice in (*with_pauses(words), (((EDGE,), 1.0),)):
            before, shares = shares, defaultdict(float)
            for history, share in before.items():
                for phones, part in choice:
                    said[history, phones] += share * part
                    shares[(history + phones)[-context:]] += share * part
    counts: dict[Phones, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for (first, phones), count in said.items():
        for place, phone in enumerate(phones):
            counts[(first + phones[:place])[-context:]][phone] += count
    return counts
