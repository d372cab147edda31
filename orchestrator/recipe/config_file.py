"""Options in a YAML or JSON file: a recipe's `config.yaml`, or a `--configfile`."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from orchestrator.corpus.lines import read_whole_lines
from orchestrator.errors import InputError

_ADVICE = "Write `name: value` lines."


def read_config(path: Path) -> dict[str, Any]:
    names_in_file(path)
    if not isinstance(values := _parse(path) or {}, dict):
        raise InputError(path, None, f"it holds no options. {_ADVICE}")
    return {str(name): value for name, value in values.items()}


def names_in_file(path: Path) -> list[str]:
    """Refuses a name that is there twice, of which YAML's readers keep the last without a word."""
    text = _text_of(path)
    if pasted := re.search(r"(?m)^\w+:\xa0", text):
        problem = "a no-break space (U+00A0) follows the colon. Type a plain space."
        raise InputError(path, _line_at(text, pasted.start()), problem)
    try:
        # Only its tabs keep JSON from being YAML.
        root = yaml.compose(text.replace("\t", " "), yaml.SafeLoader)
    except yaml.YAMLError:
        return []
    lines: dict[str, int] = {}
    for key, _ in root.value if isinstance(root, yaml.MappingNode) else ():
        name, line = str(key.value), key.start_mark.line + 1
        if name in lines:
            raise InputError(path, line, f"{name} is also set on line {lines[name]}. Remove one of them.")
        lines[name] = line
    return list(lines)


def _parse(path: Path) -> Any:
    """In Snakemake's order."""
    text = _text_of(path)
    with suppress(ValueError):
        return json.loads(text)
    try:
        return yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        raise InputError(path, mark.line + 1 if mark else None, f"{error.problem}. {_ADVICE}") from None
    except yaml.reader.ReaderError as error:
        problem = f"it has the control character U+{error.character:04X}. Remove it."
        raise InputError(path, _line_at(text, error.position), problem) from None
    except ValueError as error:
        raise InputError(path, None, f"a value looks like a date, but {error}. Put it in quotes.") from None


def _text_of(path: Path) -> str:
    return "".join(f"{line}\n" for line in read_whole_lines(path))


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
