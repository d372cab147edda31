"""The small languages of train.py's options: sizes of minibatches, and dropout schedules."""

import re
from itertools import pairwise
from typing import NamedTuple, Self

_RANGES = r"[1-9]\d*(:[1-9]\d*)?(,[1-9]\d*(:[1-9]\d*)?)*"
_SIZES = re.compile(rf"{_RANGES}|\d+={_RANGES}(/\d+={_RANGES})*", re.ASCII)


class MinibatchSizes(NamedTuple):
    rules: dict[int, list[tuple[int, int]]]
    """The ranges of sizes that are allowed, by the input frames of a chunk. The nearest rule holds."""

    @classmethod
    def parse(cls, text: str) -> Self:
        rules = {}
        for rule in text.split("/") if _SIZES.fullmatch(text) else ():
            frames, _, ranges = rule.rpartition("=")
            bounds = (list(map(int, each.split(":"))) for each in ranges.split(","))
            rules[int(frames or 0)] = [(each[0], each[-1]) for each in bounds]
        if not rules or any(low > high for ranges in rules.values() for low, high in ranges):
            raise ValueError("it should be like 64, or 128,64, or 1:64, or 150=128,64/300=64,32")
        return cls(rules)

    @property
    def most(self) -> int:
        return max(high for ranges in self.rules.values() for _, high in ranges)

    def halved(self) -> "MinibatchSizes":
        return MinibatchSizes(
            {key: [(max(1, a // 2), max(1, b // 2)) for a, b in ranges] for key, ranges in self.rules.items()}
        )

    def largest(self, frames: int, available: int = 2**31) -> int:
        """0 if so few chunks make no minibatch."""
        ranges = self.rules[min(self.rules, key=lambda own: abs(own - frames))]
        return max((min(high, available) for low, high in ranges if low <= available), default=0)


def dropout_at(schedule: str, progress: float) -> list[tuple[str, float]]:
    """The proportion for each pattern of names, when this share of the data has been seen."""
    proportions = []
    for entry in schedule.split():
        pattern, _, function = entry.rpartition("=")
        try:
            first, *inner, last = function.split(",")
            points = [(first, "0"), *((*point.split("@"), "0.5")[:2] for point in inner), (last, "1")]
            values, places = ([float(each) for each in column] for column in zip(*points, strict=True))
            if not all(0 <= each <= 1 for each in (*values, *places)) or places != sorted(places):
                raise ValueError
        except ValueError:
            raise ValueError("it should be like 0,0@0.2,0.5@0.5,0, with the places in rising order") from None
        between = (
            low + (high - low) * (progress - start) / (end - start)
            for (start, end), (low, high) in zip(pairwise(places), pairwise(values), strict=True)
            if start <= progress < end
        )
        proportions.append((pattern or "*", next(between, values[-1])))
    return proportions
