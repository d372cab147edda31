"""How well word confidences tell a model's wrong words from its right ones.

.venv/bin/python -m benchmarks.confidences [MODEL] [DATA]

DATA is a Kaldi data directory with a `text`. By default it is the experiment's dev set.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks.harness import Comparison, Lacking, run_benchmark
from benchmarks.measure import cpu_seconds
from orchestrator.corpus.table import read_table
from orchestrator.experiment.paths import DEV, Experiment
from orchestrator.inference import Transcriber
from orchestrator.scoring.alignment import GAP, align, score


def transcribed_set(model: str, data: str) -> tuple[Path, dict[str, list[str]]]:
    folder = Path(data) if data else Experiment(Path(model)).data(DEV)
    if not (folder / "text").exists():
        raise Lacking(f"needs a model in {model} and a data directory in {folder}; ./run.sh makes exp/digits")
    return folder, read_table(folder / "text", str.split)


def rightness(references: Mapping[str, Sequence[str]], found: Mapping[str, Sequence[str]]) -> np.ndarray:
    """Of each word that was found, in order."""
    edits = align(references, found)
    return np.array([said == heard for key in found for said, heard in edits[key] if heard != GAP])


def area_under_curve(confidences: np.ndarray, right: np.ndarray) -> float:
    """The chance that a right word is surer than a wrong one. A tie counts half."""
    wrong = np.sort(confidences[~right])
    below = sum(wrong.searchsorted(confidences[right], side).mean() for side in ("left", "right"))
    return float(below / (2 * len(wrong)))


def cross_entropy(chances: np.ndarray | float, right: np.ndarray) -> float:
    return float(-np.log(np.where(right, chances, 1 - chances).clip(1e-3)).mean())


def main(model: str = "exp/digits", data: str = "") -> Comparison:
    folder, references = transcribed_set(model, data)
    transcriber, details = Transcriber(model), {}
    for times in (False, True):
        start = cpu_seconds()
        found = transcriber.data_dir(folder, times=times)
        details[f"CPU seconds {'with' if times else 'without'} confidences"] = cpu_seconds() - start
    hypotheses = {each.id: each.words for each in found}
    right = rightness(references, hypotheses)
    if right.all() or not right.any():
        raise Lacking("needs a set on which the model gets some words right, and some wrong")
    # As they are printed.
    confidences = np.round([confidence for each in found for confidence in each.confidences], 3)
    details |= {"WER": score(references, hypotheses).wer, "words": len(right), "wrong": int((~right).sum())}
    entropies = cross_entropy(confidences, right), cross_entropy(right.mean(), right)
    details["normalised cross-entropy"] = 1 - entropies[0] / entropies[1]
    for low, high in ((0, 0.5), (0.5, 0.9), (0.9, 1.001)):
        if len(own := right[(low <= confidences) & (confidences < high)]):
            details[f"from {low} to {high:.1f}"] = f"{len(own)} words, {own.mean():.1%} right"
    samples = {"korch": [area_under_curve(confidences, right)], "chance": [0.5]}
    return Comparison("AUC", samples, more_is_better=True, details=details)


if __name__ == "__main__":
    run_benchmark(main)
