"""Training steps on one GPU, or else one CPU core, as frames a second and as a share of the device's peak.

The peak is what the device reaches, in the same run and precision, on large square matrix products. A step is
credited with the network's products, forward and backward, and with nothing for the optimiser or the loss.
"""

import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness import Comparison, alternate, run_benchmark
from orchestrator.options import Options
from orchestrator.slots.worker import JobContext
from orchestrator.train.compiling import compile_layers
from orchestrator.train.cpu import tune_for_cpu
from orchestrator.train.device import DTYPES, Device
from orchestrator.train.lane import Lane
from orchestrator.train.minibatch import collate
from orchestrator.train.models import build_network
from orchestrator.train.optimizers import build_optimizer
from orchestrator.train.settings import job_settings, network_options
from orchestrator.train.step import run_steps

FRAMES, FEATURES, UNITS = 600, 40, 40
SIZES = {
    "cuda": {"hidden_dim": 1024, "num_hidden_layers": 12, "minibatch_size": 128},
    "cpu": {"hidden_dim": 256, "num_hidden_layers": 5, "minibatch_size": 16},
}
PRODUCT_SIDES = {"cuda": 8192, "cpu": 2048}
STEPS = 10


def rate_of(run: Callable[[], torch.Tensor], operations: float) -> Callable[[], float]:
    """In GFLOP/s, after a run that sets the kernels up. Reading a value waits for the device."""

    def rate() -> float:
        start = time.perf_counter()
        run().flatten()[0].item()
        return operations / (time.perf_counter() - start) / 1e9

    rate()
    return rate


def training(lane: Lane, options: Options) -> tuple[Callable[[], float], float]:
    """With the operations for each frame."""
    description = {**network_options(options), "feature_dim": FEATURES, "units": [""] * UNITS}
    payload = {**job_settings(options), "piece": 0, "precision": options.precision}
    network, random = build_network(description).to(lane.device.torch), np.random.default_rng(0)
    features = random.standard_normal((options.minibatch_size, FRAMES, FEATURES), np.float32)
    labels = random.integers(1, UNITS + 1, (options.minibatch_size, FRAMES // 10))
    minibatch = collate(list(features), list(labels), network.subsampling, lane.device).to(lane.device)
    with FlopCounterMode(display=False) as counter:
        network(minibatch.features, minibatch.output_frames).sum().backward()
    if options.compile:
        compile_layers(network)
    optimizer = build_optimizer(network, description, payload)
    optimizer.start_job(0, options.final_effective_lrate, options.weight_decay, DTYPES[options.precision])

    def steps() -> torch.Tensor:
        return run_steps(lane, network, optimizer, [minibatch] * STEPS, description, payload, JobContext())[0]

    operations = counter.get_total_flops()
    return rate_of(steps, STEPS * operations), operations / sum(minibatch.frame_counts)


def main(repeats: int = 5) -> Comparison:
    kind = "cuda" if torch.cuda.is_available() else "cpu"
    lane = Lane(Device(kind))
    if kind == "cpu":
        tune_for_cpu()
    precision = lane.device.fastest_precision()
    contestants = {}
    for name, compiled in (("korch", False), ("korch, compile=true", True)):
        options = Options(**SIZES[kind], conv_channels=32, precision=precision, compile=compiled)
        contestants[name], per_frame = training(lane, options)
    side = PRODUCT_SIDES[kind]
    matrix = torch.randn(side, side, device=kind, dtype=DTYPES[precision])
    contestants["peak"] = rate_of(lambda: [matrix @ matrix for _ in range(4)][-1], 4 * 2 * side**3)
    rates = dict(zip(contestants, alternate(repeats, *contestants.values()), strict=True))
    details = {
        f"{name}, frames a second": statistics.median(figures) * 1e9 / per_frame
        for name, figures in rates.items()
        if name != "peak"
    }
    device = torch.cuda.get_device_name() if kind == "cuda" else "one CPU core, as there is no GPU"
    return Comparison("GFLOP/s", rates, more_is_better=True, details={**details, precision: device})


if __name__ == "__main__":
    run_benchmark(main)
