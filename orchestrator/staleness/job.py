"""A step as a job of its own: its log, and how it fails."""

import os
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.base.console import say, transcripts
from orchestrator.errors import DamagedFileError, KorchError, explain
from orchestrator.experiment.last_run import EXIT_REPORTED, report_failure
from orchestrator.experiment.lock import Ownership
from orchestrator.experiment.paths import Experiment
from orchestrator.experiment.pins import Pinned
from orchestrator.experiment.stamps import SCHEDULE, Stamps
from orchestrator.slots import joblog
from orchestrator.slots.process import ONE_THREAD
from orchestrator.stages.run_plan import RunPlan, await_inputs
from orchestrator.stages.shared_egs import locate
from orchestrator.stages.step import Context


def main(root: str, name: str, threads: str) -> int:
    # Before numpy loads. Snakemake sets them to `threads`, which no step means for its BLAS.
    os.environ.update(ONE_THREAD)
    experiment = Experiment(Path(root))
    try:
        with Ownership(experiment).serve(), _logging(experiment, name):
            await_inputs(experiment, name)
            plan = RunPlan.read(experiment)
            run_step(Context(locate(plan.options), plan, name, int(threads)))
    except KeyboardInterrupt:
        return 130
    except (KorchError, OSError) as error:
        return _fail(experiment, name, explain(error) + _discard_if_damaged(experiment, error))
    return 0


def run_step(context: Context) -> None:
    experiment, step, stamps = context.experiment, context.step, Stamps(context.experiment)
    # It has one if its result has come back with training that was set aside.
    if stamps.read(step.name):
        return
    with Pinned(experiment, step.name).reading():
        if step.name == SCHEDULE:
            from orchestrator.staleness.restore import restore_training

            restore_training(experiment, context.plan, or_begin=True)
        products = step.work(context)
    stamps.write(step.name, products, context.notes)


@contextmanager
def _logging(experiment: Experiment, name: str) -> Iterator[None]:
    """The rule's log has what the step said, and then what it wrote or why it failed."""
    log, start = experiment.step_log(name), time.monotonic()
    joblog.write_header(log, f"{name} of {experiment.root}, on {os.uname().nodename}")
    transcripts.append(str(log))
    try:
        yield
    except BaseException as error:
        cause = explain(error) if isinstance(error, KorchError | OSError) else traceback.format_exc()
        status, remark = (130, "Stopped") if isinstance(error, KeyboardInterrupt) else (1, f"Failed: {cause}")
        raise
    else:
        status, remark = 0, "\n# ".join(f"Wrote {path}" for path in Stamps(experiment).products(name))
    finally:
        with suppress(OSError):
            joblog.write_footer(log, status, time.monotonic() - start, remark)


def _discard_if_damaged(experiment: Experiment, error: Exception) -> str:
    """A file can rot without a change to its times. Once it is gone, the next run sees that it is needed."""
    if not isinstance(error, DamagedFileError):
        return ""
    path = Path(error.path).resolve()
    if not path.is_relative_to(experiment.root.resolve()):
        return ". Make it again with stage=features in the experiment that it belongs to."
    path.unlink(missing_ok=True)
    return ". Run the same command again, and it will be rebuilt."


def _fail(experiment: Experiment, name: str, message: str) -> int:
    try:
        report_failure(experiment, name, message)
    except OSError:
        say(f"error: {message}")
        return 1
    return EXIT_REPORTED
