"""A dev set for corpora that come without one."""

import hashlib
import heapq
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import compress
from operator import attrgetter, not_

from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import KorchError

MAX_HELD_OUT_UTTERANCES = 2000
# With fewer, losing a whole voice costs the model more than it tells about it.
MIN_SPEAKERS = 5

_HASH_BYTES = 32
_SPEED_PREFIX = re.compile(r"^sp[0-9]+\.[0-9]+-")


def hold_out(utterances: Sequence[Utterance], fraction: float) -> tuple[list[Utterance], list[Utterance]]:
    """Split into train and dev. Only ids decide, so a corrected transcript moves nothing."""
    if not 0 < fraction < 1:
        raise KorchError(
            f"cannot hold out {fraction:g} of the training data. Give a fraction between 0 and 1."
        )
    wanted = min(max(round(fraction * len(utterances)), 1), MAX_HELD_OUT_UTTERANCES)
    groups = _unperturbed(map(attrgetter("speaker"), utterances))
    sizes = Counter(groups)
    chosen = _choose(sizes, wanted, largest=2 * wanted) if len(sizes) >= MIN_SPEAKERS else set()
    if 2 * sum(sizes[group] for group in chosen) < wanted:
        groups = _unperturbed(map(attrgetter("id"), utterances))
        chosen = _choose(Counter(groups), wanted, largest=len(utterances))
    if not utterances:
        raise KorchError("there is no training data. Give train=, or a recipe whose corpus has some.")
    if not chosen:
        # One utterance can still try a run out. Its WER is flagged, like any on audio that is trained on.
        return list(utterances), list(utterances)
    is_held_out = list(map(chosen.__contains__, groups))
    return list(compress(utterances, map(not_, is_held_out))), list(compress(utterances, is_held_out))


def _unperturbed(names: Iterable[str]) -> list[str]:
    # Copies that Kaldi has already made at other speeds stay on the side of their original.
    return [_SPEED_PREFIX.sub("", name) if "." in name else name for name in names]


def _choose(sizes: Counter[str], wanted: int, largest: int) -> set[str]:
    """Groups in the order of their hashes, until they have `wanted` members. Never all of them."""
    # A heap, since only the first few of a million are needed.
    waiting = [hashlib.sha256(name).digest() + name for name in map(str.encode, sizes)]
    heapq.heapify(waiting)
    chosen: set[str] = set()
    total, most = 0, min(largest, sizes.total() - 1)
    while waiting and total < wanted:
        name = heapq.heappop(waiting)[_HASH_BYTES:].decode()
        if total + sizes[name] <= most:
            chosen.add(name)
            total += sizes[name]
    return chosen
