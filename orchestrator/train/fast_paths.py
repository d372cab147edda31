"""Compares each fast path with the plain one on a worker's first minibatch, and keeps those that agree."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from orchestrator.runtime.compiling import TURN
from orchestrator.runtime.device import DTYPES
from orchestrator.runtime.minibatch import Minibatch
from orchestrator.train.stepper import FUSED, GRAPH, KERNEL, Stepper

# All are relative. The kernel reads the same logits as the plain path, and may round its gradient to 16 bits.
_KERNEL_TOLERANCE = 0.02
# Every layer rounds differently, which moves some units across their ReLU.
_FUSED_TOLERANCE = 0.25
_GRAPH_TOLERANCE = 0.01
# Some kernels sum in no fixed order, so two plain runs differ too.
_TIMES_THE_NOISE = 4
# The last is a replay, also where an optimiser's first step is like no other.
_TRIAL_STEPS = 4
# As the optimiser's own, it keeps gradients within fp16's range.
_LOSS_SCALE = 64.0


def choose_paths(stepper: Stepper, whole: Minibatch, splits: int, restart: Callable[[], None]) -> None:
    """`restart` begins the job again. The weights and the optimiser's state end as they began."""
    state = [*stepper.network.state_dict().values(), *stepper.optimizer.state.values()]
    saved = [each.clone() for each in state]

    def restore() -> None:
        torch._foreach_copy_(state, saved)
        restart()

    def check(path: str, difference: Callable[[], tuple[float, float]]) -> None:
        def fault() -> str | None:
            found, allowed = difference()
            return None if found <= allowed else f"its result is off by {found:.1%}"

        stepper.paths.add(path)
        stepper.attempt(path, fault)
        restore()

    network, minibatch = stepper.network, next(whole.split(splits))
    if stepper.kernel_objective:
        check(KERNEL, lambda: (_kernel_difference(stepper, minibatch), _KERNEL_TOLERANCE))
    if network.runs_in_16_bits and DTYPES[stepper.precision].itemsize == 2 and not stepper.options.compile:
        check(FUSED, lambda: (_fused_difference(stepper, minibatch), _FUSED_TOLERANCE))
    # A graph holds its memory for good, which a card that splits minibatches cannot spare. And the plain sums
    # over paths read their lengths on the host.
    if network.capturable and splits == 1 and (KERNEL in stepper.paths or not stepper.kernel_objective):
        check(GRAPH, lambda: _graph_difference(stepper, minibatch, restore))
    stepper.graphs.take_seconds()


def _kernel_difference(stepper: Stepper, minibatch: Minibatch) -> float:
    """The kernel gets the minibatch padded, so that it is seen to pass over that."""
    padded = stepper.padded(minibatch)
    with torch.no_grad(), stepper.network.seeded(0):
        logits = stepper.logits(padded).clone().requires_grad_()
    plain = stepper.plain_objective(logits[: len(minibatch.features)], minibatch)
    with TURN:
        fast = stepper.objective(logits, padded)
        gradients = [torch.autograd.grad(value, logits)[0] for value in (fast, plain)]
    # A trained model's objective is near 0, and is the difference of two large sums.
    per_frame = (fast - plain).abs().item() / sum(minibatch.output_counts)
    return _worst(per_frame, _difference(*gradients))


def _fused_difference(stepper: Stepper, minibatch: Minibatch) -> float:
    def gradient() -> Tensor:
        value = stepper.objective(stepper.logits(minibatch), minibatch)
        scaled = value * _LOSS_SCALE / sum(minibatch.output_counts)
        return _joined(torch.autograd.grad(scaled, list(stepper.network.parameters())))

    fast = gradient()
    stepper.paths.remove(FUSED)
    plain = gradient()
    stepper.paths.add(FUSED)
    return _difference(fast, plain)


def _graph_difference(
    stepper: Stepper, minibatch: Minibatch, restore: Callable[[], None]
) -> tuple[float, float]:
    """Of the objective and the change in the weights, after a few steps. And how much is allowed."""

    def trial(*, replay: bool) -> tuple[Tensor, Tensor]:
        restore()
        before = _joined(list(stepper.network.parameters()))
        for _ in range(_TRIAL_STEPS):
            stepper.step(minibatch, replay=replay)
        return stepper.total.clone(), _joined(list(stepper.network.parameters())) - before

    plain, again, fast = (trial(replay=replay) for replay in (False, False, True))
    noise, found = (_worst(*map(_difference, each, plain)) for each in (again, fast))
    return found, _GRAPH_TOLERANCE + _TIMES_THE_NOISE * noise


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.detach().flatten() for each in tensors])


def _difference(fast: Tensor, plain: Tensor) -> float:
    return float((fast.float() - plain.float()).norm() / plain.float().norm().clamp(min=1e-20))


def _worst(*differences: float) -> float:
    """Python's `max` can pass over a NaN."""
    return float(torch.tensor(differences).max())
