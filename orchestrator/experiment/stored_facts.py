"""The file that says what an experiment was made from."""

from collections.abc import Mapping
from typing import Any

from orchestrator.base.files import read_record, write_record
from orchestrator.errors import DamagedFileError
from orchestrator.experiment.migrate import migrate_facts
from orchestrator.experiment.paths import Experiment

FORMAT_VERSION = 1

Facts = Mapping[str, Any]

# Without the facts, nothing that was trained could be trusted again, so they are stored twice.
_FILES = ("facts.json", "facts.copy.json")


def read_facts(experiment: Experiment) -> dict[str, Any] | None:
    for name in _FILES:
        try:
            facts: dict[str, Any] = read_record(experiment.stamps / name, FORMAT_VERSION)["facts"]
        except (FileNotFoundError, NotADirectoryError, DamagedFileError):
            continue
        return migrate_facts(facts)
    return None


def write_facts(experiment: Experiment, facts: Facts) -> None:
    for name in _FILES:
        write_record(experiment.stamps / name, FORMAT_VERSION, {"facts": facts})
