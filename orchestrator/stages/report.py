"""The report stage: the finished run on one page."""

from collections.abc import Iterator
from pathlib import Path

from orchestrator.experiment.paths import Experiment
from orchestrator.experiment.stamps import LAST_BLOCK, step_name
from orchestrator.options import Options
from orchestrator.stages import facts
from orchestrator.stages.step import Context, Outline, Step
from orchestrator.stages.train import COMBINE

REPORT = "report.all"


def steps(experiment: Experiment, options: Options, outline: Outline) -> Iterator[Step]:
    scores = [step_name("score", name) for name in outline.scored(options)] or [COMBINE]
    depends = [facts.SETS, facts.KALDI_GRAPH]
    yield Step(REPORT, "report", report, depends, scores, scores, outputs=[experiment.report], light=True)


def report(context: Context) -> list[Path]:
    from orchestrator.monitor.report import write_report

    plan, options = context.plan, context.options
    sets, blocks = plan.outline.scored(options), plan.steps[LAST_BLOCK].parts
    write_report(context.experiment, options, sets, blocks, queued=plan.ledger is not None)
    return [context.experiment.report]
