"""How well a schedule fits some slots, and which options would fit them better."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.base.wording import counted
from orchestrator.options import Options
from orchestrator.train.plan import Amounts, plan_for
from orchestrator.train.schedule import Iteration, in_whole_waves

_IDLE_SHARE_WORTH_A_WORD = 0.02
_WAVES_WORTH_A_WORD = 3
# For 2 jobs in place of a ramp to 18, Kaldi's authors advise 3 or 4 epochs in place of 6.
_EPOCHS_WITH_FEWER_JOBS = 0.6


class Slots(NamedTuple):
    number: int
    kind: str


class Advice(NamedTuple):
    text: str
    changes: dict[str, int]


def waves(schedule: Sequence[Iteration], slots: int) -> list[int]:
    return [-(-row.jobs // slots) for row in schedule]


def idle_share(schedule: Sequence[Iteration], slots: int) -> float:
    return 1 - sum(row.jobs for row in schedule) / (slots * sum(waves(schedule, slots)))


def advise(options: Options, amounts: Amounts, slots: Slots) -> list[Advice]:
    plan = plan_for(options, amounts)
    if not plan.schedule:
        return []
    found, named = [], counted(slots.number, slots.kind)
    idle = idle_share(plan.schedule, slots.number)
    if slots.number > plan.most_jobs:
        text = (
            f"no iteration has more than {counted(plan.most_jobs, 'job')}, so some of the {named} stay idle."
        )
        found.append(Advice(text + " More jobs would end sooner, at some cost in accuracy.", {}))
    elif idle > _IDLE_SHARE_WORTH_A_WORD:
        changes = in_whole_waves(dict(options), slots.number)
        text = (
            f"job counts that are no multiple of the {named} leave {idle:.1%} of the slots' time idle. "
            "In steps of that many, none is."
        )
        found.append(Advice(text, changes))
    if (most := max(waves(plan.schedule, slots.number))) >= _WAVES_WORTH_A_WORD:
        epochs = math.ceil(_EPOCHS_WITH_FEWER_JOBS * options.num_epochs)
        text = (
            f"{plan.most_jobs} jobs take {most} waves on {named}, so the ramp gains no speed here, and fewer "
            f"jobs optimise better. With {counted(slots.number, 'job')} throughout, about "
            f"{counted(epochs, 'epoch')} may do."
        )
        changes = {"num_jobs_initial": slots.number, "num_jobs_final": slots.number, "num_epochs": epochs}
        found.append(Advice(text, changes))
    return found
