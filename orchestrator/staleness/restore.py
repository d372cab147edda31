"""Brings back training that was set aside, once the egs show that it would be done the same again."""

from pathlib import Path

from orchestrator.base.console import say
from orchestrator.base.files import copy_file, link_file, sync_directory
from orchestrator.experiment.digests import Digests
from orchestrator.experiment.paths import TRAIN, Experiment
from orchestrator.experiment.stamps import LAST_BLOCK, SCHEDULE, Facts, Stamps, read_facts
from orchestrator.stages import facts
from orchestrator.stages.egs import EGS, example_facts
from orchestrator.stages.facts import differences, is_setting
from orchestrator.stages.features import input_facts
from orchestrator.stages.run_plan import RunPlan
from orchestrator.stages.shared_egs import borrowed_products, digest_products
from orchestrator.stages.train import TRAINING_FACTS
from orchestrator.staleness.previous import end_restore, pending_restore, previous_trainings
from orchestrator.staleness.survey import Surveyor, owes_to_training


def restore_training(experiment: Experiment, plan: RunPlan, *, or_begin: bool) -> None:
    """`or_begin` is for the last moment: if nothing comes back now, training starts from the beginning."""
    if not (wanted := pending_restore(experiment)):
        return
    now, ours = read_facts(experiment), digest_products(experiment) | borrowed_products(experiment)
    if now and EGS in ours and wanted != "none":
        for kept, then in previous_trainings(experiment):
            schedule = Stamps(kept).read(SCHEDULE)
            theirs = digest_products(kept) | (schedule.notes.get("borrowed", {}) if schedule else {})
            same = {name for name, digest in ours.items() if theirs.get(name) == digest}
            seen = _by_features(then, now, same, strict=wanted == "same egs")
            changed = set(differences(TRAINING_FACTS, then, seen))
            if EGS in same:
                labels = set(example_facts(TRAIN)) - set(input_facts(TRAIN))
                changed -= {fact for fact in labels if not is_setting(fact)}
            if not changed and (EGS in same or wanted == "same facts"):
                _bring_back(experiment, kept, plan, seen)
                end_restore(experiment)
                say(f"the training in {kept.root} fits these features, egs and options, and is brought back")
                return
    if or_begin:
        end_restore(experiment)


def _by_features(then: Facts, now: Facts, same: set[str], *, strict: bool) -> Facts:
    """Today's facts, with each set's audio judged by the features that came of it."""
    seen = dict(now)
    for name in now[facts.SETS]:
        if name in same:
            seen |= {fact: then.get(fact) for fact in (facts.audio(name), facts.given(name))}
        # The index of ready-made features also differs once they have moved.
        elif strict and then.get(facts.archives(name)) == now[facts.archives(name)]:
            seen[facts.audio(name)] = "what gave other features"
    return seen


def _bring_back(experiment: Experiment, kept: Experiment, plan: RunPlan, seen: Facts) -> None:
    """The checkpoints and their records, and the later results that still stand."""
    checkpoints, steps = kept.checkpoints, list(plan.steps.values())
    # The records go first, since they tell korch's checkpoints from a user's files.
    for path in [*kept.records(), *kept.training_logs()]:
        copy_file(path, experiment.place_of(path, kept), durable=path.suffix != ".log")
    for path in [*map(checkpoints.model, checkpoints.kept()), kept.best]:
        link_file(path, experiment.place_of(path, kept))
    options = plan.options.model_copy(update={"stage": None})
    pending = Surveyor(kept, options, seen, Digests()).survey(steps).pending
    ours, theirs, folders = Stamps(experiment), Stamps(kept), {experiment.root, experiment.models}
    for step in steps:
        if step.name not in pending and owes_to_training(step):
            # Training that is through may have been cut into other blocks.
            name = LAST_BLOCK if step.is_block and not theirs.read(step.name) else step.name
            # The stamp goes first, so that after a kill the next run knows the files as korch's.
            copy_file(theirs.path(name), ours.path(step.name))
            for path in theirs.products(name):
                link_file(path, place := experiment.place_of(path, kept))
                folders.add(place.parent)
            # A user's rule goes by the times, and may have read another model's result since.
            for path in filter(Path.exists, step.outputs):
                path.touch()
    for folder in filter(Path.exists, folders):
        sync_directory(folder)
