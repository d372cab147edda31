"""korch's worker for `hand_over.py`: it needs no data, and its steps sleep."""

import json
import os
import sys
import time
from functools import partial
from types import SimpleNamespace

import torch

from benchmarks.hand_over import STRIDE, change
from orchestrator.networks import build_network, network_options
from orchestrator.registry import OBJECTIVES
from orchestrator.runtime.worker_state import to_host
from orchestrator.slots.worker import serve
from orchestrator.train import job
from orchestrator.workflow.worker import open_device

SECONDS, CARD = json.loads(sys.argv[1])


def first_model(_worker, task, _context):
    description = {**network_options(task.options), "feature_dim": 40, "units": list(map(str, range(40)))}
    return description, to_host(build_network(description).state_dict())


def open_examples(*_):
    return SimpleNamespace(piece=lambda *_: ([], 1))


def run_steps(worker, network, optimizer, _minibatches, task, _context, **_):
    end = time.perf_counter() + SECONDS
    for tensor in (*network.state_dict().values(), *optimizer.state.values()):
        tensor.view(-1)[::STRIDE] += change(task.piece)
    total = torch.zeros((), device=worker.device.torch)
    time.sleep(max(0.0, end - time.perf_counter()))
    return total, 1


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = CARD
    criterion = OBJECTIVES["ctc"].criterion
    criterion.first_model, criterion.examples, job.run_steps = first_model, open_examples, run_steps
    serve(partial(open_device, ".", ""))
