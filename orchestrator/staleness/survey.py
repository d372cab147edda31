"""Decides what a run has to do, and why. It changes nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import KorchError
from orchestrator.experiment.digests import Digests
from orchestrator.experiment.paths import Experiment
from orchestrator.experiment.stamps import GRAPH, LAST_BLOCK, Facts, Stamp, Stamps, read_facts
from orchestrator.options import STAGES, Options, names_in
from orchestrator.stages.data import DATA
from orchestrator.stages.facts import PATHS, describe_change, differences, is_setting
from orchestrator.stages.features import extract
from orchestrator.stages.step import TRAINING_START, Step, position
from orchestrator.stages.train import MODEL_FACTS, TRAINING_FACTS
from orchestrator.staleness.causes import Causes
from orchestrator.staleness.previous import Wanted, pending_restore, previous_trainings


@dataclass
class Survey:
    facts: dict[str, Any]
    """What the results will have been made from."""
    pending: dict[str, str | None] = field(default_factory=dict)
    """The steps to run, and why. A step that has simply not run yet needs no reason."""
    restart: int | None = None
    """The iteration that training goes back to."""
    replaces_model: str | None = None
    """Why a trained model gives way to one that is trained again, or made from other facts."""
    wanted: Wanted = "same facts"
    """Which of the trainings that were set aside may come back, in place of a restart from the beginning."""
    remarks: list[str] = field(default_factory=list)

    def explain(self, steps: Sequence[Step]) -> list[str]:
        stages: dict[str, set[str]] = {}
        for step in steps:
            if reason := self.pending.get(step.name):
                stages.setdefault(reason, set()).add(step.stage)
        lines = [f"redoing {', '.join(s for s in STAGES if s in own)}: {why}" for why, own in stages.items()]
        return lines + self.remarks


def owes_to_training(step: Step) -> bool:
    """The graph belongs to decoding, but is made before training."""
    return position(step.stage) >= TRAINING_START and step.name != GRAPH


class Surveyor:
    def __init__(
        self,
        experiment: Experiment,
        options: Options,
        facts: Facts,
        digests: Digests,
        refitted: Sequence[str] = (),
        sets: Mapping[str, Sequence[Utterance]] | None = None,
    ) -> None:
        """The `refitted` options have only followed a change of the training data."""
        self._refitted = refitted
        self._experiment, self._options, self._now, self._digests = experiment, options, facts, digests
        self._stamps = Stamps(experiment)
        self._before = read_facts(experiment)
        self._causes = Causes(experiment, options, sets or {})
        self._restoring = pending_restore(experiment, facts)
        self._kept = [] if self._restoring else experiment.checkpoints.kept()
        self._trained = any(self._kept) or (experiment.final.exists() and not self._restoring)
        self._start = None if options.stage is None else position(options.stage)
        self._stops_early = options.exit_stage is not None and position(options.exit_stage) <= TRAINING_START

    def survey(self, steps: Sequence[Step]) -> Survey:
        survey = Survey(dict(self._now))
        self._refuse_empty_span()
        self._refuse_silent_retraining()
        self._choose_restart(survey)
        if self._trained and ((changed := self._changed(MODEL_FACTS)) or survey.restart is not None):
            survey.replaces_model = self._cause(changed) if changed else f"stage={self._options.stage}"
        last_block = next(step for step in steps if step.name == LAST_BLOCK)
        trained_through = self._judge(last_block, survey)[0]
        for step in steps:
            current, reason = self._judge(step, survey)
            # Once training is through, it does not matter how it would be cut into blocks today.
            if not current and not (trained_through and step.is_block):
                survey.pending[step.name] = reason
        for step in steps:
            if step.part_of and step.part_of not in survey.pending:
                survey.pending.pop(step.name, None)
        self._excuse_moved_audio(steps, survey)
        return survey

    def _changed(self, names: Sequence[str]) -> list[str]:
        return differences(names, self._before or {}, self._now)

    def _describe(self, changed: Sequence[str]) -> list[str]:
        return [describe_change(fact, self._before or {}, self._now) for fact in changed]

    def _cause(self, changed: Sequence[str]) -> str:
        asked = [fact for fact in changed if fact not in self._refitted]
        return self._causes.of(asked or changed, self._before or {}, self._now)

    def _earlier_training(self) -> Path | None:
        """One that was set aside, and was made from today's facts."""
        trainings = previous_trainings(self._experiment)
        return next(
            (kept.root for kept, then in trainings if not differences(TRAINING_FACTS, then, self._now)), None
        )

    def _refuse_empty_span(self) -> None:
        stage, exit_stage = self._options.stage, self._options.exit_stage
        if stage is not None and exit_stage is not None and position(exit_stage) <= position(stage):
            raise KorchError(
                f"exit_stage={exit_stage} stops the run before stage={stage}, so results would be removed "
                "and none made. Give a later exit_stage, or leave one of them out."
            )

    def _refuse_silent_retraining(self) -> None:
        if not self._trained or (self._start is not None and self._start <= TRAINING_START):
            return
        ways = "add stage=train to train again from the start, or give another exp= to keep both"
        if self._before is None:
            raise KorchError(
                f"{self._experiment.root} holds a trained model, but {self._stamps.directory} no longer "
                f"tells what it was trained from. Restore that folder, {ways}."
            )
        changed = [fact for fact in self._changed(TRAINING_FACTS) if fact not in self._refitted]
        can_go_on = set(changed) <= set(names_in("train"))
        midway = self._start is not None and self._start.stage == "train"
        if not can_go_on if midway else any(map(is_setting, changed)) and not self._earlier_training():
            if can_go_on:
                ways = f"add stage=N to go on from iteration N (at most {max(self._kept, default=0)}), {ways}"
            raise KorchError(
                f"{self._experiment.root} holds a model that was trained differently:\n"
                + "".join(f"  {line}\n" for line in self._describe(changed))
                + f"Nothing was changed. Go back to what it was trained with, {ways}."
            )

    def _choose_restart(self, survey: Survey) -> None:
        if self._start is not None and self._start.stage == "train" and self._start.iteration:
            asked = self._start.iteration
            survey.restart = max((kept for kept in self._kept if kept <= asked), default=0)
            survey.wanted = "none"
            if survey.restart < asked:
                fate = "was cleaned up" if asked < max(self._kept, default=0) else "has not been trained"
                survey.remarks.append(
                    f"the model before iteration {asked} {fate}, so training goes on from iteration "
                    f"{survey.restart}, the nearest that is kept"
                )
        elif self._start is not None and self._start <= TRAINING_START:
            survey.restart, survey.wanted = 0, "same egs" if self._stops_early else "none"
        elif self._changed(TRAINING_FACTS) or self._restoring:
            survey.restart, survey.wanted = 0, self._restoring or "same facts"
            if survey.wanted == "same facts" and (earlier := self._earlier_training()):
                survey.remarks.append(
                    f"the training in {earlier} fits, and comes back once the egs are there"
                )
        elif any(self._kept) and self._stamps.read(LAST_BLOCK) is None:
            survey.remarks.append(f"training carries on from iteration {self._kept[-1]}")

    def _judge(self, step: Step, survey: Survey) -> tuple[bool, str | None]:
        """Whether the step's result stands; and if not, the reason for doing it again."""
        stamp = self._stamps.read(step.name)
        if stamp is None or self._before is None:
            return False, None
        if changed := self._changed([fact for fact in step.facts if fact != PATHS]):
            return False, self._cause(changed)
        if self._is_forced(step, stamp, survey):
            return False, f"stage={self._options.stage}"
        if self._restoring and owes_to_training(step):
            return False, None
        if stamp.notes.get("exit_stage", self._options.exit_stage) != self._options.exit_stage:
            return False, None
        for leader in step.follows:
            if leader in survey.pending:
                return False, survey.pending[leader]
        damage = self._stamps.find_damage(stamp, self._digests)
        return damage is None, damage

    def _is_forced(self, step: Step, stamp: Stamp, survey: Survey) -> bool:
        if self._start is None:
            return False
        if step.stage == "train" and survey.restart:
            return step.name == LAST_BLOCK or bool(stamp.notes.get("end", 0) > survey.restart)
        if step.name == GRAPH and (self._stops_early or self._start.stage in ("train", "combine")):
            return False
        return position(step.stage).rank >= self._start.rank

    def _excuse_moved_audio(self, steps: Sequence[Step], survey: Survey) -> None:
        """The data directories say where the audio is, which matters only once it is read again."""
        if DATA in survey.pending or not self._changed([PATHS]):
            return
        if any(step.work is extract and step.name in survey.pending for step in steps):
            survey.pending[DATA] = self._describe([PATHS])[0]
        elif self._before:
            survey.facts[PATHS] = self._before[PATHS]
