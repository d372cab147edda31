"""The training loop's side: hands checkpoints to a spare worker, and takes what is ready. It never waits.

A block that is too short to pay for that worker's start has its slots measure them, once it has trained.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from orchestrator.base.console import say, warn
from orchestrator.errors import KorchError, explain
from orchestrator.evaluation.budget import OBJECTIVE, OVERHEAD, WER, Budget
from orchestrator.experiment.history import History, describe
from orchestrator.experiment.paths import DEV, Experiment
from orchestrator.options import Options
from orchestrator.slots.pool import Job, Pool
from orchestrator.slots.spare import SpareWorker
from orchestrator.train.plan import TrainingPlan
from orchestrator.train.tasks import ValidateTask

_MOST_FAILURES_IN_A_ROW = 3
# They stay on the disk until the block is over.
_MOST_PUT_OFF = 8


class EvaluateTask(ValidateTask):
    work = "orchestrator.evaluation.job:evaluate"

    text: Path
    graph: Path
    grant: dict[str, float]
    """What to measure. Where `sample` has no size for it yet, its seconds decide one."""
    sample: dict[str, int]


class BackgroundEvaluator:
    """A context manager, and the `Watcher` of a `Trainer`."""

    def __init__(
        self,
        experiment: Experiment,
        options: Options,
        plan: TrainingPlan,
        pool: Pool,
        command: Sequence[str],
        conditions: str,
    ) -> None:
        """`command` starts a worker. `conditions` digests what a WER depends on beside the checkpoint."""
        self._experiment, self._options, self._plan, self._pool = experiment, options, plan, pool
        self._command, self._conditions = command, conditions
        self._history, self._checkpoints = History(experiment), experiment.checkpoints
        self._budget = Budget(experiment, options, plan.schedule)
        self._iteration = self._end = 0
        self._charged = 0.0
        """Of the present worker's CPU seconds."""
        self._worker: SpareWorker | None = None
        self._running: int | None = None
        self._waiting: int | None = None
        self._put_off: list[int] = []
        self._start = 0.0
        self._failures = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._collect()
        if self._running and not self._history.records and not failure:
            say("the training was over before a checkpoint had been measured on the dev set")
        self._dismiss()
        if self._put_off and not failure:
            with self._surviving():
                self._catch_up()

    def resume(self, iteration: int, end: int) -> None:
        self._dismiss()
        self._iteration, self._end = iteration, end
        self._waiting, self._put_off = None, [each for each in self._put_off if each <= iteration]
        with self._surviving():
            self._history.rewind(iteration)
            if iteration < end and self._is_on():
                self._budget.resume(iteration)
                # What an earlier block or run did not get to.
                latest = max((each["iteration"] for each in self._history.records), default=0)
                self._waiting = max(
                    (k for k in self._checkpoints.kept() if k > latest and self._is_due(k)), default=None
                )
                self._advance()

    def offer(self, iteration: int) -> set[int]:
        self._iteration = iteration
        self._collect()
        if self._is_due(iteration):
            self._waiting = iteration
        with self._surviving():
            self._advance()
        return self._needed()

    def stopped_at(self) -> int | None:
        return self._history.stopped_at(self._options)

    def latest(self) -> str:
        """For the progress display."""
        return describe(self._history.comparable())

    def _needed(self) -> set[int]:
        best = self._history.best_kept()
        watched = self._running, self._waiting, best["iteration"] if best else None
        return {*self._put_off, *filter(None, watched)}

    def _is_on(self) -> bool:
        wanted = self._options.wer_every > 0 and self.stopped_at() is None
        return wanted and self._failures < _MOST_FAILURES_IN_A_ROW

    def _is_due(self, iteration: int) -> bool:
        return self._is_on() and iteration % self._options.wer_every == 0

    def _open_worker(self) -> SpareWorker:
        if self._worker is None:
            log = self._experiment.logs / "evaluator.log"
            self._worker = SpareWorker(self._command, log, self._options.hang_timeout)
            self._charged = 0.0
        return self._worker

    def _dismiss(self) -> None:
        if self._worker:
            with suppress(OSError):
                self._charge(self._worker, {})
            self._worker.close()
        self._worker = self._running = None

    def _advance(self) -> None:
        if self._running or not self._waiting or not self._is_on() or not self._budget.has_pace():
            return
        if self._worker or self._may_start():
            if grant := self._budget.grant():
                iteration, self._waiting = self._waiting, None
                self._running, self._start = iteration, time.time()
                self._open_worker().begin(self._payload(iteration, grant), self._log(iteration))
        elif not self._failures:
            spacing = len(self._plan.schedule) / _MOST_PUT_OFF
            if not self._put_off or self._waiting >= self._put_off[-1] + spacing:
                self._put_off.append(self._waiting)
            self._waiting = None

    def _may_start(self) -> bool:
        if self._put_off or self._iteration >= self._end:
            return False
        return bool(self._options.early_stopping) or self._budget.affords_start(self._iteration, self._end)

    def _collect(self) -> None:
        with self._surviving():
            if self._worker and self._running and (result := self._worker.result()):
                self._charge(self._worker, result.pop("cpu_seconds"))
                self._record(result)

    def _record(self, result: Mapping[str, Any]) -> None:
        self._history.add({"iteration": self._running, "conditions": self._conditions, **result})
        self._running, self._failures = None, 0

    def _catch_up(self) -> None:
        """Each checkpoint gets an equal part of the budget. The curve's two ends are always measured."""
        put_off, self._put_off, budget = self._put_off, [], self._budget
        slots, part = budget.slots(), budget.balance() / len(put_off)
        for later, iteration in zip(reversed(range(len(put_off))), put_off, strict=True):
            if later and self._history.records and budget.balance() <= later * part:
                continue
            # The newest checkpoint's WER matters most, so one is held in reserve for it.
            searches = budget.balance() > slots * budget.last_cost(WER) * (2 if later else 0.5)
            is_final = not later and self._iteration == len(self._plan.schedule)
            kinds = [OBJECTIVE, WER] if self._options.decodes and (searches or is_final) else [OBJECTIVE]
            payload = self._payload(iteration, dict.fromkeys(kinds, part / slots / 2))
            self._running, self._start = iteration, time.time()
            (outcome,) = self._pool.run([Job(payload, self._log(iteration))])
            seconds = outcome.result.pop("cpu_seconds")
            others_waited = (slots - 1) * sum(seconds.values())
            budget.charge(self._iteration, {**seconds, OVERHEAD: others_waited})
            self._record(outcome.result)
        say(self.latest())
        interval = self._options.preserve_model_interval
        self._checkpoints.clean_up(self._iteration, interval, self._plan.spared | self._needed())

    def _charge(self, worker: SpareWorker, measuring: Mapping[str, float]) -> None:
        """All else that it has used since the last charge is overhead: its start, or work that was lost."""
        overhead = max(0.0, worker.cpu_seconds() - self._charged - sum(measuring.values()))
        self._charged += overhead + sum(measuring.values())
        self._budget.charge(self._iteration, {**measuring, OVERHEAD: overhead})

    def _payload(self, iteration: int, grant: Mapping[str, float]) -> dict[str, Any]:
        experiment = self._experiment
        return EvaluateTask(
            options=self._options,
            model=self._checkpoints.model(iteration),
            egs=experiment.egs,
            features=experiment.features(DEV),
            text=experiment.data(DEV) / "text",
            graph=experiment.graph,
            grant=dict(grant),
            sample=self._sample(),
        ).payload()

    def _sample(self) -> dict[str, int]:
        """That of the measurements so far, so that all compare. A record that names none was not limited."""
        records = self._history.comparable()
        if not records or records[-1]["conditions"] != self._conditions:
            return {}
        return dict(records[-1].get("sample", dict.fromkeys((OBJECTIVE, WER), self._options.wer_utterances)))

    def _log(self, iteration: int) -> Path:
        return self._experiment.logs / f"evaluate.{iteration}.log"

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except (KorchError, OSError) as error:
            iteration, cause = self._running, explain(error)
            self._dismiss()
            self._failures += 1
            log = f" (see {self._log(iteration)})" if iteration else ""
            until = " without it until the next block" if self._failures >= _MOST_FAILURES_IN_A_ROW else ""
            warn(f"the background WER failed: {cause.rstrip('.')}{log}. Training goes on{until}.")
            if iteration:
                with suppress(OSError):
                    self._history.add(
                        {"iteration": iteration, "start": self._start, "end": time.time(), "failure": cause}
                    )
