"""Whether an experiment's latest run is alive, finished, stopped or dead, and why."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from orchestrator.base.files import read_record_or_empty, write_record
from orchestrator.base.wording import format_duration
from orchestrator.errors import KorchError
from orchestrator.experiment.last_run import read_failures, stored_plan
from orchestrator.experiment.live_slots import LiveSlots
from orchestrator.experiment.lock import Ownership
from orchestrator.experiment.paths import Experiment
from orchestrator.experiment.stamps import GRAPH, LAST_BLOCK, SCHEDULE, Stamps, step_name
from orchestrator.monitor.status import RunState, State, Status
from orchestrator.options import STAGES

FORMAT_VERSION = 1

CARRY_ON = "The same command carries on."
_NO_RUN = "No run is going on, and no step has failed."


def look_at(root: Path) -> Status:
    experiment = Experiment(root)
    if not (experiment.stamps.is_dir() or experiment.schedule.is_file()):
        inside = sorted(path.parent for path in root.glob("*/stamps"))
        problem = "is not a korch experiment" if root.exists() else "does not exist"
        advice = f"Did you mean {inside[0]}?" if inside else "Give the directory that a run's exp= names."
        raise KorchError(f"{root} {problem}. {advice}")
    return Status(experiment, find_run_state(experiment))


def find_run_state(experiment: Experiment, *, ended: bool = False) -> RunState:
    """`ended` is for the run itself, which still holds the experiment."""
    # First, since a run that ends meanwhile leaves its stamps before it lets go.
    holder = None if ended else Ownership(experiment).holder()
    plan = stored_plan(experiment)
    steps = plan.get("steps", [])
    stage = _first_open_stage(experiment, steps)
    state: State
    reason, silence = None, format_duration(holder.silence if holder else 0)
    if holder and holder.alive:
        state = "alive"
        if holder.silence:
            reason = f"The run ({holder.name}) has been silent for {silence}. Is it suspended?"
    elif stage is None:
        state = "finished"
    elif ending := read_record_or_empty(_ending(experiment), FORMAT_VERSION):
        state, reason = ending["state"], ending["reason"]
    elif failures := read_failures(experiment):
        state, reason = "dead", "\n".join(failures)
    elif holder:
        state = "dead"
        reason = (
            f"The run ({holder.name}) left no word, and was last seen {silence} ago: "
            f"it was killed, or its host went down. {CARRY_ON}"
        )
    else:
        exit_stage = plan.get("options", {}).get("exit_stage")
        state = "stopped"
        reason = f"The last run ended, with exit_stage={exit_stage}." if exit_stage is not None else _NO_RUN
    sets = {step_name("score", name): name for name in experiment.decoded_sets()}
    return RunState(
        state,
        stage,
        reason,
        _read_options(experiment),
        [sets[step["name"]] for step in steps if step["name"] in sets] if steps else [*sets.values()],
        max(1, sum(map(_is_block, steps))),
        bool(plan.get("enrolment")),
        experiment.run_plan.stat().st_mtime if plan else 0.0,
    )


def record_ending(experiment: Experiment, state: State, reason: str) -> None:
    """For a run that does not reach its target. The reason may be that the disk is full."""
    with suppress(OSError):
        write_record(_ending(experiment), FORMAT_VERSION, {"state": state, "reason": reason})


def forget_last_run(experiment: Experiment) -> None:
    _ending(experiment).unlink(missing_ok=True)
    LiveSlots(experiment).clear()


def _ending(experiment: Experiment) -> Path:
    return experiment.stamps / "ending.json"


def _is_block(step: dict[str, Any]) -> bool:
    return bool(step["stage"] == "train" and step["name"] != SCHEDULE)


def _first_open_stage(experiment: Experiment, steps: list[dict[str, Any]]) -> str | None:
    if not steps:  # it has only just begun, or was copied without its stamps
        return None if experiment.final.exists() else "train" if experiment.schedule.exists() else STAGES[0]
    stamps = Stamps(experiment)
    done = set(stamps.names())
    if (last := stamps.read(LAST_BLOCK)) and "exit_stage" in last.notes:
        done.discard(LAST_BLOCK)
    # Parts and earlier blocks have no stamps if their work was cut up differently. The graph is made early.
    open_stages = {
        step["stage"]
        for step in steps
        if not (step["name"] in done or step.get("part_of"))
        and (not _is_block(step) or step["name"] == LAST_BLOCK)
        and (step["name"] != GRAPH or LAST_BLOCK in done)
    }
    return next((stage for stage in STAGES if stage in open_stages), None)


def _read_options(experiment: Experiment) -> dict[str, Any]:
    """Not checked again, since the files that they name may be gone or on another host."""
    with suppress(FileNotFoundError, yaml.YAMLError):
        if isinstance(values := yaml.safe_load(experiment.config.read_bytes()), dict):
            return values
    return {}
