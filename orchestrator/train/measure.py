"""The worker's side of `korch plan`: the cost of a job, from a few steps on made-up examples."""

import resource
import statistics
import time
from typing import Any

import torch

from orchestrator.optimizers import build_optimizer
from orchestrator.registry import OBJECTIVES
from orchestrator.runtime.device import DTYPES
from orchestrator.runtime.minibatch import Minibatch
from orchestrator.runtime.worker_state import WorkerState
from orchestrator.slots.worker import JobContext
from orchestrator.train.job import model_state, run_steps
from orchestrator.train.tasks import MeasureTask, Steps

# Natural gradient does more work in its first ten steps, and then in every fourth.
_STEPS_IN_A_ROUND = 4
_FEWEST_ROUNDS = 5
_SECONDS = 2.0
# Memory goes by the largest minibatch, with its padding and long utterances, and by the heap's holes between
# arrays of varying size. On Mini LibriSpeech that comes to about so many usual minibatches.
_LARGEST_MINIBATCH = 1.7
# A worker maps its two outboxes, and the two means that the loop alternates between.
_SHARED_MODELS = 4


def measure(worker: WorkerState, task: MeasureTask, context: JobContext) -> dict[str, Any]:
    options, criterion = task.options, OBJECTIVES[task.options.objective].criterion
    network = criterion.made_up_network(task).to(worker.device.torch)
    usual, largest = (
        criterion.made_up_minibatch(task, network, worker.device, stretch)
        for stretch in (1, _LARGEST_MINIBATCH)
    )
    precision = worker.device.choose_precision(options.precision)
    job = Steps(options=options, learning_rate=options.final_effective_lrate, precision=precision)
    optimizer = build_optimizer(network, options)

    def seconds_for(steps: int, minibatch: Minibatch = usual) -> float:
        minibatches, start = [minibatch.to(worker.device)] * steps, time.perf_counter()
        run_steps(worker, network, optimizer, minibatches, job, context)[0].item()
        return time.perf_counter() - start

    # The first job of a worker also sets up its kernels.
    for _ in range(2):
        optimizer.start_job(0, job.learning_rate, DTYPES[precision])
        first = seconds_for(1)
    rounds = (task.frames_per_job / sum(usual.frame_counts) - 1) / _STEPS_IN_A_ROUND
    times: list[float] = []
    while len(times) < rounds and (len(times) < _FEWEST_ROUNDS or sum(times) < _SECONDS):
        times.append(seconds_for(_STEPS_IN_A_ROUND))
    rest = sum(times) + (rounds - len(times)) * statistics.median(times[len(times) // 2 :] or [0.0])

    seconds_for(1, largest)
    host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    state = model_state(network, optimizer)
    outbox = {name: torch.zeros_like(each, device="cpu") for name, each in state.items()}
    start = time.perf_counter()
    for name, each in state.items():
        outbox[name].copy_(each)
    model_bytes = sum(each.nbytes for each in state.values())
    return {
        "step_seconds": first + rest,
        "copy_seconds": time.perf_counter() - start,
        "model_bytes": model_bytes,
        "host_bytes": host_bytes + _SHARED_MODELS * model_bytes,
        "gpu_bytes": worker.device.peak_memory(),
        "precision": precision,
    }
