"""Where korch steps into Snakemake's run, to judge its own rules by content. It leaves all others alone.

Snakemake has no interface for that, so some of its methods are wrapped.
"""

import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from functools import cached_property, partial, partialmethod
from pathlib import Path
from typing import Any

from snakemake.exceptions import MissingRuleException, WorkflowError
from snakemake.io import _IOFile

from orchestrator.base import latency
from orchestrator.base.console import say
from orchestrator.cluster.allocation import reaches_other_hosts
from orchestrator.cluster.queue import Site
from orchestrator.errors import KorchError, explain
from orchestrator.experiment.lock import Ownership
from orchestrator.experiment.paths import Experiment
from orchestrator.options import Options
from orchestrator.recipe.command_line import check_arguments, check_typed
from orchestrator.stages.queueing import Queueing
from orchestrator.stages.step import Step
from orchestrator.staleness.driver import Driver
from orchestrator.workflow.executor import ExecutorSettings
from orchestrator.workflow.quiet import Quiet
from orchestrator.workflow.rules import Rules


def add_experiment(workflow: Any, config: Mapping[str, Any]) -> Rules:
    if not hasattr(workflow, "korch"):
        workflow.korch = Hooks(workflow)
    # Each `use rule` parses its module again.
    known: dict[int, Rules] = workflow.korch.experiments
    return known.setdefault(id(workflow.modifier.rule_proxies), Rules(workflow, config))


class Hooks:
    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow
        self.experiments: dict[int, Rules] = {}
        self._all = self.experiments.values()
        self._files: set[str] = set()
        self._held: ExitStack | None = None  # only in a real run
        self._waiting: list[Rules] = []  # for the inputs that this round of jobs makes
        self._made = _Outputs()
        self._signal: signal.Signals | None = None
        self._quiet = Quiet(workflow, self._is_ours, self._files)
        _wrap(workflow, "execute", self._execute)
        _wrap(workflow, "_prepare_dag", self._prepare_dag)
        _wrap(workflow, "_build_dag", self._build_dag)

        # Outputs go before a job and after a failed one. `update()` would put an outdated copy back.
        async def remove(file: str, own_way: Callable[..., Any], **how: bool) -> None:
            if str(file) not in self._files:
                await own_way(file, **how)

        _IOFile.remove = partialmethod(remove, _IOFile.remove)

    def queueing_for(self, rule: str) -> tuple[Queueing, Step | None]:
        for rules in self._all:
            if rule in rules.steps and rules.driver.queueing:
                return rules.driver.queueing, rules.steps[rule]
        return self._others_queueing, None

    @cached_property
    def _others_queueing(self) -> Queueing:
        assert self._site and self._held
        queueing = Queueing(self._site, folder := Experiment(Path(".snakemake/korch")), Options(), None)
        self._held.enter_context(queueing.ledger.recorded(folder))
        return queueing

    @cached_property
    def _site(self) -> Site | None:
        remote, chosen = self._workflow.remote_execution_settings, ExecutorSettings.chosen
        return chosen and remote and Site(**asdict(chosen), poll_seconds=remote.seconds_between_status_checks)

    def _is_ours(self, rule: str) -> bool:
        return any(rule in rules for rules in self._all)

    def _needed(self) -> list[Rules]:
        names = {job.name for job in self._workflow.dag.jobs}
        return [rules for rules in self._all if any(name in rules for name in names)]

    def _due(self) -> dict[Driver, list[Step]]:
        names = {job.name for job in self._workflow.dag.needrun_jobs(exclude_finished=False)}
        return {each.driver: [s for n, s in each.steps.items() if n in names] for each in self._needed()}

    def _execute(self, execute: Callable[..., None], **arguments: Any) -> None:
        """A survey needs the experiment's inputs, so the jobs that make them get a round of their own."""
        workflow, kind = self._workflow, arguments["executor_plugin"].common_settings
        with _short_errors(), ExitStack() as held:
            if workflow.is_main_process and not (kind.dryrun_exec or kind.touch_exec):
                self._held = held
                if kind.non_local_exec or reaches_other_hosts():
                    os.environ[latency.VARIABLE] = str(workflow.execution_settings.latency_wait)
                self._quiet.begin_run()
                _wrap(workflow, "_onstart", self._onstart)
                _wrap(workflow, "_onsuccess", lambda hook, log: self._waiting or hook(log))
            execute(**arguments)
            while self._waiting:
                self._made.update(path for job in workflow.dag.finished_jobs for path in job.output)
                while self._waiting:
                    rules = self._waiting.pop()
                    rules.suppliers, rules.driver.rereads_options = [], True
                execute(**arguments)
            for driver, due in self._due().items():
                if self._held and driver.run:
                    sys.stdout.writelines(f"{line}\n" for line in driver.run.results())
                elif driver.queueing:
                    driver.queueing.try_submissions(due)

    def _prepare_dag(self, prepare: Callable[..., None], **arguments: Any) -> None:
        if not hasattr(self, "_prepare"):
            with _short_errors():
                self._sketch()
        self._prepare = partial(prepare, **arguments)
        self._prepare()

    def _sketch(self) -> None:
        workflow = self._workflow
        if workflow.is_main_process:
            check_arguments(sys.argv, workflow.global_resources.keys())
            check_typed(sys.argv, workflow.config_settings.config)
        elif all(workflow.is_rule(job.rulename) for job in workflow.dag_settings.target_jobs):
            self.experiments.clear()  # this process is for a job of another rule
        scripts = [Path(str(rule.basedir), str(rule.script)) for rule in workflow.rules if rule.script]
        code = [workflow.sourcecache.open(source).read() for source in workflow.included]
        code += [path.read_text(errors="replace") for path in scripts if path.is_file()]
        for rules in self._all:
            rules.sketch("\n".join(code))
        for rules in self._all:
            if sum(Path(rules.root).resolve() == Path(each.root).resolve() for each in self._all) > 1:
                raise KorchError(f"two modules have exp={rules.root}. Give each an exp of its own.")
            rules.find_suppliers()

    def _build_dag(self, build: Callable[[], None]) -> None:
        """Opens the experiments that the targets need. That changes their rules, so it builds again."""
        workflow = self._workflow
        with _short_errors():
            while True:
                forced = {rule.name for rule in workflow.dag.forcerules} | workflow.dag.forcefiles
                self._adapt(workflow.dag, workflow.persistence)
                try:
                    build()
                except MissingRuleException:
                    # The target may be a step that a sketch lacks.
                    ready = [each for each in self._all if not (each.driver.is_open or each.suppliers)]
                    if not ready:
                        raise
                else:
                    closed = [each for each in self._needed() if not each.driver.is_open]
                    made = {str(path) for job in workflow.dag.needrun_jobs() for path in job.output}
                    ready = [each for each in closed if made.isdisjoint(each.suppliers)]
                    if not (workflow.is_main_process and (ready or (closed and self._held))):
                        break
                    self._waiting = self._waiting if ready else closed
                for rules in ready:
                    rules.open(forced, self._site, self._held)
                self._prepare()
            if workflow.touch and any(self._due().values()):
                raise KorchError("--touch cannot stand in for korch's steps, which are judged by content.")

    def _adapt(self, dag: Any, persistence: Any) -> None:
        """Exactly the pending steps are to run, whatever Snakemake remembers of them."""
        ours = {rule for rule in dag.rules if self._is_ours(rule.name)}
        self._files.update(str(path) for rule in ours for path in rule.output)
        if not self._workflow.is_main_process:
            return
        pending = {n for each in self._all for n, s in each.steps.items() if s.name in each.driver.pending}
        dag.forcerules = (dag.forcerules - ours) | {rule for rule in ours if rule.name in pending}
        dag.forcefiles -= self._files | self._made
        dag.omitforce = self._made
        if self._waiting:
            dag.targetfiles = {path for rules in self._waiting for path in rules.suppliers}
            dag.targetrules, dag.untilrules, dag.untilfiles = set(), set(), set()
        for name in ("input_changed", "params_changed", "code_changed", "software_stack_changed"):
            _wrap(persistence, name, lambda ask, job, **file: () if job.rule in ours else ask(job, **file))
        _wrap(persistence, "_filter_incomplete_keys", lambda marked, paths: marked(set(paths) - self._files))
        if self._held:
            _wrap(persistence, "lock", self._lock)

    @contextmanager
    def _lock(self, lock: Callable[[], Any]) -> Iterator[None]:
        """Snakemake's lock outlasts a crash. Experiments have their own, so korch's jobs alone take none."""
        dag, persistence, due = self._workflow.dag, self._workflow.persistence, self._due()
        if others := [job for job in dag.needrun_jobs() if not (self._is_ours(job.name) or job.is_norun)]:
            # A run that locked an experiment which is now ours is dead. Did it leave anything half written?
            ours = {("output", path) for job in dag.jobs if self._is_ours(job.name) for path in job.output}
            halves = persistence._filter_incomplete_keys(str(path) for job in others for path in job.output)
            if ours.intersection(persistence._read_locks()) and not halves:
                persistence.cleanup_locks()
            (persistence.path / "locks").mkdir(exist_ok=True)  # any run that ends removes it
        with lock() if others else nullcontext(), ExitStack() as stack:
            for driver, steps in due.items():
                stack.enter_context(driver.working(steps))
            self._workflow.iocache.deactivate()  # it has seen files that are now cleared away
            drivers = list(filter(due.get, due))
            self._quiet.explained = lambda: bool(self._signal) or any(map(Driver.failures, drivers))
            try:
                yield
            except (WorkflowError, KeyboardInterrupt):
                for driver in drivers:
                    driver.record_ending(self._signal.name if self._signal else None)
                if self._signal:
                    say("stopped. The same command carries on from here.")
                    sys.exit(128 + self._signal)
                if failures := "\n".join(filter(None, map(Driver.failures, drivers))):
                    raise KorchError(failures) from None
                raise

    def _onstart(self, hook: Callable[[str], None], log: str) -> None:
        """Left alone, Snakemake waits for its jobs on a signal, and a block of iterations takes hours."""

        def stop(own_way: Callable[..., None], number: int, frame: object) -> None:
            if self._signal is None:
                self._signal = signal.Signals(number)
                for driver in drivers:
                    Ownership(driver.experiment).dismiss_jobs()
                if all(self._is_ours(job.name) for job in list(self._workflow.scheduler.running)):
                    raise KeyboardInterrupt
                own_way(number, frame)

        if drivers := [driver for driver, due in self._due().items() if due]:
            signal.signal(signal.SIGINT, partial(stop, signal.default_int_handler))
            signal.signal(signal.SIGTERM, partial(stop, self._workflow.scheduler.exit_gracefully))
        if not self._made:
            hook(log)


class _Outputs(set[str]):
    """Those of earlier rounds. It counts as holding their jobs, which are not to be forced again."""

    def __contains__(self, job: Any) -> bool:
        return not self.isdisjoint(job.output)


def _wrap(owner: object, name: str, wrapper: Callable[..., object]) -> None:
    setattr(owner, name, partial(wrapper, getattr(owner, name)))


@contextmanager
def _short_errors() -> Iterator[None]:
    try:
        yield
    except (KorchError, OSError) as error:
        say(f"error: {explain(error)}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
