"""The worker's side: the dev objective and WER of one checkpoint."""

import math
import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from orchestrator.corpus.table import read_table
from orchestrator.decode.batching import minibatches
from orchestrator.decode.forward import run_network
from orchestrator.decode.scoring import format_wer, score
from orchestrator.decode.searchers import Search
from orchestrator.decode.sweep import middle_of_grid
from orchestrator.egs.pieces import evenly_spaced
from orchestrator.options import Options
from orchestrator.slots.worker import JobContext
from orchestrator.train.job import validate
from orchestrator.train.lane import Lane


def evaluate(lane: Lane, payload: Mapping[str, Any], context: JobContext) -> dict[str, Any]:
    start, options = time.time(), Options(**payload["options"])
    objective = validate(lane, payload, context)["objective"]
    errors = (
        _count_errors(lane, payload, options, context) if options.decodes else {"wer": None, "errors": None}
    )
    return {
        "objective": objective if math.isfinite(objective) else None,
        **errors,
        "start": start,
        "end": time.time(),
    }


def _count_errors(
    lane: Lane, payload: Mapping[str, Any], options: Options, context: JobContext
) -> dict[str, Any]:
    network, description = lane.trained_network(payload["model"])
    features = lane.features(payload["features"], description)
    text = lane.keep("text", payload["text"], lambda: read_table(Path(payload["text"]), str.split))
    searcher = lane.keep(
        "searcher", payload["graph"], lambda: Search.of(options).open(Path(payload["graph"]))
    )
    weights = middle_of_grid(options)
    rows = evenly_spaced(len(features), payload["most_utterances"])
    requests = [rows[chosen] for chosen in minibatches(features.frames[rows])]
    hypotheses = {}
    for row, matrix in run_network(lane, network, features.__getitem__, requests, context):
        (hypotheses[features.ids[row]],) = searcher.decode(matrix, [weights])
        context.heartbeat()
    counts = score({utterance: text[utterance] for utterance in hypotheses}, hypotheses)
    context.log(format_wer(counts).rstrip())
    return {**counts.fields(), **asdict(weights)}
