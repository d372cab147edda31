"""The train and combine stages: the schedule, blocks of iterations, and the final model."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.base.console import say
from orchestrator.base.files import write_text
from orchestrator.base.heap import keep_freed_memory
from orchestrator.experiment.digests import digest_lines
from orchestrator.experiment.paths import DEV, TRAIN, Experiment
from orchestrator.experiment.stamps import GRAPH, LAST_BLOCK, SCHEDULE, Stamps, read_facts
from orchestrator.options import Options, names_in
from orchestrator.registry import OBJECTIVES
from orchestrator.stages import facts
from orchestrator.stages.data import DATA
from orchestrator.stages.egs import EGS, example_facts
from orchestrator.stages.graph import SEARCH_FACTS
from orchestrator.stages.shared_egs import borrowed_products
from orchestrator.stages.step import Context, Outline, Step, position
from orchestrator.train.schedule import format_schedule

if TYPE_CHECKING:
    from orchestrator.slots.pool import Pool
    from orchestrator.train.plan import TrainingPlan

COMBINE = "combine.all"

TRAINING_FACTS = [
    *example_facts(TRAIN),
    facts.INIT_MODEL,
    facts.MODEL_SOURCE,
    facts.OWN_EXAMPLES,
    *names_in("data", "network", "train"),
]
MODEL_FACTS = [*TRAINING_FACTS, *example_facts(DEV)]
# Their digest is stored with each measurement, so this list must not follow the registry.
_EVALUATION_FACTS = [
    *(fact for fact in example_facts(DEV) if fact not in names_in("egs")),
    *["train_pronunciations", "frame_subsampling_factor", "phone_context", "min_biphone_count"],
    *["phone_lm_order", "num_extra_lm_states"],
    *SEARCH_FACTS,
]

# Starting a block costs seconds, which hours of training hide.
_UTTERANCES_PER_BLOCK = 500_000
_MOST_BLOCKS = 20


def steps(experiment: Experiment, options: Options, outline: Outline) -> Iterator[Step]:
    after = [GRAPH if options.decodes else DATA, *([] if options.egs_dir else [EGS])]
    files, step = [experiment.schedule], partial(Step, reads=[facts.BORROWED])
    yield step(SCHEDULE, "train", write_schedule, TRAINING_FACTS, after, outputs=files, light=True)
    seen = outline.sizes[TRAIN] * len(options.speeds) * options.num_epochs
    blocks = options.num_blocks or min(math.ceil(max(seen, 1) / _UTTERANCES_PER_BLOCK), _MOST_BLOCKS)
    after = [SCHEDULE]
    for block in range(blocks):
        name = LAST_BLOCK if block + 1 == blocks else f"train.{block + 1}_of_{blocks}"
        yield step(name, "train", train_block, TRAINING_FACTS, after, part=block, parts=blocks, on_slots=True)
        after = [name]
    files = [experiment.final]
    yield step(COMBINE, "combine", combine, MODEL_FACTS, after, after, outputs=files, on_slots=True)


def write_schedule(context: Context) -> list[Path]:
    context.notes["borrowed"] = borrowed_products(context.experiment)
    plan = _plan(context)
    write_text(context.experiment.schedule, format_schedule(plan.schedule))
    say(plan.describe())
    return [context.experiment.schedule]


def train_block(context: Context) -> list[Path]:
    keep_freed_memory()  # else most of a merge is page faults
    plan, exit_stage = _plan(context), context.options.exit_stage
    end = len(plan.schedule) * (context.step.part + 1) // context.step.parts
    if exit_stage is not None and (stop := position(exit_stage)).stage == "train" and stop.iteration < end:
        end = stop.iteration
        context.notes["exit_stage"] = exit_stage
    context.notes["end"] = end
    # The first iteration's workers all start while one makes the first model, unless they queue.
    first = plan.schedule[0].jobs if plan.schedule and not context.plan.ledger else 1
    with context.pool(plan.most_jobs, announce=True, min_jobs=first) as pool:
        if _train(context, plan, pool, end) is not None:
            context.notes["end"] = min(end, context.experiment.checkpoints.kept()[-1])
    return []


def combine(context: Context) -> list[Path]:
    from orchestrator.train.combine import candidate_sizes

    experiment, plan = context.experiment, _plan(context)
    with context.pool(len(candidate_sizes(len(plan.late)))) as pool:
        # This trains only if a late model has been damaged since.
        late = plan.late
        if (best := _train(context, plan, pool, len(plan.schedule))) is not None:
            patience = context.options.early_stopping
            say(f"stopping early: {patience} iterations after model {best}, the dev set does no better")
            late = range(best, best + 1)
        # How ready-made features were computed is not known.
        ready_made = (experiment.data(TRAIN) / "feats.scp").exists()
        features = {} if ready_made else asdict(context.plan.feature_config)
        OBJECTIVES[context.options.objective].combine(experiment, context.options, late, pool, features)
        experiment.checkpoints.clear_jobs()
    return [experiment.final]


def _plan(context: Context) -> "TrainingPlan":
    from orchestrator.train.plan import plan_training

    return plan_training(context.experiment, context.options)


def _train(context: Context, plan: "TrainingPlan", pool: "Pool", end: int) -> int | None:
    """The checkpoint that early stopping has settled on, if any."""
    from orchestrator.evaluation.background import BackgroundEvaluator
    from orchestrator.experiment.timings import TimingLog
    from orchestrator.monitor.progress import show_progress
    from orchestrator.stages.pools import worker_command
    from orchestrator.train.loop import Trainer

    experiment, options, stamps = context.experiment, context.options, Stamps(context.experiment)
    known = read_facts(experiment) or {}
    conditions = digest_lines([options.wer_utterances, *map(known.get, _EVALUATION_FACTS)])
    command = worker_command(experiment, context.step.name)
    evaluator = BackgroundEvaluator(experiment, options, plan, pool, command, conditions)
    # The step was due when the run began, or the last of the steps ended that it waits for.
    awaited = [experiment.run_plan, *map(stamps.path, context.step.after)]
    due = max(path.stat().st_mtime for path in awaited if path.exists())
    timings = TimingLog(experiment, context.timesheet, due=due, queued=context.plan.ledger is not None)
    with evaluator, show_progress(plan.schedule, evaluator.latest) as report:
        trainer = Trainer(experiment, options, plan, pool, evaluator, timings, context.plan.decoding_bytes)
        trainer.train(end, report)
    return evaluator.stopped_at()
