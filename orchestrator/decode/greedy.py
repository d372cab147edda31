"""Greedy CTC search: the likeliest unit of each frame, with no language model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from orchestrator.base.files import read_record, write_record
from orchestrator.corpus.text import split_unspaced
from orchestrator.decode.confidence import greedy_confidence
from orchestrator.decode.nbest import Alternative
from orchestrator.decode.recognised import Recognised, Span
from orchestrator.decode.search import Key, Weights, check_scores
from orchestrator.decode.symbols import SPELLINGS_FILE
from orchestrator.units import WORD_END
from orchestrator.units.lexicon import Lexicon

FORMAT_VERSION = 1

UNKNOWN_WORD = "<unk>"


def write_spellings(lexicon: Lexicon, directory: Path, word_counts: Mapping[str, int]) -> list[Path]:
    """Of homophones, only the most frequent can be told. Characters need no list of words."""
    words: dict[str, str] = {}
    if not lexicon.alphabet:
        for word in sorted(lexicon.pronunciations, key=lambda word: (-word_counts.get(word, 0), word)):
            for pronunciation in lexicon.pronunciations[word]:
                words.setdefault(" ".join(pronunciation), word)
    fields = {"units": lexicon.units, "words": words, "unspaced": lexicon.unspaced}
    write_record(directory / SPELLINGS_FILE, FORMAT_VERSION, fields)
    return [directory / SPELLINGS_FILE]


class GreedySearcher:
    def __init__(self, directory: Path) -> None:
        stored = read_record(directory / SPELLINGS_FILE, FORMAT_VERSION)
        self._directory = directory
        self._units: list[str] = stored["units"]
        self._words = {tuple(phones.split()): word for phones, word in stored["words"].items()}
        self._unspaced = bool(stored.get("unspaced"))
        self._longest = max(map(len, self._words), default=0)

    def decode(self, log_posteriors: np.ndarray, weights: Sequence[Weights]) -> list[list[str]]:
        return [[span.text for span in self.timed(log_posteriors, setting)] for setting in weights]

    def decode_all(
        self, utterances: Iterable[tuple[Key, np.ndarray]], weights: Sequence[Weights]
    ) -> Iterator[tuple[Key, list[list[str]]]]:
        return ((key, self.decode(log_posteriors, weights)) for key, log_posteriors in utterances)

    def recognise(
        self, utterances: Iterable[np.ndarray], weights: Weights, *, times: bool = False, nbest: int = 0
    ) -> Iterator[Recognised]:
        """It knows of one reading."""
        for log_posteriors in utterances:
            spans = self.timed(log_posteriors, weights)
            words = [span.text for span in spans]
            # Phones that make no word are surely not the word <unk>.
            sure = [
                0.0 if self._words and text == UNKNOWN_WORD else greedy_confidence(log_posteriors[first:end])
                for text, first, end in spans
            ]
            yield Recognised(words, spans, sure, [Alternative(words, 0.0)][:nbest])

    def timed(self, log_posteriors: np.ndarray, weights: Weights) -> list[Span]:
        """The weights play no part."""
        if len(log_posteriors) == 0:
            return []
        check_scores(log_posteriors, len(self._units) + 1, self._directory)
        units, end = [], 0
        for column, run in groupby(log_posteriors.argmax(1).tolist()):
            first, end = end, end + len(list(run))
            if column:
                units.append(Span(self._units[column - 1], first, end))
        return self._look_up(units) if self._words else _spell(units, self._unspaced)

    def _look_up(self, phones: list[Span]) -> list[Span]:
        """The cut into words that leaves the fewest phones over, and then has the fewest words."""
        names = tuple(phone.text for phone in phones)
        # For each number of phones: the cost so far, where the last step began, and its word.
        best: list[tuple[tuple[int, int], int, str | None]] = [((0, 0), 0, None)]
        for end in range(1, len(names) + 1):
            over, words = best[end - 1][0]
            best.append(((over + 1, words), end - 1, None))
            for start in range(max(end - self._longest, 0), end):
                over, words = best[start][0]
                if (word := self._words.get(names[start:end])) and (over, words + 1) < best[end][0]:
                    best[end] = (over, words + 1), start, word
        spans: list[Span] = []
        end, unknown_follows = len(names), False
        while end:
            _, start, word = best[end]
            if word is None and unknown_follows:
                spans.append(Span(UNKNOWN_WORD, phones[start].first, spans.pop().end))
            else:
                spans.append(Span(word or UNKNOWN_WORD, phones[start].first, phones[end - 1].end))
            end, unknown_follows = start, word is None
        return spans[::-1]


def _spell(characters: list[Span], unspaced: bool) -> list[Span]:
    # A marker or a subword is one unit of several letters.
    spelt = (each._replace(text=letter) for each in characters for letter in each.text.replace(WORD_END, " "))
    words = []
    for is_gap, run in groupby(spelt, lambda each: each.text == " "):
        letters = [] if is_gap else list(run)
        text, start = "".join(each.text for each in letters), 0
        for word in split_unspaced(text) if unspaced else text.split():
            words.append(Span(word, letters[start].first, letters[start + len(word) - 1].end))
            start += len(word)
    return words
