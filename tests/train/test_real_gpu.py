"""Each network and objective takes the same steps on a real GPU as on the CPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from orchestrator.networks import build_network
from orchestrator.runtime.device import Device
from tests.networks import test_tdnnf
from tests.objectives.nnet2 import test_pnorm
from tests.slots.processes import KORCH
from tests.train import test_step

STEPS = 5


def objectives(**how):
    found = {"lfmmi": test_tdnnf.train(test_tdnnf.new_network(), STEPS, **how).item()}
    for model in ("tdnn", "deepspeech"):
        network = build_network({**test_step.DESCRIPTION, "model": model})
        network.initialise(torch.Generator().manual_seed(0))
        found[model] = test_step.train(network, STEPS, **how)[0].item()
    network = test_pnorm.network_of(*test_pnorm.new_model(mix_up=800))
    found["pnorm"] = test_pnorm.train(network, [test_pnorm.examples(network, 8, 2)] * STEPS, **how).item()
    return found


def compare_with_the_cpu(device):
    expected = objectives()
    for precision in {"fp32", "tf32", "fp16", Device(device).fastest_precision()}:
        found = objectives(device=device, precision=precision)
        assert found == pytest.approx(expected, rel=0.01 if precision == "fp32" else 0.05), (precision, found)


@pytest.mark.gpu
def test_steps_on_a_card_are_those_on_the_cpu(tmp_path):
    """In a process of its own, which holds the card's lock and leaves no context behind."""
    log = tmp_path / "steps.log"
    command = [*KORCH, "run", "--gpu", "1", log, sys.executable, "-m", "tests.train.test_real_gpu", "cuda"]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == 0, log.read_text()


if __name__ == "__main__":
    compare_with_the_cpu(sys.argv[1])
