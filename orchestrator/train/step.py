"""A job's steps."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from orchestrator.networks.base import Network
from orchestrator.optimizers.base import JobOptimizer
from orchestrator.runtime.device import DTYPES
from orchestrator.runtime.minibatch import Minibatch
from orchestrator.runtime.worker_state import WorkerState
from orchestrator.slots.worker import JobContext
from orchestrator.train.fast_paths import choose_paths
from orchestrator.train.stepper import FUSED, GRAPH, KERNEL, Stepper
from orchestrator.train.tasks import Steps

_MOST_CRASHES = 2


def run_steps(
    worker: WorkerState,
    network: Network,
    optimizer: JobOptimizer,
    minibatches: Iterable[Minibatch],
    job: Steps,
    context: JobContext,
) -> tuple[Tensor, int]:
    """The summed objective and its output frames. Only a worker's first job waits for the device."""
    parts = network, optimizer, job.options, job.precision
    stepper = worker.keep("stepper", parts, lambda: Stepper(worker.device, *parts))
    # The 1 keeps this stream apart from the shuffle's, which is seeded by [seed, epoch].
    seed = int(np.random.default_rng([job.options.seed, job.piece, 1]).integers(2**62))
    stepper.start_job(seed)
    outputs, wanted = 0, worker.has_fast_paths and job.options.fast_paths
    # A fault on the card spoils the whole process, so only the next attempt can avoid it.
    if wanted and context.crashes >= _MOST_CRASHES:
        stepper.checked = True
        stepper.give_up(KERNEL, FUSED, GRAPH, reason=f"a job has crashed {context.crashes} times")
    for minibatch in context.awaiting(minibatches):
        if wanted and not stepper.checked:
            stepper.checked = True
            restart = partial(_restart, stepper, optimizer.steps, seed, job)
            choose_paths(stepper, minibatch, context.splits, restart)
        stepper.step(minibatch, context.splits)
        outputs += sum(minibatch.output_counts)
        context.heartbeat()
    worker.report = partial(_report, stepper)
    return stepper.total.clone(), outputs


def _restart(stepper: Stepper, steps: int, seed: int, job: Steps) -> None:
    stepper.optimizer.start_job(steps, job.learning_rate, DTYPES[job.precision])
    stepper.start_job(seed)


def _report(stepper: Stepper) -> dict[str, Any]:
    seconds = stepper.graphs.take_seconds()
    return {
        "fast_paths": sorted(stepper.paths),
        "fallbacks": stepper.fallbacks,
        # Between the launches of any other step, the device may have waited.
        "device_seconds": round(seconds, 5) if GRAPH in stepper.paths else None,
    }
