"""What korch knows of its own defaults and recipes, past and present."""

from functools import cache
from pathlib import Path
from typing import Any

import yaml


@cache
def _read(name: str) -> dict[str, dict[str, Any]]:
    table: dict[str, dict[str, Any]] = yaml.safe_load(Path(__file__).with_name(name).read_bytes())
    return table


def first_defaults(objective: str) -> dict[str, Any]:
    """What each option is in an experiment that has no record of its default."""
    return {**_read("first.yaml")["options"], **_read("first.yaml")["objectives"].get(objective, {})}


def first_recipes() -> dict[str, dict[str, Any]]:
    return _read("first.yaml")["recipes"]


def shipped_recipes() -> dict[str, dict[str, Any]]:
    return _read("shipped_recipes.yaml")
