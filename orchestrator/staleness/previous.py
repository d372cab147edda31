"""`previous/N`: training that was replaced, kept as an experiment without its data, features and egs.

A folder is made of links and copies, and gets its name last. It never changes after that, not even when its
training comes back. So whenever a run is killed, the training is whole in one place at least.
"""

import filecmp
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from orchestrator.base.files import (
    PARTIAL_SUFFIX,
    copy_file,
    link_file,
    read_record_or_empty,
    sync_directory,
    write_record,
)
from orchestrator.corpus.table import read_table
from orchestrator.errors import DamagedFileError
from orchestrator.experiment.last_run import stored_plan
from orchestrator.experiment.migrate import DEFAULTS
from orchestrator.experiment.paths import DEV, TRAIN, Experiment
from orchestrator.experiment.stamps import Facts, Stamps, read_facts
from orchestrator.monitor.run_state import record_ending
from orchestrator.options import Options
from orchestrator.recipe.autotune import Fit
from orchestrator.registry import OBJECTIVES
from orchestrator.stages.facts import PATHS, differences
from orchestrator.stages.train import TRAINING_FACTS

FORMAT_VERSION = 1

Wanted = Literal["same facts", "same egs", "none"]
"""Which training may come back. Whoever has the features made again asks for more than the same facts."""


def previous_trainings(experiment: Experiment) -> Iterator[tuple[Experiment, Facts]]:
    """Newest first, with what each was made from. Older releases kept bare weights, which tell nothing."""
    for number in sorted(_numbers(experiment), reverse=True):
        kept = Experiment(experiment.previous / str(number))
        if facts := read_facts(kept):
            yield kept, facts


def as_fitted_before(fit: Fit, experiment: Experiment) -> Fit:
    """Training data that returns gets the defaults that it had, which another release may have fitted."""
    for _, then in previous_trainings(experiment) if fit.fresh else ():
        theirs, ours = then[DEFAULTS], (fit.options.objective, fit.options.model, fit.defaults.fitted_to)
        if (then["objective"], then["model"], theirs["fitted_to"]) == ours:
            values = {
                name: value
                for name, value in theirs["options"].items()
                if name not in fit.options.chosen and fit.defaults.options.get(name, value) != value
            }
            defaults = replace(fit.defaults, options=fit.defaults.options | values)
            fresh = tuple(dict.fromkeys([*fit.fresh, *values]))
            return replace(fit, options=fit.options.model_copy(update=values), defaults=defaults, fresh=fresh)
    return fit


def pending_restore(experiment: Experiment, now: Facts | None = None) -> Wanted | None:
    """While there is one, any training in the experiment's own folder is half removed or half restored."""
    if not _request_file(experiment).exists():
        return None
    asked = read_record_or_empty(_request_file(experiment), FORMAT_VERSION)
    if not asked or (now and differences(TRAINING_FACTS, asked["facts"], now)):
        return "same facts"
    wanted: Wanted = asked["wanted"]
    return wanted


def request_restore(experiment: Experiment, wanted: Wanted, facts: Facts) -> None:
    write_record(_request_file(experiment), FORMAT_VERSION, {"wanted": wanted, "facts": facts})


def end_restore(experiment: Experiment) -> None:
    _request_file(experiment).unlink()
    sync_directory(experiment.stamps)


def set_aside(experiment: Experiment, cause: str) -> Path:
    """It removes nothing."""
    models, facts = _models(experiment), read_facts(experiment)
    for kept, theirs in previous_trainings(experiment):
        is_alike = facts and not differences(facts.keys() - {PATHS, DEFAULTS}, theirs, facts)
        if is_alike and all(_are_same(path, kept.place_of(path, experiment)) for path in models):
            return kept.root
    kept = Experiment(experiment.previous / f".new{PARTIAL_SUFFIX}")
    shutil.rmtree(kept.root, ignore_errors=True)
    stamps = Stamps(experiment)
    bulk = experiment.data(TRAIN).parent, experiment.root / "features", experiment.root / "egs"
    results = [path for name in stamps.names() for path in stamps.products(name)]
    for path in [*results, *models, experiment.kaldi_model, experiment.best]:
        if not any(map(path.is_relative_to, bulk)):
            link_file(path, kept.place_of(path, experiment))
    # These are written to in place, so a link would not keep them as they are.
    done = [*map(stamps.path, stamps.names()), *experiment.stamps.glob("facts*.json")]
    said = [experiment.config, experiment.environment, experiment.run_plan]
    for path in [*done, *said, *experiment.records(), *experiment.own_logs()]:
        copy_file(path, kept.place_of(path, experiment), durable=path.suffix != ".log")
    record_ending(kept, "stopped", f"It was set aside: {cause}.")
    _complete(kept, experiment)
    for each, _, _ in os.walk(kept.root):
        sync_directory(Path(each))
    folder = kept.root.rename(experiment.previous / str(max(_numbers(experiment), default=0) + 1))
    sync_directory(experiment.previous)
    sync_directory(experiment.root)
    return folder


def _request_file(experiment: Experiment) -> Path:
    return experiment.stamps / "restore.json"


def _numbers(experiment: Experiment) -> list[int]:
    return [int(path.name) for path in experiment.previous.glob("*") if path.name.isdecimal()]


def _models(experiment: Experiment) -> list[Path]:
    checkpoints = experiment.checkpoints
    return [path for path in (*map(checkpoints.model, checkpoints.kept()), experiment.final) if path.exists()]


def _are_same(one: Path, other: Path) -> bool:
    return other.exists() and (one.samefile(other) or filecmp.cmp(one, other, shallow=False))


def _complete(kept: Experiment, experiment: Experiment) -> None:
    """Stands in for what an unfinished run has yet to make. No stamp lists it, so it never comes back."""
    # Imported late, since they load the decoder.
    from orchestrator.decode.hypotheses import write_choice
    from orchestrator.decode.sweep import middle_of_grid
    from orchestrator.experiment.model_file import read_model, weights_of, write_model
    from orchestrator.scoring.alignment import measure_of

    if not (plan := stored_plan(kept)):
        return
    options, checkpoints = Options(**plan["options"]), kept.checkpoints
    features = {} if (experiment.data(TRAIN) / "feats.scp").exists() else plan["feature_config"]
    for iteration in reversed(checkpoints.kept()):
        if not kept.final.exists():
            with suppress(DamagedFileError):
                model = read_model(checkpoints.model(iteration))
                write_model(
                    kept.final, weights_of(model), {**model.fields, "features": features}, durable=True
                )
    if options.decodes and kept.graph.exists() and not kept.choice.exists():
        text = experiment.data(DEV) / "text"
        measure = measure_of(read_table(text, str.split)) if text.exists() else "WER"
        write_choice(kept, options, middle_of_grid(options), measure)
    if kept.final.exists():
        OBJECTIVES[options.objective].complete(kept, experiment, options)
