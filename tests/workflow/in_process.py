"""Runs korch's steps in this process, which spares a test the start of Snakemake, jobs and workers."""

from contextlib import AbstractContextManager
from unittest import mock

from orchestrator.evaluation.budget import Budget
from orchestrator.experiment.stamps import Stamps
from orchestrator.slots.pool import Job, Outcome
from orchestrator.slots.worker import JobContext
from orchestrator.stages.run_plan import RunPlan
from orchestrator.stages.step import Context
from orchestrator.staleness.job import run_step
from orchestrator.staleness.run import steps_through


class OwnPool(AbstractContextManager):
    def __init__(self, root=".", step=""):
        from orchestrator.workflow.worker import open_device

        self._handle = open_device(root, step, "cpu")()

    def __exit__(self, *_):
        pass

    def run(self, jobs):
        for index, job in reversed(list(enumerate(jobs))):
            yield Outcome(index, self._handle(job.payload, JobContext()), 0, "cpu", "here", 0, 0, 1)


class AmpleBudget(Budget):
    def has_pace(self):
        return True

    def slots(self):
        return 1

    def balance(self):
        return 1e9

    def affords_start(self, *_):
        return True

    def grant(self):
        return dict.fromkeys(["objective", "wer"] if self._options.decodes else ["objective"], 1e9)


class OwnSpareWorker:
    """Its result is ready at the `polls`-th look, and only then does it read the checkpoint."""

    polls = 1
    budget = AmpleBudget

    def __init__(self, *_):
        self._pool = OwnPool()

    def begin(self, payload, log):
        self._job, self._looks = Job(payload, log), 0

    def result(self):
        self._looks += 1
        return next(self._pool.run([self._job])).result if self._looks >= self.polls else None

    def cpu_seconds(self):
        return 0.0

    def close(self):
        pass


def carry_out(run, spare_worker=OwnSpareWorker, target="report"):
    """What Snakemake would do. Returns the names of the steps that ran."""
    survey = run.survey()
    run.experiment.stamps.mkdir(parents=True, exist_ok=True)
    run.prepare(survey, None, None)
    wanted = steps_through(run.steps, target, run.options.exit_stage)
    needed = {name for step in wanted for name in (step.name, *step.after)}
    steps = [step for step in run.steps if step.name in needed and step.name in survey.pending]
    ran = []
    with (
        mock.patch.object(Context, "pool", lambda own, *_, **__: OwnPool(own.experiment.root, own.step.name)),
        mock.patch("orchestrator.evaluation.background.SpareWorker", spare_worker),
        mock.patch("orchestrator.evaluation.background.Budget", spare_worker.budget),
    ):
        for step in steps:
            ran += [] if Stamps(run.experiment).read(step.name) else [step.name]
            run_step(Context(run.experiment, RunPlan.read(run.experiment), step.name))
    list(run.results())
    return ran
