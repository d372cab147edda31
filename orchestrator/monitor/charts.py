"""Line charts. Only the curves stretch with the page, and not their labels, so any width is legible."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

_MOST_POINTS = 300
_MOST_DOTS = 40
CHART_SIZE = 1000

Point = tuple[float, float]


class Series(NamedTuple):
    name: str
    points: Sequence[Point]
    style: str = "first"
    """A class of the style sheet."""
    dotted: bool = False


Labels = list[tuple[float, str]]
"""Texts at shares of a picture's width or height."""


class Curve(NamedTuple):
    name: str
    style: str
    places: list[str]
    dotted: bool


class Chart(NamedTuple):
    title: str
    curves: list[Curve]
    grid: str
    ticks: Labels
    axis: Labels


def round_ticks(low: float, high: float, count: int = 4, least_step: float = 0.0) -> list[float]:
    """Round numbers, from at or below `low` to at or above `high`."""
    rough = max((high - low) / count or abs(high) / count or 1.0, least_step)
    power = 10 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    first = math.floor(low / step + 1e-9)
    return [index * step for index in range(first, max(math.ceil(high / step - 1e-9), first + 1) + 1)]


def chart(
    title: str, series: Sequence[Series], iterations: int, *, unit: str = "", least_step: float = 0.0
) -> Chart | None:
    """Against the iterations, all of which have their place from the start."""
    series = [each._replace(points=_thinned(each.points)) for each in series]
    if not (series := [each for each in series if each.points]):
        return None
    values = [value for each in series for _, value in each.points]
    ticks = round_ticks(min(0.0, *values), max(values), least_step=least_step)

    def height(value: float) -> float:
        return (ticks[-1] - value) / (ticks[-1] - ticks[0])

    def place(point: Point) -> str:
        return f"{CHART_SIZE * point[0] / iterations:.1f} {CHART_SIZE * height(point[1]):.1f}"

    def curve(each: Series) -> Curve:
        dotted = len(each.points) <= (_MOST_DOTS if each.dotted else 1)
        return Curve(each.name, each.style, list(map(place, each.points)), dotted)

    marks = [tick for tick in round_ticks(0, iterations, 5, 1) if tick <= iterations]
    return Chart(
        title,
        list(map(curve, series)),
        "".join(f"M0 {CHART_SIZE * height(tick):.1f}H{CHART_SIZE}" for tick in ticks),
        [(height(tick), f"{tick:,.6g}{unit}") for tick in ticks],
        [(mark / iterations, f"{mark:,.0f}") for mark in marks],
    )


def _thinned(points: Sequence[Point]) -> list[Point]:
    """The means of neighbours, where there are more than a screen can show."""
    finite = [point for point in points if point[1] is not None and math.isfinite(point[1])]
    size = -(-len(finite) // _MOST_POINTS) or 1
    groups = (finite[start : start + size] for start in range(0, len(finite), size))
    return [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]
