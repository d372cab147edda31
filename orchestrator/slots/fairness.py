"""Whose turn it is. Every run applies these rules to the same notices, so none needs to be in charge."""

from collections import Counter
from collections.abc import Collection, Sequence

from orchestrator.slots.locks import Notice


def holders(notices: Sequence[Notice], gpu: str) -> list[Notice]:
    return [notice for notice in notices if not notice.waiting and gpu in notice.gpus]


def holding(notices: Sequence[Notice], run: str) -> float:
    """How many GPUs a run has. A job that shares its GPU counts for its part."""
    return round(sum(len(n.gpus) / n.sharing for n in notices if n.run == run and not n.waiting), 6)


def waiters_in_turn(notices: Sequence[Notice]) -> list[Notice]:
    """First the run that holds least, then the one that has waited longest."""
    waiters = [notice for notice in notices if notice.waiting]
    return sorted(waiters, key=lambda waiter: (holding(notices, waiter.run), waiter.since, waiter.run))


def spoken_for(notices: Sequence[Notice], run: str) -> set[str]:
    """The GPUs that waiters ahead of this run could take."""
    gpus: set[str] = set()
    for waiter in waiters_in_turn(notices):
        if waiter.run == run:
            break
        gpus.update(waiter.gpus)
    return gpus


def owed(notices: Sequence[Notice], run: str, had_turn: Collection[str], useful: int) -> list[str]:
    """The GPUs that a run should give to waiters now.

    It gives those beyond the number that is `useful` to it, then evens out its share with theirs. To a
    waiter that cannot work at all it gives even its last GPU, if that is among those that `had_turn`.
    """
    mine = [gpu for n in notices if n.run == run and not n.waiting for gpu in n.gpus]
    waiters = [waiter for waiter in waiters_in_turn(notices) if waiter.run != run]
    free = list(dict.fromkeys(gpu for waiter in waiters for gpu in waiter.gpus if not holders(notices, gpu)))
    promised: Counter[str] = Counter()
    given: list[str] = []

    def share(waiter: Notice) -> float:
        return holding(notices, waiter.run) + promised[waiter.run]

    while waiters:
        waiter = min(waiters, key=share)
        offer = [gpu for gpu in free if gpu in waiter.gpus]
        if not offer:
            unequal = len(mine) > useful or len(mine) - share(waiter) >= 2
            starved = not holding(notices, waiter.run) and promised[waiter.run] < waiter.needs
            offer = [
                g for g in reversed(mine) if g in waiter.gpus and (unequal or (starved and g in had_turn))
            ]
        if not offer or promised[waiter.run] >= waiter.wants:
            waiters.remove(waiter)
            continue
        promised[waiter.run] += 1
        if offer[0] in free:
            free.remove(offer[0])
        else:
            mine.remove(offer[0])
            given.append(offer[0])
    return given
