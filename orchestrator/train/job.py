"""The worker's side of training."""

import math
import time
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.experiment.model_file import OPTIMIZER_PREFIX, write_model
from orchestrator.experiment.paths import DEV, TRAIN
from orchestrator.networks import build_network
from orchestrator.networks.base import Network
from orchestrator.optimizers import build_optimizer
from orchestrator.optimizers.base import JobOptimizer
from orchestrator.optimizers.fine_tuning import FineTuning
from orchestrator.registry import NETWORKS, OBJECTIVES
from orchestrator.runtime.compiling import compile_layers
from orchestrator.runtime.device import DTYPES
from orchestrator.runtime.minibatch import Minibatch
from orchestrator.runtime.worker_state import WorkerState, load, to_host
from orchestrator.slots.timesheet import COMPUTE, INPUT, LOAD, SAVE
from orchestrator.slots.worker import JobContext
from orchestrator.train.fast_paths import choose_paths
from orchestrator.train.handover import Handover, copy_state
from orchestrator.train.stepper import FUSED, GRAPH, KERNEL, Stepper
from orchestrator.train.tasks import InitTask, Steps, TrainTask, ValidateTask

_MOST_CRASHES = 2


def initialise(worker: WorkerState, task: InitTask, context: JobContext) -> dict[str, Any]:
    description, weights = OBJECTIVES[task.options.objective].criterion.first_model(worker, task, context)
    network = build_network(description)
    load(network.state_dict(), weights)
    state = to_host(model_state(network, build_optimizer(network, task.options)))
    precision = worker.device.choose_precision(task.options.precision)
    fields = {"network": description, "precision": precision, "steps": 0}
    write_model(task.output, state, fields, durable=True)
    parameters = sum(parameter.numel() for parameter in network.parameters())
    context.log(f"{parameters} parameters\n{network}")
    return {"parameters": parameters, "precision": precision}


def train(worker: WorkerState, task: TrainTask, context: JobContext) -> dict[str, Any]:
    context.begin(LOAD)
    began, options, handover = time.monotonic(), task.options, worker.keep("handover", None, Handover)
    description, start, steps = worker.keep(
        "start", (task.parent, task.size), lambda: _start(worker, handover, task)
    )
    network = worker.network(description).train()
    if options.compile:
        worker.keep("compiled", network, lambda: compile_layers(network))
    optimizer = worker.keep("optimizer", (network, options), lambda: build_optimizer(network, options))
    copy_state(model_state(network, optimizer), start)
    if isinstance(optimizer, FineTuning):
        # As of the middle of the iteration, so that even a single one trains the encoder.
        optimizer.pace(
            task.progress + task.jobs / 2 / (options.num_epochs * task.pieces_per_epoch), task.jobs
        )
    optimizer.start_job(steps, task.learning_rate, DTYPES[task.precision])
    criterion = OBJECTIVES[options.objective].criterion
    criterion.prepare_job(network, optimizer, task)

    context.begin(INPUT)
    worker.use_readers(options.num_readers)
    examples = criterion.examples(worker, task, network, TRAIN)
    minibatches, frames = examples.piece(task.piece, task.pieces_per_epoch, task.minibatch)
    context.begin(COMPUTE)
    total, outputs = run_steps(
        worker, network, optimizer, minibatches, task, context, random_start=not options.init_model
    )

    objective = total.item() / outputs
    context.begin(SAVE)  # not sooner: reading the objective waits for the steps that a GPU has yet to compute
    fields = {"network": description, "precision": task.precision, "steps": optimizer.steps}
    model, finite = handover.give(model_state(network, optimizer), fields, task, time.monotonic() - began)
    context.log(
        f"piece {task.piece}: {optimizer.steps - steps} minibatches at learning rate "
        f"{task.learning_rate:.4g} in {task.precision}\n"
        f"Overall average objective function is {objective:.6g} over {outputs} output frames"
    )
    return {
        "objective": objective if finite and math.isfinite(objective) else None,
        "work": frames or outputs * network.subsampling,
        **model,
        "splits": context.splits,
        "threads": torch.get_num_threads(),
        "peak_memory": worker.device.peak_memory(),
        **worker.report(),
    }


@torch.no_grad()
def validate(
    worker: WorkerState, task: ValidateTask, context: JobContext, most: int | None = None
) -> dict[str, Any]:
    network, description = worker.trained_network(task.model)
    criterion = OBJECTIVES[description["objective"]].criterion.configured(task.options)
    total, outputs = torch.zeros((), device=worker.device.torch), 0
    for minibatch in criterion.examples(worker, task, network, DEV).whole(most):
        for part in minibatch.split(context.splits):
            total += criterion.loss(network(part.features, part.output_frames), part)
        outputs += sum(minibatch.output_counts)
        context.heartbeat()
    context.log(f"The dev objective is {total.item() / outputs:.6g} over {outputs} output frames")
    return {"objective": total.item() / outputs}


def run_steps(
    worker: WorkerState,
    network: Network,
    optimizer: JobOptimizer,
    minibatches: Iterable[Minibatch],
    job: Steps,
    context: JobContext,
    *,
    random_start: bool = False,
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
        stepper.step(
            minibatch.after_random_start(optimizer.steps) if random_start else minibatch, context.splits
        )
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


def _start(
    worker: WorkerState, handover: Handover, task: TrainTask
) -> tuple[dict[str, Any], dict[str, Tensor], int]:
    """It stays on the device for all the jobs of an iteration.

    Each of them grows the model alike, so a checkpoint never holds an untrained layer.
    """
    tensors, fields = handover.start_model(task)
    network = NETWORKS[task.options.model].network_class()
    description, tensors = network.grown(fields["network"], tensors, task.size, task.options.seed)
    start = {name: torch.from_numpy(tensor).to(worker.device.torch) for name, tensor in tensors.items()}
    return description, start, fields["steps"]


def model_state(network: Network, optimizer: JobOptimizer) -> dict[str, Tensor]:
    moments = {OPTIMIZER_PREFIX + name: tensor for name, tensor in optimizer.state.items()}
    return {**network.state_dict(), **moments}
