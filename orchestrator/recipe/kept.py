"""The defaults that an experiment was started with. It keeps them, whatever later releases prefer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.experiment.migrate import DEFAULTS
from orchestrator.options import Options, names_in, option_fields

Values = Mapping[str, Any]


@dataclass(frozen=True)
class Defaults:
    """They are stored among the facts, and no step depends on them."""

    options: dict[str, Any]
    fitted_to: int = 0
    """The number of training utterances, once they have been seen."""


def kept_names() -> list[str]:
    """The options whose default bears on a result."""
    files = {name for name in names_in("input") if option_fields()[name].default in (None, [])}
    return [name for name in option_fields() if name not in {"exp", *files, *names_in("running")}]


def todays_defaults(options: Options, settled: Values) -> Defaults:
    names = [name for name in kept_names() if name not in options.unused()]
    values = {**options.default_values(), **settled}
    return Defaults({name: value for name, value in values.items() if name in names})


def borrowing(defaults: Defaults, lenders_facts: Values | None) -> Defaults:
    """A new experiment reads its words and makes its examples as the one whose egs it uses did."""
    theirs = lenders_facts[DEFAULTS]["options"] if lenders_facts else {}
    lent = {"unknown_words", "case_sensitive", "tokenization", "feature_type", "init_vocabulary"}
    lent.update(names_in("egs"))
    shared = lent & theirs.keys() & defaults.options.keys()
    return replace(defaults, options=defaults.options | {name: theirs[name] for name in shared})


def recall(facts: Values, chosen: Values) -> Defaults | None:
    """Another objective or model has other defaults, so it starts afresh."""
    stored = Defaults(**facts[DEFAULTS])
    values = {**stored.options, **chosen}
    if any(values[name] != facts[name] for name in ("objective", "model")):
        return None
    # An option that a later release has dropped is of no more concern.
    known = {name: value for name, value in stored.options.items() if name in option_fields()}
    return replace(stored, options=known)
