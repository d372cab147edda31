"""Ids, for lists that name only files, and the rule that no id comes twice."""

import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field, fields, replace
from operator import attrgetter, eq

from orchestrator.corpus.problems import Problems
from orchestrator.corpus.text import compose
from orchestrator.corpus.utterance import Utterance, spelt_alike

_SAME_SECONDS = 0.001
_BESIDE_NAMES = attrgetter(*(each.name for each in fields(Utterance)[2:]))


@dataclass
class Listing:
    """The utterances of one set, from any number of lists."""

    named: list[Utterance] = field(default_factory=list)
    named_by_file: list[Utterance] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.named) + len(self.named_by_file)

    def with_unique_ids(self, problems: Problems) -> list[Utterance]:
        """Sorted by id."""
        return _without_duplicates(
            spelt_alike(_told_apart(spelt_alike(self.named_by_file)) + self.named), problems
        )


def as_id(name: str) -> str:
    """Kaldi's lists end an id at a space."""
    return "_".join(name.split())


def id_of_file(path: str) -> str:
    name = path.rpartition("/")[2]
    return as_id(name.rpartition(".")[0] or name)


def _told_apart(utterances: list[Utterance]) -> list[Utterance]:
    """Where files in several folders have one name, the folders become part of the id."""
    counts = Counter(each.id for each in utterances)
    if len(counts) == len(utterances):
        return utterances
    folders = defaultdict(set)
    for each in utterances:
        if counts[each.id] > 1:
            folders[each.id].add((each.audio or "").rpartition("/")[0] or "/")
    shared = {key: len(os.path.commonpath(list(own))) for key, own in folders.items() if len(own) > 1}

    def renamed(each: Utterance) -> Utterance:
        below = (each.audio or "").rpartition("/")[0][shared[each.id] :]
        key = as_id("-".join([*filter(None, below.split("/")), each.id]))
        speaker = key if each.speaker == each.id else each.speaker
        # `replace` takes three times as long.
        return Utterance(key, speaker, *_BESIDE_NAMES(each))

    return [renamed(each) if each.id in shared else each for each in utterances]


def _is_repeat(one: Utterance, other: Utterance) -> bool:
    """lhotse lists a supervision in each cut that it overlaps, with times that are rounded to a sample."""
    times = zip(one.segment or (0, -1), other.segment or (0, -1), strict=True)
    return (
        replace(one, segment=None, words=()) == replace(other, segment=None, words=())
        and list(map(compose, one.words)) == list(map(compose, other.words))
        and all(abs(own - theirs) < _SAME_SECONDS for own, theirs in times)
    )


def _without_duplicates(utterances: list[Utterance], problems: Problems) -> list[Utterance]:
    ordered = sorted(utterances, key=attrgetter("id"))
    ids = list(map(attrgetter("id"), ordered))
    if not any(map(eq, ids, ids[1:])):
        return ordered
    kept: list[Utterance] = []
    for each in ordered:
        if not kept or (first := kept[-1]).id != each.id:
            kept.append(each)
            continue
        if _is_repeat(first, each):
            continue
        place = f"line {first.line}" + (f" of {first.listed_in}" if first.listed_in != each.listed_in else "")
        problem = f"the id {each.id} is also on {place}. Remove or rename one."
        if each.words != first.words and each.audio == first.audio:
            problem = (
                f"the id {each.id} is also on {place}, with the same file and other words. If the rows are "
                "parts of a recording, give each its own start and end, or its own utt_id. Else correct it."
            )
        problems.error("duplicate-id", each.listed_in or each.id, each.line, problem)
    return kept
