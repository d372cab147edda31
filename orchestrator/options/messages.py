"""What a user is told about values that are not valid."""

import difflib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails


def show(value: Any) -> str:
    """A value as it is typed after `--config`."""
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def describe_faults(error: ValidationError, known: Collection[str], files: Mapping[str, Path]) -> str:
    faults: dict[str, list[ErrorDetails]] = {}
    for details in error.errors():
        faults.setdefault(str(details["loc"][0]), []).append(details)
    places = {name: f"{path}: " for name, path in files.items()}
    return "\n".join(places.get(name, "") + _describe(name, each, known) for name, each in faults.items())


def _describe(name: str, faults: list[ErrorDetails], known: Collection[str]) -> str:
    if name not in known:
        nearest = difflib.get_close_matches(name.replace("-", "_").lower(), known, 1, 0.5)
        advice = f"Did you mean {nearest[0]}?" if nearest else "docs/reference/options.md lists the options."
        return f"there is no option {name!r}. {advice}"
    # A union fails once for each of its members.
    expected = ", or ".join(dict.fromkeys(_expectation(fault) for fault in faults))
    if (value := faults[0]["input"]) is None:
        return f"{name} has no value: it should be {expected}."
    return f"{name}={show(value)} is not valid: it should be {expected}."


def _expectation(fault: ErrorDetails) -> str:
    if fault["type"] == "path_type":
        return "a path"
    if fault["type"] == "string_pattern_mismatch":
        return "a word and its phones"
    if fault["type"] in ("bool_parsing", "bool_type"):
        return "true or false"
    if fault["type"] == "too_short":
        return "one value or more"
    if fault["type"] == "value_error":
        return str(fault["ctx"]["error"])
    return fault["msg"].removeprefix("Input should be ").split(", unable")[0].split(", got")[0]
