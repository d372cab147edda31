"""Training steps on one GPU, or else one CPU core, as frames a second and as a share of the device's peak.

    python -m benchmarks.peak --profile FILE     # where the time of a step goes

On a GPU the network has about 30M parameters. The peak is what the device reaches, in the same run and
precision, on large square matrix products. A step is credited with the network's products, forward and
backward, and with nothing for the optimiser or the objective.
"""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness import Comparison, alternate, run_benchmark
from benchmarks.made_up import made_up_graphs, made_up_job
from orchestrator.options import Options
from orchestrator.runtime.cpu import tune_for_cpu
from orchestrator.runtime.device import DTYPES, Device
from orchestrator.runtime.worker_state import WorkerState
from orchestrator.slots.worker import JobContext
from orchestrator.train.job import run_steps

KIND = "cuda" if torch.cuda.is_available() else "cpu"
SIZE, FRAMES, STEPS, PRODUCT_SIDE, GRAPH_SIZE = {
    "cuda": ({"hidden_dim": 1024, "num_hidden_layers": 9, "minibatch_size": 16}, 1230, 10, 8192, (35, 1000)),
    "cpu": ({"hidden_dim": 256, "num_hidden_layers": 5, "minibatch_size": 8}, 300, 2, 1024, (12, 50)),
}[KIND]
FRAMES_PER_HOUR = 360_000


class Training:
    def __init__(self, objective: str, *, fast: bool = True) -> None:
        self.worker = worker = WorkerState(Device(KIND))
        worker.has_fast_paths &= fast
        # A worker's stream is its thread's, and here one thread runs them all.
        self._stream = torch.cuda.current_stream() if KIND == "cuda" else None
        options = Options(**SIZE, objective=objective, model="tdnn", conv_channels=32)
        maker = made_up_graphs(*GRAPH_SIZE) if objective == "lfmmi" else None
        self.job = job = made_up_job(options, worker.device, FRAMES, maker)
        with FlopCounterMode(display=False) as counter:
            job.network(job.minibatch.features, job.minibatch.output_frames).sum().backward()
        job.network.zero_grad()
        self.operations, self.frames = counter.get_total_flops(), sum(job.minibatch.frame_counts)

    def __call__(self) -> torch.Tensor:
        network, optimizer, minibatch, *rest = self.job
        if self._stream:
            torch.cuda.set_stream(self._stream)
        return run_steps(self.worker, network, optimizer, [minibatch] * STEPS, *rest, JobContext())[0]


def rate_of(run: Callable[[], torch.Tensor], operations: float) -> Callable[[], float]:
    """In GFLOP/s, after a run that sets the kernels up. Reading a value waits for the device."""

    def rate() -> float:
        start = time.perf_counter()
        run().flatten()[0].item()
        return operations / (time.perf_counter() - start) / 1e9

    rate()
    return rate


def main(repeats: int = 3) -> Comparison:
    trainings, contestants = {}, {}
    for fast in (True, False) if KIND == "cuda" else (True,):
        for objective in ("ctc", "lfmmi"):
            name = objective if fast else f"{objective}, plain"
            trainings[name] = training = Training(objective, fast=fast)
            contestants[name] = rate_of(training, STEPS * training.operations)
    precision = training.job.steps.precision
    matrix = torch.randn(PRODUCT_SIDE, PRODUCT_SIDE, device=KIND, dtype=DTYPES[precision])
    if KIND == "cuda":
        torch.cuda.synchronize()
    contestants["peak"] = rate_of(lambda: [matrix @ matrix for _ in range(4)][-1], 4 * 2 * PRODUCT_SIDE**3)
    rates = dict(zip(contestants, alternate(repeats, *contestants.values()), strict=True))
    details: dict[str, object] = {}
    for name, training in trainings.items():
        frames = statistics.median(rates[name]) * 1e9 / training.operations * training.frames
        details[name] = {
            "parameters": sum(each.numel() for each in training.job.network.parameters()),
            "frames a second": round(frames),
            "hours of audio an hour": round(frames * 3600 / FRAMES_PER_HOUR),
            "fast paths": training.worker.report()["fast_paths"],
        }
    details[precision] = (
        torch.cuda.get_device_name() if KIND == "cuda" else "one CPU core, as there is no GPU"
    )
    return Comparison("GFLOP/s", rates, more_is_better=True, details=details)


def profile(path: Path) -> None:
    tables, order = [], "self_device_time_total" if KIND == "cuda" else "self_cpu_time_total"
    for objective in ("ctc", "lfmmi"):
        training = Training(objective)
        training().item()
        with torch.profiler.profile() as profiler:
            training().item()
        table = profiler.key_averages().table(sort_by=order, row_limit=30, max_name_column_width=80)
        tables.append(f"{STEPS} steps of {objective}, on {training.worker.report()['fast_paths']}\n{table}")
    path.write_text("\n".join(tables))


if __name__ == "__main__":
    if KIND == "cpu":
        tune_for_cpu()
    if sys.argv[1:2] == ["--profile"]:
        profile(Path(sys.argv[2]))
    else:
        run_benchmark(main)
