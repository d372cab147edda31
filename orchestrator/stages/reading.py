"""What steps read from outside their experiment. Each works from what the run began with, or stops."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from orchestrator.base.console import say, warn
from orchestrator.base.files import write_text
from orchestrator.corpus.data_dir import source_files
from orchestrator.corpus.problems import Problems, abridged, in_order
from orchestrator.corpus.utterance import Utterance
from orchestrator.experiment.digests import ChangedError, Digests, digest_lines
from orchestrator.experiment.paths import Experiment
from orchestrator.experiment.pins import write_pins
from orchestrator.experiment.stamps import read_facts
from orchestrator.options import Options
from orchestrator.recipe.init_model import network_file
from orchestrator.recipe.resolve import Inputs
from orchestrator.registry import OBJECTIVES
from orchestrator.stages import facts
from orchestrator.stages.step import Step

FIRST_MODEL = "first_model"
"""A reader that is no step. Only one job reads `init_model`, which may be trained anew after that."""

_SHOWN_OF_A_KIND = 3


def named_files(options: Options, inputs: Inputs) -> dict[str, list[Path]]:
    """By what a step `reads`. A file that is not there may still matter, by appearing."""
    files: dict[str, list[str | Path | None]] = {
        facts.LEXICON: [inputs.spelling.path if inputs.spelling else None],
        facts.LM: [
            inputs.lm,
            *options.lm_texts,
            *(inputs.carried.graph.glob("[!.]*") if inputs.carried else ()),
        ],
        facts.INIT_MODEL: [options.init_model and network_file(options.init_model)],
    }
    found = {what: [Path(path) for path in paths if path] for what, paths in files.items()}
    return found | OBJECTIVES[options.objective].named_files(options, inputs.sets)


def pin_inputs(
    experiment: Experiment,
    steps: Iterable[Step],
    files: Mapping[str, Sequence[Path]],
    sets: Mapping[str, Sequence[Utterance]],
    digests: Digests,
) -> None:
    """`digests` has seen every file, before anything was read from it."""

    def paths_of(step: Step) -> Iterator[Path]:
        for what in step.reads:
            if what == facts.audio(step.set):
                members = sets[step.set]
                start, end = (len(members) * bound // step.parts for bound in (step.part, step.part + 1))
                for each in {each.features or each.audio: each for each in members[start:end]}.values():
                    yield from source_files(each)
            yield from files.get(what, ())

    def pins(paths: Iterable[Path]) -> dict[str, tuple[str, str]]:
        return {path: digests.pin(path) for path in dict.fromkeys(map(os.fspath, map(Path.absolute, paths)))}

    readers = {step.name: paths_of(step) for step in steps} | {FIRST_MODEL: files[facts.INIT_MODEL]}
    write_pins(experiment, ((reader, pins(paths)) for reader, paths in readers.items()))


def digest_lists(sets: Mapping[str, Sequence[Utterance]]) -> str:
    """A recipe's script may read any files, so the lists are judged by what was read from them."""
    here = os.getcwd()  # which may have another name on a cluster's node
    return digest_lines(f"{name} {each}".replace(here, "") for name, own in sets.items() for each in own)


def check_module(experiment: Experiment, digest_of: Callable[[str], str]) -> None:
    """A user's module is judged by its code, so that its comments may be edited while it trains."""
    known = read_facts(experiment) or {}
    if facts.MODEL_SOURCE in known and digest_of(known["model"]) != known[facts.MODEL_SOURCE]:
        raise ChangedError(f"the source of {known['model']}")


def tell_warnings(problems: Problems, experiment: Experiment) -> None:
    listing = experiment.logs / "check.log"
    write_text(listing, "".join(f"{problem}\n" for problem in in_order(problems.warnings)))
    lines = list(abridged(problems.warnings, _SHOWN_OF_A_KIND))
    for line in lines:
        warn(line)
    if not set(lines).issuperset(map(str, problems.warnings)):
        say(f"{listing} has every warning")
