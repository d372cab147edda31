"""One experiment for the length of a command: which steps are to run, and what goes on around their jobs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.base.console import say
from orchestrator.base.heap import return_freed_memory
from orchestrator.cluster.ledger import cancel_leftovers
from orchestrator.cluster.queue import Site
from orchestrator.errors import KorchError
from orchestrator.experiment.last_run import read_failures
from orchestrator.experiment.lock import Ownership
from orchestrator.experiment.stamps import GRAPH, Stamps
from orchestrator.monitor.publisher import Publisher
from orchestrator.monitor.run_state import CARRY_ON, record_ending
from orchestrator.options import STAGES, Stage
from orchestrator.recipe.command_line import paths_read
from orchestrator.recipe.resolve import needs_download, resolve_options
from orchestrator.stages.queueing import Queueing
from orchestrator.stages.report import REPORT
from orchestrator.stages.run_plan import RunPlan, plan_steps
from orchestrator.stages.shared_egs import locate
from orchestrator.stages.step import Outline, Step, position
from orchestrator.staleness.run import Run, steps_through
from orchestrator.staleness.survey import Survey

_UNEXPLAINED = "A step crashed or was killed. Snakemake's output, also in .snakemake/log, says which."


class Driver:
    """Until it is opened it reads no corpus, which may have yet to be made. Its steps are then a sketch."""

    def __init__(self, given: Mapping[str, Any], files: Mapping[str, Path], gpus: int | None) -> None:
        self._resolve, self.gpus = partial(resolve_options, given, files), gpus
        self.is_open = self.rereads_options = False
        try:
            self.options = self._resolve()
        except KorchError as error:
            try:
                self.options = resolve_options({**given, "init_model": None, "feature_config": None}, files)
            except KorchError:
                raise error from None
            self.rereads_options = True
        self.experiment = locate(self.options)
        self.inputs = [*paths_read({**self.options.model_dump(), **(given if self.rereads_options else {})})]
        self.run: Run | None = None
        self.queueing: Queueing | None = None
        self._unprepared: Survey | None = None
        self._held = ExitStack()
        self.pending: set[str]
        self._take(plan_steps(self.options, Outline()))

    def join(self) -> None:
        """For a process that runs one step of a live run, whose turn it is."""
        with suppress(KorchError, OSError):
            self.steps = RunPlan.read(self.experiment).steps
        self.pending.clear()

    def open(
        self,
        is_forced: Callable[[str, Sequence[Path]], bool],
        where: Site | int | None,
        held: ExitStack | None,
    ) -> None:
        """Surveys it, for a queue or a number of cores. A real run gives `held`, which keeps the lock.

        `is_forced` takes a stage or a step, and its files. To force one is to give its stage as `stage=`.
        """
        self.is_open, stamps = True, Stamps(self.experiment)
        if self.rereads_options:
            self.options = self._resolve()
        if not held and needs_download(self.options):
            say("the corpus has yet to be downloaded, so this shows one shard of each set")
            return
        self.run = run = Run(self.options, None if isinstance(where, Site) else where, self.gpus)
        stages: list[Stage | int] = [stage for stage in STAGES if is_forced(stage, [])]
        stages += [s.stage for s in run.steps if is_forced(s.name, [stamps.path(s.name), *s.outputs])]
        if stages:
            stages += [] if run.options.stage is None else [run.options.stage]
            run.options = run.options.model_copy(update={"stage": min(stages, key=position)})
        self.options = run.options
        self._take(run.steps)
        if isinstance(where, Site):
            self.queueing = Queueing(where, self.experiment, self.options, self.gpus)
        if held:
            ownership = Ownership(self.experiment).own(partial(cancel_leftovers, self.experiment))
            held.enter_context(self._held).enter_context(ownership)
        if held or stamps.directory.exists() or self.experiment.lender:
            self._unprepared = run.survey()
            self.pending = set(self._unprepared.pending)

    @contextmanager
    def working(self, due: list[Step]) -> Iterator[None]:
        """Around the jobs of the steps that are `due`. The first time, it clears the way for them."""
        assert self.run
        reached = {GRAPH, *self.through(STAGES[-1])}
        if beyond := [step for step in due if step.name not in reached]:
            raise KorchError(
                f"exit_stage={self.options.exit_stage} stops {self.experiment.root} before "
                f"{beyond[-1].stage}, which the target needs. Leave it out, or give an earlier target."
            )
        if self.queueing:
            self.queueing.check(due)
        if survey := self._unprepared:
            self._unprepared, ledger = None, self.queueing.ledger if self.queueing else None
            self.run.prepare(survey, self.gpus, ledger)
            self.run.forget_corpus()
            if not self.pending:
                self._held.close()
            else:
                return_freed_memory()
                if ledger:
                    self._held.enter_context(ledger.recorded(self.experiment))
        trains = any(step.is_block for step in due)
        with Publisher(self.experiment, self.steps[REPORT], trains=trains) if due else nullcontext():
            yield
        self.pending -= set(Stamps(self.experiment).names())

    def failures(self) -> str:
        in_queue = self.queueing.failures if self.queueing else []
        return "\n".join(dict.fromkeys([*read_failures(self.experiment), *in_queue]))

    def record_ending(self, signal: str | None) -> None:
        if signal:
            record_ending(self.experiment, "stopped", f"It was stopped by {signal}. {CARRY_ON}")
        else:
            record_ending(self.experiment, "dead", self.failures() or _UNEXPLAINED)

    def through(self, stage: Stage) -> list[str]:
        """The steps that make up a target."""
        steps = steps_through(list(self.steps.values()), stage, self.options.exit_stage)
        return [step.name for step in steps if self._counts(step.name)]

    def before(self, step: Step) -> list[str]:
        """The nearest earlier steps that are pending, if this one is; else those that are not."""
        is_pending = step.name in self.pending
        ends = self.pending.__contains__ if is_pending else self._counts
        names = list(step.after)
        for name in names:
            if not ends(name):
                names += [earlier for earlier in self.steps[name].after if earlier not in names]
        return [name for name in names if ends(name) and (name in self.pending) == is_pending]

    def _counts(self, name: str) -> bool:
        """Blocks and shards that are not pending have no stamp if their work was cut up differently."""
        return name in self.pending or Stamps(self.experiment).path(name).exists()

    def _take(self, steps: list[Step]) -> None:
        self.steps = {step.name: step for step in steps}
        self.pending = set(self.steps)
