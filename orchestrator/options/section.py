"""Sections of options, the parts that bring them, and which options a choice of parts leaves unused."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar, get_args

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.fields import FieldInfo

from orchestrator.registry import OBJECTIVES, REGISTRIES

if TYPE_CHECKING:
    from orchestrator.options.core import Options

Stage = Literal["data", "features", "egs", "train", "combine", "decode", "score", "report"]
STAGES: tuple[Stage, ...] = get_args(Stage)

Group = Literal["input", "data", "features", "egs", "network", "train", "search", "sweep", "running"]
"""What an option changes. An `input` counts by its content, and `running` changes no result."""


def option(default: Any, group: Group, description: str, **limits: Any) -> Any:
    return Field(default, description=description, json_schema_extra={"group": group}, **limits)


def as_text(value: Any) -> Any:
    """Snakemake and YAML turn `exp=7` into a number, and YAML makes a date of `exp: 2024-01-15`."""
    return str(value) if isinstance(value, int | float | date) and not isinstance(value, bool) else value


def _as_home_path(value: Any) -> Any:
    value = as_text(value)
    return Path(value).expanduser() if isinstance(value, str) and value.startswith("~/") else value


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


def as_mapping(value: Any) -> dict[str, Any]:
    with suppress(yaml.YAMLError):
        value = yaml.load(value, yaml.BaseLoader) if isinstance(value, str) else value
    # YAML reads `{name:value}` as a name with no value.
    if isinstance(value, Mapping | None) and all(str(name).isidentifier() for name in value or ()):
        return {name: _as_written(each) for name, each in (value or {}).items()}
    raise ValueError('a mapping, such as "{name: value, other: value}", with a space after each colon')


def _as_written(value: Any) -> Any:
    """Within a mapping on its command line, Snakemake leaves numbers and truth values as text."""
    if isinstance(value, list):
        return list(map(_as_written, value))
    if isinstance(value, Mapping):
        return {name: _as_written(each) for name, each in value.items()}
    if isinstance(value, str):
        with suppress(ValueError):
            return json.loads(value.lower() if value in ("True", "False") else value)
    return value


_Item = TypeVar("_Item")
CommaList = Annotated[list[_Item], BeforeValidator(_as_list)]
UserPath = Annotated[Path, BeforeValidator(_as_home_path)]


class Section(BaseModel):
    """Some options, each declared with `option`. The user's keys are flat, so `Options` holds them all."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def of(cls, options: "Options") -> Self:
        return cls.model_construct(**{name: getattr(options, name) for name in cls.model_fields})


class Part:
    """What the registry holds. Every run imports each part's module, so keep torch out of that."""

    family = "korch"
    """An objective goes with the other parts of its family."""
    sections: tuple[type[Section], ...] = ()
    """Their options are an error in a run where no part has them."""
    defaults: Mapping[str, Any] = {}
    """Those that it changes when it is chosen. It may so choose a part of a later registry."""

    def check(self, options: "Options") -> None:
        """Raises KorchError if the options do not fit together."""

    @cache  # noqa: B019 (a part is made once)
    def fields(self) -> dict[str, FieldInfo]:
        return {name: field for section in self.sections for name, field in section.model_fields.items()}


def parts_for(objective: str, **chosen: object) -> Iterator[tuple[str, str, Part]]:
    """The option, name and part of all that go with an objective. Of a kind that is `chosen`, only that."""
    own, chosen = OBJECTIVES[objective], {**chosen, OBJECTIVES.option: objective}
    for registry in REGISTRIES:
        choice = chosen.get(registry.option)
        names = [str(choice)] if choice in registry else registry
        for name in names:
            if registry[name].family == own.family or (registry.option, name) in own.guests:
                yield registry.option, name, registry[name]


@cache
def fields_of_parts() -> dict[str, FieldInfo]:
    """Where several families declare a name, the first has it here."""
    found: dict[str, FieldInfo] = {}
    for part in (part for registry in REGISTRIES for part in registry.values()):
        found |= {name: field for name, field in part.fields().items() if name not in found}
    return found


def unused_by(objective: str, model: object = None, **chosen: object) -> set[str]:
    """The options that belong to other parts."""
    parts = parts_for(objective, model=model, **chosen)
    return set(fields_of_parts()).difference(*(part.fields() for *_, part in parts))


def owners_of(name: str, objective: str) -> list[tuple[str, str]]:
    """The parts that go with this objective and have the option, each as an option and its value."""
    return [(kind, choice) for kind, choice, part in parts_for(objective) if name in part.fields()]


def defaults_of_parts(values: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for registry in REGISTRIES:
        if (
            choice := values.get(registry.option) or found.get(registry.option, registry.default)
        ) in registry:
            found |= registry[choice].defaults
    return found
