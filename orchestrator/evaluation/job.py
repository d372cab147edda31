"""The worker's side: the dev objective and WER of one checkpoint, each on its sample of the dev set."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from orchestrator.corpus.table import read_table
from orchestrator.decode.dispatch import minibatches
from orchestrator.decode.forward import run_network
from orchestrator.decode.searchers import Search
from orchestrator.decode.sweep import middle_of_grid
from orchestrator.egs.pieces import evenly_spaced
from orchestrator.evaluation.background import EvaluateTask
from orchestrator.evaluation.budget import OBJECTIVE, WER
from orchestrator.registry import OBJECTIVES
from orchestrator.runtime.worker_state import WorkerState
from orchestrator.scoring.alignment import format_wer, score
from orchestrator.slots.worker import JobContext
from orchestrator.train.job import validate

_FEWEST_UTTERANCES = 8
# On Mini LibriSpeech, the search's time is about in proportion to this.
_NARROW_MAX_ACTIVE = 1000


def evaluate(worker: WorkerState, task: EvaluateTask, context: JobContext) -> dict[str, Any]:
    start, options = time.time(), task.options
    grant, sample = task.grant, dict(task.sample)
    criterion = OBJECTIVES[options.objective].criterion
    sample["of"] = criterion.dev_size(task)
    most = min(sample["of"], options.wer_utterances)
    found: dict[str, Any] = {"wer": None, "errors": None}

    def objective_of(utterances: int) -> float:
        return float(validate(worker, task, context, utterances)["objective"])

    began = time.process_time()
    if (objective := criterion.evaluate(worker, task, context)) is None:
        if OBJECTIVE not in sample:
            sample[OBJECTIVE] = _within(_affordable(objective_of, grant[OBJECTIVE], most), most)
        objective = objective_of(sample[OBJECTIVE])
    seconds = {OBJECTIVE: time.process_time() - began}

    if WER in grant:
        began = time.process_time()
        errors_of = partial(_count_errors, worker, task, context)
        if WER not in sample:
            narrow = min(options.max_active, _NARROW_MAX_ACTIVE)
            count = _affordable(partial(errors_of, narrow), grant[WER], most)
            sample[WER] = _within(count, most)
            narrows = narrow < options.max_active and Search.of(options).kind != "greedy"
            if narrows and count * narrow < most * options.max_active:
                sample["max_active"] = narrow
        found = errors_of(sample.get("max_active", options.max_active), sample[WER])
        seconds[WER] = time.process_time() - began
    return {
        "objective": objective if math.isfinite(objective) else None,
        **found,
        "sample": sample,
        "cpu_seconds": seconds,
        "start": start,
        "end": time.time(),
    }


def _affordable(measure: Callable[[int], object], seconds: float, most: int) -> float:
    """How many utterances can be measured in so many CPU seconds."""
    measure(1)  # which loads what later ones find ready
    began, tried = time.process_time(), min(most, _FEWEST_UTTERANCES // 2)
    measure(tried)
    return tried * seconds / max(time.process_time() - began, 1e-3)


def _within(count: float, most: int) -> int:
    return int(min(max(count, _FEWEST_UTTERANCES), most))


def _count_errors(
    worker: WorkerState,
    task: EvaluateTask,
    context: JobContext,
    max_active: int,
    utterances: int,
) -> dict[str, Any]:
    network, description = worker.trained_network(task.model)
    features = worker.features(task.features, description)
    text = worker.keep("text", task.text, lambda: read_table(task.text, str.split))
    search = replace(Search.of(task.options), max_active=max_active)
    searcher = worker.keep("searcher", (task.graph, search), lambda: search.open(task.graph))
    weights = middle_of_grid(task.options)
    rows = evenly_spaced(len(features), utterances)
    requests = [rows[chosen] for chosen in minibatches(features.frames[rows])]
    hypotheses = {}
    scored = run_network(worker, network, features.__getitem__, requests, context)
    for row, (words,) in searcher.decode_all(scored, [weights]):
        hypotheses[features.ids[row]] = words
        context.heartbeat()
    counts = score({utterance: text[utterance] for utterance in hypotheses}, hypotheses)
    context.log(format_wer(counts).rstrip())
    return {**counts.fields(), **asdict(weights)}
