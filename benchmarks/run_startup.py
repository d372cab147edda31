"""What `korch run` adds to a command that does nothing, beside a bare interpreter; then what it
costs to hand over a GPU, and to pass a job to a resident worker.

    .venv/bin/python benchmarks/run_startup.py

The GPUs are the tests' stand-ins, so the time that a real driver takes is left out.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from orchestrator.slots.pool import Job, Pool, SlotRequest
from tests.slots.processes import TOY_WORKER, Launcher, wait_for, words_in
from tests.slots.standin import StandIn

REPEATS = 21


def compare_starts() -> None:
    korch = str(Path(sys.executable).with_name("korch"))
    commands = {
        "python -c pass": [sys.executable, "-c", "pass"],
        "korch run LOG true": [korch, "run", "log", "true"],
        "korch run --gpu 1 LOG true": [korch, "run", "--gpu", "1", "log", "true"],
    }
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as folder:
        environment = StandIn(folder, 2).environment()
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        for _ in range(REPEATS):  # interleaved, so that a change of load touches every row
            for name, command in commands.items():
                Path(folder, "log").unlink(missing_ok=True)
                start = time.perf_counter()
                subprocess.run(command, cwd=folder, env=environment, check=True)
                seconds[name].append(time.perf_counter() - start)
    bare = statistics.median(seconds["python -c pass"])
    print(f"{'command':<28}{'median s':>10}{'best s':>9}{'x bare':>8}")
    for name, times in seconds.items():
        median = statistics.median(times)
        print(f"{name:<28}{median:>10.3f}{min(times):>9.3f}{median / bare:>8.1f}")


def hand_over_seconds(folder: Path) -> float:
    """From the SIGKILL of a holder to the first command of the job that waited."""
    box = Launcher(folder, StandIn(folder, 1).environment())
    try:
        holder = box.hold("holder")
        words_in(folder / "holder")
        wait_for(box.korch("run", "--gpu", "1", "log", "date", "+%s%N", ">", "began").said)
        killed = time.time()
        os.killpg(holder.pid, signal.SIGKILL)
        return int(words_in(folder / "began")[0]) / 1e9 - killed
    finally:
        box.close()


def dispatch_seconds(folder: Path) -> float:
    """For a job that does nothing, with its log, in batches of 4 on one worker."""
    with Pool(TOY_WORKER, SlotRequest(gpus=0, cpus=1, announce=False), folder) as pool:
        list(pool.run([Job({}, folder / "first.log")]))
        start = time.perf_counter()
        for batch in range(250):
            list(pool.run([Job({}, folder / f"{batch}.{job}.log") for job in range(4)]))
        return (time.perf_counter() - start) / 1000


if __name__ == "__main__":
    compare_starts()
    with tempfile.TemporaryDirectory() as scratch:
        slowest = max(hand_over_seconds(Path(scratch, str(number))) for number in range(5))
        print(f"hand-over after SIGKILL, slowest of 5: {slowest:.3f} s")
        print(f"pool's cost for one job: {1000 * dispatch_seconds(Path(scratch)):.2f} ms")
