"""A run with a pool of toy workers, in a process of its own so that it can load the stand-in library.

Its argument is the SlotRequest as JSON. It answers each line of payloads with a line of outcomes.
"""

import json
import os
import sys
from pathlib import Path

from orchestrator.errors import KorchError
from orchestrator.slots import local
from orchestrator.slots.pool import Job, Pool, SlotRequest

local.PATIENCE["yes"] = 0.3
request = SlotRequest(**{"gpus": None, "cpus": 1, "max_jobs": 18, **json.loads(sys.argv[1])})
logs = Path(f"log.{os.getpid()}")
try:
    with Pool([sys.executable, str(Path(__file__).with_name("toy_worker.py"))], request, logs) as pool:
        for iteration, line in enumerate(sys.stdin):
            jobs = [Job(payload, logs / f"{iteration}.{n}.log") for n, payload in enumerate(json.loads(line))]
            outcomes = sorted(pool.run(jobs), key=lambda outcome: outcome.index)
            print(json.dumps([{**vars(outcome), **outcome.result} for outcome in outcomes]), flush=True)
except KorchError as error:
    sys.exit(f"error: {error}")
