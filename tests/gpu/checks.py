"""What a bundle checks, and in what order. Its `run.sh` calls this."""

import argparse
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

from orchestrator.errors import KorchError
from orchestrator.slots.cpus import usable_cores
from orchestrator.slots.inventory import Inventory
from orchestrator.slots.local import POLL_SECONDS, LocalSlots
from orchestrator.slots.source import SlotRequest
from tests.gpu.runner import Part, Runner

# Of 8 minutes, the rest is for ending the last part and packing the logs.
SECONDS = 465
TEST_PROCESSES = max(1, min(8, usable_cores() // 2))


def stages(out, scratch, card):
    """`card` is the environment of the GPU that we hold, or empty. A part that is timed has it to itself."""

    def part(name, seconds, *arguments, expect="", **variables):
        # The parts share the card, each with locks of its own.
        shared = {"KORCH_LOCK_DIR": str(scratch / name / "locks"), "KORCH_IGNORE_OTHER_PROGRAMS": "1"}
        command = [sys.executable, "-m", *map(str, arguments)]
        return Part(name, command, seconds, expect, {**shared, **card, **variables})

    def training(name, seconds, folder=None):
        return part(name, seconds, "tests.gpu.training", name, scratch / (folder or name) / "work")

    def benchmark(name, seconds, *arguments):
        return part(name, seconds, f"benchmarks.{name.replace('-', '_')}", *arguments, expect="^ratio ")

    pytest = ["pytest", "-m", "gpu", "-p", "no:cacheprovider", f"--basetemp={scratch / 'tests/work'}"]
    if card:
        pytest += ["-v", "-p", "xdist.plugin", f"--numprocesses={TEST_PROCESSES}", "--maxschedchunk=1"]
    outcome = r"\d+ passed" if card else r"\d+ skipped"
    tests = part("tests", 260, *pytest, expect=outcome, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    profile = part("profile", 35, "benchmarks.peak", "--profile", out / "profile.txt")
    return [
        [[part("host", 50, "tests.gpu.host")], [training("large-egs", 50, folder="large")]],
        [[training("large", 90)]],
        [[benchmark("peak", 65), profile], [benchmark("feeding", 65, 3 if card else 1)]],
        [[benchmark("hand-over", 100, *([2] if card else [2, 128, 0.1, 2]))]],
        # Last, since they take all the time that the others leave.
        [
            [tests],
            *([training(name, 260)] for name in ("ctc", "lfmmi", "chain")),
            [benchmark("launches", 260)],
        ],
    ]


def hold_a_card():
    """By the host's own lock, until this process ends. Gives the variables for the jobs on it."""
    use_gpu = "yes" if Inventory().visible else None
    source = LocalSlots(SlotRequest(gpus=1, cpus=1, use_gpu=use_gpu, label="the GPU bundle", announce=False))
    while not (slots := source.acquire(1)):
        time.sleep(POLL_SECONDS)
    return dict(slots[0].environment) if use_gpu else {}


def main():
    parser = argparse.ArgumentParser("run.sh")
    parser.add_argument("out", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--spent", type=float, default=0, help="seconds that the installation took")
    parser.add_argument("--only", nargs="+", metavar="PART", help="run these parts and no others")
    parser.add_argument("--patience", type=float, default=1, metavar="FACTOR", help="multiplies every limit")
    arguments = parser.parse_args()
    out, summary = arguments.out, arguments.out / "summary.txt"
    deadline = time.monotonic() + SECONDS * arguments.patience - arguments.spent
    names = [part.name for stage in stages(out, arguments.scratch, {}) for lane in stage for part in lane]
    if unknown := set(arguments.only or []) - set(names):
        parser.error(f"there is no part {min(unknown)}. Choose from: {', '.join(names)}")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))

    def chosen(lane):
        parts = [part for part in lane if part.name in (arguments.only or names)]
        return [replace(part, seconds=part.seconds * arguments.patience) for part in parts]

    try:
        plan = [list(map(chosen, stage)) for stage in stages(out, arguments.scratch, hold_a_card())]
        passed = Runner(plan, out, arguments.scratch, deadline - time.monotonic()).run()
    except KorchError as error:
        advice = "If the card is yours all the same, set KORCH_IGNORE_OTHER_PROGRAMS=1."
        summary.write_text(f"{error}\n{advice}\nFAILED: the bundle got no GPU\n")
        passed = False
    print(f"\n{summary.read_text()}", end="")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
