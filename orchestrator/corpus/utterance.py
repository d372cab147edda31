"""What every reader and every recipe produces."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import filterfalse
from operator import attrgetter
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Utterance:
    id: str
    speaker: str
    words: tuple[str, ...]
    audio: str | None = None
    """A file, or a shell command that ends in `|`, as in `wav.scp`."""
    segment: tuple[float, float] | None = None
    """Start and end within the audio, in seconds. An end of -1 is the end of the audio."""
    features: str | None = None
    """Where ready-made features are, as in `feats.scp`. They are used in place of the audio."""
    channel: int | None = None
    """Counted from 0. Without one, the feature config decides."""
    listed_in: Path | None = field(default=None, compare=False, repr=False)
    """With `line`, where the transcript stands, for messages."""
    line: int | None = field(default=None, compare=False, repr=False)


def spelt_alike(utterances: list[Utterance]) -> list[Utterance]:
    """Ids or speakers that differ only in Unicode form get one spelling. Others keep theirs."""
    for role in ("id", "speaker"):
        name_of, spellings = attrgetter(role), defaultdict(set)
        for name in set(filterfalse(str.isascii, map(name_of, utterances))):
            spellings[unicodedata.normalize("NFC", name)].add(name)
        if common := {name: form for form, names in spellings.items() if len(names) > 1 for name in names}:
            utterances = [
                replace(each, **{role: common[name]}) if (name := name_of(each)) in common else each  # type: ignore[arg-type]
                for each in utterances
            ]
    return utterances


@dataclass(frozen=True)
class Corpus:
    train: list[Utterance]
    dev: list[Utterance] | None = None
    """Without one, training speakers are held out."""
    tests: dict[str, list[Utterance]] = field(default_factory=dict)
    lexicon: Path | None = None
    lm: Path | None = None


def in_reading_order(utterances: Iterable[Utterance]) -> list[Utterance]:
    """The segments of a recording go together and in order, so that it is piped or decoded once."""
    return sorted(utterances, key=lambda each: (each.audio or "", each.segment or (), each.id))
