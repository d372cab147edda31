"""The defaults that an experiment was started with. It keeps them, whatever later releases prefer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.options import Options, default_of, names_in
from orchestrator.recipe.tables import first_defaults, first_recipes, shipped_recipes

FACT = "the defaults"
"""They are stored among the facts, and no step depends on them."""

Values = Mapping[str, Any]


@dataclass(frozen=True)
class Defaults:
    options: dict[str, Any]
    recipes: dict[str, dict[str, Any]]
    """What korch itself had put in the recipe, as against the user's edits."""
    fitted_to: int | None
    """The number of training utterances. 0: none were seen yet. None: these defaults are never fitted."""


def kept_names() -> list[str]:
    """The options whose default bears on a result."""
    files = {name for name in names_in("input") if Options.model_fields[name].default in (None, [])}
    return [name for name in Options.model_fields if name not in {"exp", *files, *names_in("running")}]


def todays_defaults(options: Options) -> Defaults:
    names = [name for name in kept_names() if name not in options.unused()]
    recipes = {name: values for name, values in shipped_recipes().items() if name == options.recipe}
    return Defaults({name: default_of(name, options.objective) for name in names}, recipes, 0)


def borrowing(defaults: Defaults, lenders_facts: Values | None) -> Defaults:
    """A new experiment finds words in the lexicon as the one whose egs it uses did by default."""
    if lenders_facts is None:
        return defaults
    theirs = first_defaults(lenders_facts["objective"]) | lenders_facts.get(FACT, {}).get("options", {})
    lent = {name: theirs[name] for name in ("unknown_words", "case_sensitive") if name in defaults.options}
    return replace(defaults, options=defaults.options | lent)


def recall(facts: Values, recipe: str | None, own: Values, given: Values) -> tuple[Defaults, Values] | None:
    """The experiment's defaults, and its recipe's options `own` without what releases have changed since.

    Another objective or model has other defaults, so it starts afresh.
    """
    stored = Defaults(**facts[FACT]) if FACT in facts else Defaults({}, first_recipes(), None)
    defaults = {**first_defaults(facts["objective"]), **stored.options}
    recipes = {}
    if recipe is not None:
        now = shipped_recipes().get(recipe, {})
        then = stored.recipes.get(recipe, now)
        before = {name: then.get(name, defaults.get(name)) for name in {*then, *now}}
        undone = {
            name
            for name, value in before.items()
            if own.get(name) == now.get(name) != then.get(name) and facts.get(name, value) == value
        }
        own, recipes[recipe] = (_taking(undone, then, values) for values in (own, now))
    values = {**defaults, **own, **given}
    if any(values[name] != facts[name] for name in ("objective", "model")):
        return None
    # An option that a later release has dropped is of no more concern.
    known = {name: value for name, value in defaults.items() if name in Options.model_fields}
    return Defaults(known, recipes, stored.fitted_to), own


def _taking(names: set[str], source: Values, rest: Values) -> dict[str, Any]:
    kept = {name: value for name, value in rest.items() if name not in names}
    return kept | {name: value for name, value in source.items() if name in names}
