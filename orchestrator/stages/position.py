"""A place in a run, as `stage=` and `exit_stage=` name it."""

from typing import NamedTuple

from orchestrator.options import STAGES, Stage


class Position(NamedTuple):
    """Positions compare in the order in which a run passes them."""

    rank: int
    iteration: int = 0

    @property
    def stage(self) -> Stage:
        return STAGES[self.rank]


def position(stage: Stage | int) -> Position:
    if isinstance(stage, str):
        return Position(STAGES.index(stage))
    # Kaldi's numbers: the egs are -3, and the first network is -2.
    if stage < -2:
        return position("egs" if stage == -3 else "data")
    return Position(STAGES.index("train"), max(stage, 0))


TRAINING_START = position("train")
