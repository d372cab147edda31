"""Logs in the words that chain_dir_info.pl and generate_plots.py look for, and `accuracy.report`."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.base.files import atomic_writer, write_text
from orchestrator.base.records import read_records
from orchestrator.base.tensors import Array
from orchestrator.experiment.checkpoints import Checkpoints
from orchestrator.experiment.model_file import read_model
from orchestrator.experiment.paths import Experiment
from orchestrator.kaldi.nnet3.nodes import INPUT, IVECTOR, OUTPUT, XENT
from orchestrator.kaldi.nnet3.weights import Layout, tensor_name

# log_parse.py takes a line only if it seems to come from this place in Kaldi.
_PLACE = "LOG (nnet3-chain-compute-prob[korch]:PrintTotalStats():nnet-chain-diagnostics.cc:0)"
_PERCENTILES = "0,1,2,5 10,20,50,80,90 95,98,99,100"


def write_probabilities(path: Path, sums: Sequence[float], has_xent: bool) -> None:
    """From the sums of `loss.diagnose`."""
    frames, objective, l2, xent = sums[0], *(each / sums[0] for each in sums[1:])
    figures = {XENT: f"{xent:g}"} if has_xent else {}
    figures[OUTPUT] = f"{objective:g} + {l2:g} = {objective + l2:g}" if l2 else f"{objective:g}"
    text = "{} Overall log-probability for '{}' is {} per frame, over {:g} frames."
    _write(path, [text.format(_PLACE, name, figure, frames) for name, figure in figures.items()])


def write_progress(
    experiment: Experiment, iteration: int, after: Mapping[str, Array], description: Mapping[str, Any]
) -> None:
    """The network's size, its ReLUs' statistics, and how far each layer has moved in an iteration."""
    # Any that are there are of an earlier model with this number.
    for name in ("train", "valid"):
        (experiment.logs / f"compute_prob_{name}.{iteration}.log").unlink(missing_ok=True)
    before = read_model(Checkpoints(experiment.models).model(iteration - 1)).tensors
    layout, lines, changes, sizes, parameters = Layout.of(description), [], {}, {}, 0
    for name in layout.components:
        component = description["components"][name]
        if "LearningRate" in component:
            keys = [key for key in (tensor_name(name, "weight"), tensor_name(name, "bias")) if key in after]
            changes[name] = np.sqrt(sum(np.square(after[key] - before[key]).sum() for key in keys))
            sizes[name] = np.sqrt(sum(np.square(before[key]).sum() for key in keys))
            parameters += sum(after[key].size for key in keys)
        elif component["kind"] == "RectifiedLinear":
            count, *sums = after[tensor_name(name, "sums")]
            values, slopes = (_summary(each / np.maximum(count, 1)) for each in sums)
            lines.append(
                f"component name={name} type=RectifiedLinearComponent, value-avg={values}, deriv-avg={slopes}"
            )
    lines.append(f"num-parameters: {parameters}")
    for kind, name in (("input", INPUT), ("input", IVECTOR), ("output", OUTPUT)):
        lines += [f"{kind}-node name={name} dim={layout.nodes[name].dim}"] if name in layout.nodes else []
    relative = {name: change / (sizes[name] or change or 1) for name, change in changes.items()}
    for title, figures in (("Parameter differences", changes), ("Relative parameter differences", relative)):
        listed = " ".join(f"{name}:{figure:g}" for name, figure in figures.items())
        lines.append(f"LOG (korch) {title} per layer are [ {listed} ]")
    _write(experiment.logs / f"progress.{iteration}.log", lines)


def _summary(values: Array) -> str:
    points = np.percentile(values, list(map(int, re.split("[ ,]", _PERCENTILES))))
    listed = re.sub(r"\d+", "{:.3g}", _PERCENTILES).format(*points)
    return f"[percentiles({_PERCENTILES})=({listed}), mean={values.mean():.3g}, stddev={values.std():.3g}]"


def _write(path: Path, lines: Sequence[str]) -> None:
    with atomic_writer(path, durable=False) as stream:
        stream.writelines(f"{line}\n".encode() for line in lines)


def write_accuracy_report(experiment: Experiment) -> None:
    """A row for each iteration whose first model has been measured."""
    seconds: dict[int, float] = defaultdict(float)
    for job in read_records(experiment.jobs):
        seconds[job["iteration"]] = max(seconds[job["iteration"]], job["end"] - job["start"])
    lines = ["%Iter\tduration\ttrain_objective\tvalid_objective\tdifference"]
    for iteration, duration in sorted(seconds.items()):
        logs = [experiment.logs / f"compute_prob_{name}.{iteration}.log" for name in ("train", "valid")]
        if all(map(Path.exists, logs)):
            train, valid = (float(re.findall(r"'output' is (\S+)", log.read_text())[0]) for log in logs)
            lines.append(f"{iteration}\t{duration:.1f}\t{train:g}\t{valid:g}\t{valid - train:g}")
    lines.append(f"Total training time is {timedelta(seconds=round(sum(seconds.values())))}")
    write_text(experiment.root / "accuracy.report", "\n".join([*lines, ""]))
