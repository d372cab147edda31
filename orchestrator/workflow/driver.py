"""Fits a run to Snakemake, which orders the steps, starts their jobs and counts their resources.

Snakemake judges by file times, and its locks outlast a crash, so korch takes both matters over. The settings
for that exist only once the Snakefile has been parsed; hence the wrapper around `Workflow.execute`.
"""

import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any

from snakemake.exceptions import WorkflowError

from orchestrator.base import latency
from orchestrator.base.console import say
from orchestrator.cluster.allocation import reaches_other_hosts
from orchestrator.cluster.ledger import cancel_leftovers
from orchestrator.cluster.site import Site
from orchestrator.errors import KorchError, explain
from orchestrator.experiment.lock import Ownership
from orchestrator.experiment.stamps import Stamps
from orchestrator.monitor.publisher import Publisher
from orchestrator.monitor.run_state import CARRY_ON, record_ending
from orchestrator.options import STAGES, Stage
from orchestrator.recipe.command_line import check_arguments, check_typed, experiment_of, files_of_options
from orchestrator.recipe.resolve import needs_download, resolve_options
from orchestrator.slots.cpus import usable_cores
from orchestrator.stages.lending import locate
from orchestrator.stages.position import position
from orchestrator.stages.queueing import Queueing
from orchestrator.stages.run_plan import RunPlan, plan_steps, read_failures
from orchestrator.stages.step import Outline, Step
from orchestrator.staleness.run import Run, steps_through
from orchestrator.workflow.executor import ExecutorSettings
from orchestrator.workflow.quiet import quieten

_MOST_WORKERS = 4096


class Driver:
    def __init__(self, workflow: Any, config: Mapping[str, Any]) -> None:
        self._workflow = workflow
        self._gpus: int | None = workflow.global_resources.get("gpu").value
        self._stopped_by: int | None = None
        self.queueing: Queueing | None = None
        with _short_errors():
            given = workflow.config_settings
            if workflow.is_main_process:
                check_arguments(sys.argv, workflow.global_resources.keys())
                check_typed(sys.argv, given.config)
            self._options = resolve_options(
                {**config, **experiment_of(given.configfiles, given.config)},
                files_of_options(given.configfiles, given.config),
            )
            self._experiment = locate(self._options)
            self.exp = str(self._experiment.root)
            if "{" in self.exp or "}" in self.exp:
                raise KorchError(f"exp={self.exp}: Snakemake reads braces as wildcards. Leave them out.")
            self.steps = self._plan()
        self._by_name = {step.name: step for step in self.steps}
        # Until a survey says otherwise, as for `--dag`. A job on a cluster runs one step, whose turn it is.
        self._pending = set(self._by_name) if workflow.is_main_process else set()

    def stamp(self, step: Step) -> str:
        return str(Stamps(self._experiment).path(step.name))

    def target_inputs(self, stage: Stage, _wildcards: object) -> list[str]:
        chosen = steps_through(self.steps, stage, self._options.exit_stage)
        # Blocks that are not pending may have no stamp, if training was cut into blocks differently.
        stamps = [(step, self.stamp(step)) for step in chosen]
        return [stamp for step, stamp in stamps if step.name in self._pending or os.path.exists(stamp)]

    def step_inputs(self, step: Step, _wildcards: object) -> list[str]:
        """Only steps that are to run, since Snakemake would rerun whatever follows one of them."""
        return [self.stamp(each) for each in self._awaited(step)] if step.name in self._pending else []

    def threads(self, step: Step) -> int:
        if ExecutorSettings.chosen:
            # The profile says how many cores a job gets. This bounds a step's workers when they are on CPUs.
            return min(self._workflow.resource_settings.nodes or 1, _MOST_WORKERS) if step.on_slots else 1
        cores: int = self._workflow.resource_settings.cores or 1
        # Snakemake believes `--cores 64` on any machine, so there a job counts as several.
        return cores if step.on_slots else max(1, cores // usable_cores())

    def gpus(self, step: Step) -> int:
        return (self._gpus or 0) if step.on_slots else 0

    def take_over_signals(self) -> None:
        """Left alone, Snakemake waits for its jobs, and a block of iterations takes hours."""

        def stop(number: int, _frame: object) -> None:
            if self._stopped_by is None:
                self._stopped_by = number
                Ownership(self._experiment).dismiss_jobs()
                raise KeyboardInterrupt

        signal.signal(signal.SIGINT, stop)
        signal.signal(signal.SIGTERM, stop)

    def _plan(self) -> list[Step]:
        workflow = self._workflow
        if not workflow.is_main_process:
            return list(RunPlan.read(self._experiment).steps.values())
        if workflow.output_settings.dryrun and needs_download(self._options):
            say("the corpus has yet to be downloaded, so this shows one shard of each set")
            return plan_steps(self._options, Outline())
        cores = None if ExecutorSettings.chosen else workflow.resource_settings.cores
        run = Run(self._options, cores and min(cores, usable_cores()))
        self._options = run.options
        workflow.execute = partial(self._execute, run, workflow.execute)
        return run.steps

    def _awaited(self, step: Step) -> list[Step]:
        """The nearest pending steps before this one."""
        awaited, names, seen = [], list(step.after), set(step.after)
        for name in names:
            if name in self._pending:
                awaited.append(self._by_name[name])
            else:
                names += [earlier for earlier in self._by_name[name].after if earlier not in seen]
                seen.update(self._by_name[name].after)
        return awaited

    def _execute(self, run: Run, execute: Callable[..., None], **arguments: Any) -> None:
        kind = arguments["executor_plugin"].common_settings
        settings = self._workflow.execution_settings
        settings.lock, settings.ignore_incomplete, settings.keep_metadata = False, True, False
        self._workflow.dag_settings.rerun_triggers = frozenset()
        with _short_errors():
            if kind.touch_exec:
                raise KorchError("--touch has no meaning here: what is redone depends on content, not times.")
            self._take_forcing_as_stage(run)
            queueing = self.queueing = self._queueing()
            if kind.dryrun_exec:
                self._rehearse(run)
                execute(**arguments)
                if queueing:
                    queueing.rehearse(self._due())
                return
            if kind.non_local_exec or reaches_other_hosts():
                os.environ[latency.VARIABLE] = str(settings.latency_wait)
            with Ownership(self._experiment).own(partial(cancel_leftovers, self._experiment)):
                survey = run.survey()
                self._pending = set(survey.pending)
                if queueing:
                    queueing.check(self._due())
                run.prepare(survey, self._gpus, queueing.ledger if queueing else None)
                run.forget_corpus()
                with (
                    self._publishing(),
                    queueing.ledger.recorded(self._experiment) if queueing else nullcontext(),
                ):
                    self._carry_out(partial(execute, **arguments))
                for line in run.results():
                    print(line)

    def _publishing(self) -> AbstractContextManager[object]:
        if not (due := self._due()):
            return nullcontext()
        trains = any(step.is_block for step in due)
        report = next(step for step in self.steps if step.stage == "report")
        return Publisher(self._experiment, report, trains=trains)

    def _queueing(self) -> Queueing | None:
        if not ExecutorSettings.chosen:
            return None
        poll_seconds = self._workflow.remote_execution_settings.seconds_between_status_checks
        site = Site(**asdict(ExecutorSettings.chosen), poll_seconds=poll_seconds)
        return Queueing(site, self._experiment, self._options, self.steps, self._gpus)

    def _due(self) -> list[Step]:
        """The pending steps that the targets need."""
        targets = [
            stage for stage in STAGES if stage in (self._workflow.dag_settings.targets or ())
        ] or STAGES
        wanted = steps_through(self.steps, targets[-1], self._options.exit_stage)
        return [step for step in wanted if step.name in self._pending]

    def _take_forcing_as_stage(self, run: Run) -> None:
        settings = self._workflow.dag_settings
        stages: dict[str, Stage] = {name: step.stage for name, step in self._by_name.items()}
        stages |= {stage: stage for stage in STAGES}
        forced: list[Stage | int] = [stages[name] for name in settings.forcerun if name in stages]
        forced += ["data"] if settings.forceall else []
        if forced:
            forced += [] if run.options.stage is None else [run.options.stage]
            run.options = run.options.model_copy(update={"stage": min(forced, key=position)})
            settings.forcerun = set(settings.forcerun) - set(stages)

    def _rehearse(self, run: Run) -> None:
        """A dry run leaves outdated stamps where they are, so their steps are forced instead."""
        if not self._experiment.stamps.exists() and not self._experiment.lender:
            return
        self._pending = set(run.survey().pending)
        settings = self._workflow.dag_settings
        settings.forcerun = {*settings.forcerun, *(step.name for step in self._due())}

    def _failures(self) -> list[str]:
        in_queue = self.queueing.failures if self.queueing else []
        return list(dict.fromkeys([*read_failures(self._experiment), *in_queue]))

    def _carry_out(self, execute: Callable[[], None]) -> None:
        def explained() -> bool:
            return self._stopped_by is not None or bool(self._failures())

        quieten(self._workflow, explained)
        try:
            execute()
        except (WorkflowError, KeyboardInterrupt):
            if self._stopped_by is not None:
                cause = signal.Signals(self._stopped_by).name
                record_ending(self._experiment, "stopped", f"It was stopped by {cause}. {CARRY_ON}")
                say("stopped. The same command carries on from here.")
                sys.exit(128 + self._stopped_by)
            failures = "\n".join(self._failures())
            unexplained = (
                "A step crashed or was killed. Snakemake's output, also in .snakemake/log, says which."
            )
            record_ending(self._experiment, "dead", failures or unexplained)
            if failures:
                raise KorchError(failures) from None
            raise


@contextmanager
def _short_errors() -> Iterator[None]:
    try:
        yield
    except (KorchError, OSError) as error:
        say(f"error: {explain(error)}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
