"""What a training step asks of the host: the objective's launches, and the values that are read back.

It counts on torch's `meta` device, which has shapes and no values, so it needs no GPU. An operator that only
makes a view or allocates is no launch. A Triton kernel is counted and not run.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.harness import Comparison, run_benchmark
from benchmarks.made_up import made_up_graphs, made_up_job
from orchestrator.options import Options
from orchestrator.registry import OBJECTIVES
from orchestrator.runtime import path_sums
from orchestrator.runtime.device import Device
from orchestrator.train.criterion import Loss
from orchestrator.train.stepper import FUSED, KERNEL, Stepper

FRAMES = 120, 1230
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view")
_IMPLEMENTATION = torch.DispatchKeySet(torch.DispatchKey.CPU)
_READS = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape


class Count(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches = self.casts = self.read_back = 0

    def launch(self, *_: Any) -> None:
        self.launches += 1

    def __torch_dispatch__(self, operator: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name, keywords = operator.overloadpacket.__name__, keywords or {}
        if operator.namespace == "korch":
            with self:  # to see the launches within it
                return operator.redispatch(_IMPLEMENTATION, *arguments, **keywords)
        if name == "_to_copy" and arguments[0].is_meta and keywords.get("device") == torch.device("cpu"):
            self.read_back += 1
            return torch.ones(arguments[0].shape, dtype=arguments[0].dtype)
        if name == "_local_scalar_dense":
            self.read_back += 1
            return 1
        # Indexing is tagged for the masks that it may be given.
        if name != "index" or torch.bool in (getattr(each, "dtype", None) for each in arguments[1]):
            self.read_back += any(tag in operator.tags for tag in _READS)
        self.launches += not (operator.is_view or name in _ALLOCATIONS)
        self.casts += name in ("_to_copy", "_foreach_copy_")
        return operator(*arguments, **keywords)


@contextmanager
def counting() -> Iterator[Count]:
    with Count() as count, mock.patch.object(path_sums, "_launch", count.launch):
        yield count


def count_of(work: Callable[[], object]) -> Count:
    with counting() as count:
        work()
    return count


def count_job(objective: str, frames: int) -> tuple[Callable[[Loss], Count], Count]:
    """The counter of an objective with its gradient, and the count of a whole step on the fast paths."""
    options, device = Options(objective=objective, conv_channels=32, precision="bf16"), Device("meta")
    job = made_up_job(options, device, frames, made_up_graphs(12, 50) if objective == "lfmmi" else None)
    stepper = Stepper(device, job.network, job.optimizer, options, job.steps.precision)
    stepper.paths |= {KERNEL, FUSED}
    stepper.start_job(0)
    logits = stepper.logits(job.minibatch).detach().requires_grad_()
    return (
        lambda function: count_of(lambda: torch.autograd.grad(function(logits, job.minibatch), logits)),
        count_of(lambda: stepper.step(job.minibatch)),
    )


def main() -> Comparison:
    samples: dict[str, list[float]] = {"korch": [], "torch's operators": []}
    details = {}
    for objective in ("lfmmi", "ctc"):
        for frames in FRAMES:
            counter, step = count_job(objective, frames)
            launches = counter(OBJECTIVES[objective].criterion.kernel).launches
            details[f"{objective}, {frames} frames"] = {
                "the objective's launches": launches,
                "launches in the step's graph": step.launches,
                "casts among them": step.casts,
                "values read back": step.read_back,
            }
            if objective == "lfmmi" and frames == FRAMES[-1]:
                samples["korch"].append(launches)
                samples["torch's operators"].append(counter(OBJECTIVES[objective].criterion.loss).launches)
    return Comparison("launches of LF-MMI in a step", samples, more_is_better=False, details=details)


if __name__ == "__main__":
    run_benchmark(main)
