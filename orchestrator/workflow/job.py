"""What each Snakemake job runs: `python -m orchestrator.workflow.job EXP STEP THREADS`."""

import os
import sys
from pathlib import Path

from orchestrator.base.console import say
from orchestrator.errors import DamagedFileError, KorchError, explain
from orchestrator.experiment.lock import Ownership
from orchestrator.experiment.paths import Experiment
from orchestrator.slots.process import ONE_THREAD
from orchestrator.stages.lending import locate
from orchestrator.stages.run_plan import EXIT_REPORTED, RunPlan, report_failure
from orchestrator.stages.step import Context
from orchestrator.stages.visibility import await_inputs


def main(root: str, name: str, threads: str) -> int:
    # Before numpy loads. Snakemake sets them to `threads`, which no step means for its BLAS.
    os.environ.update(ONE_THREAD)
    experiment = Experiment(Path(root))
    try:
        with Ownership(experiment).serve():
            await_inputs(experiment, name)
            plan = RunPlan.read(experiment)
            Context(locate(plan.options), plan, name, int(threads)).run()
    except KeyboardInterrupt:
        return 130
    except (KorchError, OSError) as error:
        return _fail(experiment, name, explain(error) + _discard_if_damaged(experiment, error))
    return 0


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


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
