"""`config.yaml` and `environment.json`: the options, versions and hardware of the latest run."""

import platform
from importlib.metadata import version
from pathlib import Path

import yaml

from orchestrator.base.files import write_record, write_text
from orchestrator.experiment.paths import Experiment
from orchestrator.options import Options
from orchestrator.slots.cpus import usable_cores
from orchestrator.slots.inventory import Inventory, UnusableGpusError

FORMAT_VERSION = 1

_PACKAGES = ("kaldi-orchestrator", "torch", "numpy", "snakemake", "kaldi-native-fbank", "soxr", "kaldifst")


def write_provenance(experiment: Experiment, options: Options) -> None:
    # Without the stages and what has no meaning here, so that any release takes this file as --configfile.
    values = options.model_dump(mode="json", exclude={"stage", "exit_stage", *options.unused()})
    text = yaml.safe_dump(values, sort_keys=False, default_flow_style=None)
    for path in (experiment.config, experiment.config_as_written):
        write_text(path, text)
    environment = {
        "versions": {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}},
        "host": platform.node(),
        "platform": platform.platform(),
        "cpu": _cpu_model(),
        "cores": usable_cores(),
        "gpus": _gpu_models(),
    }
    write_record(experiment.environment, FORMAT_VERSION, environment)


def _cpu_model() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def _gpu_models() -> dict[str, str]:
    try:
        return {gpu.uuid: gpu.name for gpu in Inventory().visible}
    except UnusableGpusError:
        return {}
