"""How long `korch status` takes at 26,000 jobs, against the second that it may take.

    .venv/bin/python -m benchmarks.status [REPEATS]

The records are made up. Without `iterations.jsonl`, the shares are estimated.
"""

import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness import Comparison, alternate, run_benchmark
from benchmarks.measure import measure
from tests.monitor.long_experiment import fabricate


def seconds(exp: Path, *flags: object) -> float:
    return measure([sys.executable, "-m", "orchestrator", "status", exp, *flags]).seconds


def main(repeats: int = 3) -> Comparison:
    with tempfile.TemporaryDirectory() as scratch:
        wide, narrow = (fabricate(Path(scratch, str(slots)), slots).root for slots in (18, 4))
        damaged = shutil.copytree(narrow, Path(scratch, "damaged"))
        (damaged / "iterations.jsonl").unlink()
        cases = {
            "18 slots": partial(seconds, wide),
            "4 slots": partial(seconds, narrow),
            "4 slots, estimated": partial(seconds, damaged),
            "4 slots, with the report": partial(seconds, narrow, "--report", Path(scratch, "page.html")),
        }
        samples = dict(zip(cases, alternate(repeats, *cases.values()), strict=True))
    return Comparison("seconds", {**samples, "the limit": [1.0]}, more_is_better=False, target=1)


if __name__ == "__main__":
    run_benchmark(main)
