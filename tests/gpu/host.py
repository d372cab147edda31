"""Prints the versions and the hardware. It fails if torch and NVML disagree on whether there is a card."""

import platform
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import pynvml
import torch

from benchmarks.harness import hardware
from orchestrator.runtime.device import Device
from orchestrator.slots.inventory import Inventory


def version_of(name):
    try:
        return f"{name} {version(name)}"
    except PackageNotFoundError:
        return f"no {name}"


def main():
    commit = Path(__file__).parents[2] / "commit"
    print(
        f"korch {commit.read_text().strip()}, Python {platform.python_version()}, torch {torch.__version__}"
    )
    print(", ".join(map(version_of, ["triton", "numpy", "snakemake"])))
    print(hardware())
    inventory = Inventory()
    if not inventory.visible:
        if torch.cuda.is_available():
            sys.exit(f"torch has a GPU, but korch finds none: {inventory.absence}")
        print(f"NO GPU ({inventory.absence}): each part runs small, on the CPU")
        print(f"training in {Device('cpu').fastest_precision()}")
        return
    gpu = inventory.visible[0]
    print(f"{gpu.name}, driver {pynvml.nvmlSystemGetDriverVersion()}, {inventory.mode(gpu)} compute mode")
    precision, card = Device("cuda").fastest_precision(), torch.cuda.get_device_properties(0)
    print(f"{card.total_memory / 2**30:.0f} GiB, sm_{card.major}{card.minor}, training in {precision}")


if __name__ == "__main__":
    main()
