"""All that korch knows of what older releases stored. It is applied as a file is read."""

from pathlib import Path
from typing import Any

from orchestrator.experiment.paths import Experiment

DEFAULTS = "the defaults"
"""The fact that holds the defaults which an experiment was started with."""

# Only version 1 of the facts has this one.
_MARK_OF_VERSION_1 = "the way that the corpus is read"
# Newer options whose default is not how version 1 behaved.
_BEHAVIOUR_OF_VERSION_1 = {
    "unknown_words": "leave_out",
    "case_sensitive": True,
    "tokenization": "literal",
    "init_vocabulary": False,
    "open_vocabulary": False,
}
_NNET2_OF_VERSION_1 = {"max_relative_change": 0.0}


def folders_of_sets(experiment: Experiment) -> set[Path]:
    """Version 1 claimed no places, but it left the shards' folders of every set that it ever had."""
    names = [each.name for each in experiment.root.glob("data/*")]
    places = experiment.data, experiment.features, experiment.decoding
    return {place(name) for name in names if experiment.data_shard(name, 0).exists() for place in places}


def migrate_facts(facts: dict[str, Any]) -> dict[str, Any]:
    if facts.pop(_MARK_OF_VERSION_1, None) is not None:
        stored = facts[DEFAULTS]
        before = _NNET2_OF_VERSION_1 if facts["objective"] == "ce" else _BEHAVIOUR_OF_VERSION_1
        facts[DEFAULTS] = {"options": before | stored["options"], "fitted_to": stored["fitted_to"]}
        if facts["objective"] == "ce":
            # Or the training would count as done with today's default.
            facts |= _NNET2_OF_VERSION_1
    return facts
