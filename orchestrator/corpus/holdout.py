"""A dev set for corpora that come without one."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence

from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import KorchError

MAX_HELD_OUT_UTTERANCES = 2000
# With fewer, losing a whole voice costs the model more than it tells about it.
MIN_SPEAKERS = 5

_SPEED_PREFIX = re.compile(r"^sp[0-9]+\.[0-9]+-")


def hold_out(utterances: Sequence[Utterance], fraction: float) -> tuple[list[Utterance], list[Utterance]]:
    """Split into train and dev. Only ids decide, so a corrected transcript moves nothing."""
    if not 0 < fraction < 1:
        raise KorchError(
            f"cannot hold out {fraction:g} of the training data. Give a fraction between 0 and 1."
        )
    wanted = min(max(round(fraction * len(utterances)), 1), MAX_HELD_OUT_UTTERANCES)
    groups = [_unperturbed(each.speaker) for each in utterances]
    chosen = _choose(groups, wanted, largest=2 * wanted) if len(set(groups)) >= MIN_SPEAKERS else set()
    if 2 * sum(group in chosen for group in groups) < wanted:
        groups = [_unperturbed(each.id) for each in utterances]
        chosen = _choose(groups, wanted, largest=len(utterances))
    if not chosen:
        raise KorchError(
            "the training data needs two utterances or more for one to be held out. Add data, or give dev=."
        )
    train = [each for each, group in zip(utterances, groups, strict=True) if group not in chosen]
    dev = [each for each, group in zip(utterances, groups, strict=True) if group in chosen]
    return train, dev


def _unperturbed(name: str) -> str:
    # Copies that Kaldi has already made at other speeds stay on the side of their original.
    return _SPEED_PREFIX.sub("", name)


def _choose(groups: list[str], wanted: int, largest: int) -> set[str]:
    """Groups in the order of their hashes, until they have `wanted` members. Never all of them."""
    sizes = Counter(groups)
    chosen: set[str] = set()
    total = 0
    for name in sorted(sizes, key=lambda name: hashlib.sha256(name.encode()).digest()):
        if total >= wanted:
            break
        if total + sizes[name] <= min(largest, len(groups) - 1):
            chosen.add(name)
            total += sizes[name]
    return chosen
