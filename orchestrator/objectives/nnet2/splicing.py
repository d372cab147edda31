"""Kaldi's `--splice-indexes`, and which frames each layer of such a network has to compute."""

import re
from collections.abc import Sequence

_LAYER = re.compile(r"layer([0-9]{1,3})/(-?[0-9]{1,3}(?::-?[0-9]{1,3})*)")


def parse_splice_indexes(text: str) -> dict[int, list[int]]:
    """The offsets that are spliced at the input of each hidden layer. Raises ValueError."""
    layers: dict[int, list[int]] = {}
    for word in text.split():
        if (match := _LAYER.fullmatch(word)) is None:
            raise ValueError(f"{word!r} should look like layer1/-1:2")
        offsets = [int(offset) for offset in match[2].split(":")]
        if offsets != sorted(set(offsets)) or not offsets[0] <= 0 <= offsets[-1]:
            raise ValueError(f"the offsets of {word!r} should rise, from 0 or less to 0 or more")
        if layers.setdefault(int(match[1]), offsets) is not offsets:
            raise ValueError(f"layer{match[1]} should be given once")
    if 0 not in layers:
        raise ValueError("it should begin with layer0, such as layer0/-2:-1:0:1:2")
    return layers


def needed_times(splices: Sequence[Sequence[int]], outputs: int, stride: int = 1) -> list[list[int]]:
    """The times that each splice reads, and last those of the outputs, which count from 0."""
    times = [list(range(0, outputs * stride, stride))]
    for offsets in reversed(splices):
        times.insert(0, sorted({time + offset for time in times[0] for offset in offsets}))
    return times


def sharing_stride(splices: Sequence[Sequence[int]]) -> int:
    """The distance between two outputs at which the last splice reads the same time for both.

    They then share all that lies below that time. Next-door outputs seldom share any, and teach the same.
    """
    return next((offsets[-1] - offsets[0] for offsets in reversed(splices) if len(offsets) > 1), 1)
