"""The grid of weights that the dev set tries, and the choice among them."""

from collections.abc import Mapping
from statistics import fmean

from orchestrator.decode.search import Weights, middle
from orchestrator.options import Options


def grid(options: Options) -> list[Weights]:
    if options.search == "greedy":
        return [Weights(1, 0)]
    penalties = options.word_insertion_penalties
    return sorted({Weights(weight, penalty) for weight in options.lm_weights for penalty in penalties})


def middle_of_grid(options: Options) -> Weights:
    return middle(grid(options))


def choose_weights(errors: Mapping[Weights, int]) -> Weights:
    """The setting with the fewest errors. Among equals: the best neighbours, then the most central."""
    lm_weights = sorted({setting.lm_weight for setting in errors})
    penalties = sorted({setting.word_insertion_penalty for setting in errors})
    places = {s: (lm_weights.index(s.lm_weight), penalties.index(s.word_insertion_penalty)) for s in errors}
    fewest = min(errors.values())
    plateau = [setting for setting in errors if errors[setting] == fewest]

    def squared_steps(one: Weights, other: Weights) -> int:
        return sum((a - b) ** 2 for a, b in zip(places[one], places[other], strict=True))

    def preference(setting: Weights) -> tuple[float, int, Weights]:
        around = fmean(errors[other] for other in errors if squared_steps(setting, other) <= 2)
        return around, sum(squared_steps(setting, other) for other in plateau), setting

    return min(plateau, key=preference)
