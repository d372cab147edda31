"""Takes an experiment back to what a survey lets stand. A crash at any point leaves a sound state."""

import itertools
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from orchestrator.base.console import say
from orchestrator.base.files import PARTIAL_SUFFIX, copy_file, is_partial
from orchestrator.experiment.history import History
from orchestrator.experiment.paths import DEV, Experiment
from orchestrator.experiment.stamps import Stamps, step_name, write_facts
from orchestrator.stages.step import Step
from orchestrator.stages.train import COMBINE
from orchestrator.staleness.own_files import doubtful_checkpoints
from orchestrator.staleness.previous import pending_restore, previous_trainings, request_restore, set_aside
from orchestrator.staleness.survey import Survey

_DECODING_STEPS = ("forward.", "search.", "hyp.", "score.")


def rewind(experiment: Experiment, steps: Sequence[Step], survey: Survey) -> None:
    stamps = Stamps(experiment)
    outdated = [step.name for step in reversed(steps) if step.name in survey.pending]
    # A step that is no longer planned misses changes of the facts, so it cannot count as done.
    unplanned = set(stamps.names()) - {step.name for step in steps}
    _keep_edited_config(experiment)
    if COMBINE in survey.pending and not pending_restore(experiment):
        # Training would start from them, or clean them up.
        _set_files_aside(experiment, doubtful_checkpoints(experiment))
    if survey.replaces_model:
        folder = set_aside(experiment, survey.replaces_model)
        say(f"the model so far is kept in {folder}, with its checkpoints: {survey.replaces_model}")
    if survey.restart == 0 and (pending_restore(experiment) or any(previous_trainings(experiment))):
        request_restore(experiment, survey.wanted, survey.facts)
    stamps.retire([*outdated, *unplanned])
    if survey.replaces_model:
        experiment.final.unlink(missing_ok=True)
        experiment.kaldi_model.unlink(missing_ok=True)
    _remove_products(experiment, outdated)
    if COMBINE in survey.pending or step_name("hyp", DEV) in survey.pending:
        _remove_dropped_results(experiment, steps)
    for path in _partial_files(experiment):
        path.unlink(missing_ok=True)
    if survey.restart is not None:
        experiment.checkpoints.rewind(survey.restart)
        History(experiment).rewind(survey.restart)
    if survey.restart == 0:
        for path in [*experiment.records(), *experiment.training_logs()]:
            path.unlink(missing_ok=True)
    # Last: from here on, every stamp and checkpoint that is left counts as made from the new facts.
    write_facts(experiment, survey.facts)


def _keep_edited_config(experiment: Experiment) -> None:
    """The run is about to write it anew, and training that is set aside has to keep its true options."""
    config, written = experiment.config, experiment.config_as_written
    if config.exists() and written.exists() and config.read_bytes() != written.read_bytes():
        _set_files_aside(experiment, [config])
        copy_file(written, config)


def _remove_products(experiment: Experiment, names: Sequence[str]) -> None:
    """Of retired steps. Damage cannot be told from a user's edit, so a file that has changed is kept."""
    retired = Stamps(experiment, retired=True)
    _set_files_aside(experiment, [path for name in names for path in retired.changed_products(name)])
    for name in names:
        for path in retired.products(name):
            path.unlink(missing_ok=True)
    retired.remove(names)


def _remove_dropped_results(experiment: Experiment, steps: Sequence[Step]) -> None:
    """Those of sets that are no longer decoded, which would pass for the new model's or the new search's."""
    names = Stamps(experiment, retired=True).names()
    _remove_products(experiment, [name for name in names if name.startswith(_DECODING_STEPS)])
    decoded = {step.set for step in steps if step.stage == "score"}
    for name in experiment.decoded_sets():
        if name in decoded or not (posteriors := experiment.posteriors(name)).is_dir():
            continue
        if experiment.wer(name).exists():
            # The first release kept no record of a set that was dropped.
            _set_files_aside(experiment, [experiment.decoding(name)])
        else:
            with suppress(OSError):
                posteriors.rmdir()
                experiment.decoding(name).rmdir()


def _partial_files(experiment: Experiment) -> list[Path]:
    """What a crash has left half written. Other folders may hold other experiments, with live runs."""
    pattern = f".*{PARTIAL_SUFFIX}"
    folders = [*experiment.folders(), experiment.stamps, experiment.logs]
    found = [*experiment.root.glob(pattern), *(path for folder in folders for path in folder.rglob(pattern))]
    return list(filter(is_partial, found))


def _set_files_aside(experiment: Experiment, paths: Sequence[Path]) -> None:
    if not paths:
        return
    folder = _new_folder(experiment.previous / "files")
    for path in paths:
        (target := folder / path.relative_to(experiment.root)).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)
        say(f"{path} is in the way, and is kept as {target}")


def _new_folder(parent: Path) -> Path:
    folders = (parent / str(number) for number in itertools.count(1))
    folder = next(folder for folder in folders if not folder.exists())
    folder.mkdir(parents=True)
    return folder
