"""The executor that a cluster profile names, as `executor: korch`.

Snakemake's generic one starts a second Snakemake in every job, asks the scheduler about each job in turn, and
cannot tell a time limit from a failure.
"""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor
from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

from orchestrator.errors import KorchError, explain

# Between looks at the jobs' logs. The scheduler is asked far less often.
_LOOK_SECONDS = 0.25

common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    auto_deploy_default_storage_provider=False,
)


def _setting(meaning: str) -> Any:
    return field(default="", metadata={"help": meaning})


@dataclass
class ExecutorSettings(ExecutorSettingsBase):  # type: ignore[misc]
    scheduler: str = _setting("slurm or gridengine.")
    all_jobs: str = _setting("Options of sbatch or qsub for every job.")
    cpu_jobs: str = _setting("Further options for a job that needs no GPU.")
    gpu_jobs: str = _setting("Further options for a job that needs one GPU.")

    chosen: ClassVar["ExecutorSettings | None"] = None
    """Snakemake makes settings only for the executor in use, but shows them to no Snakefile or dry run."""

    def __post_init__(self) -> None:
        ExecutorSettings.chosen = self


class Executor(RemoteExecutor):  # type: ignore[misc]
    def run_job(self, job: Any) -> None:
        queueing, step = self.workflow.korch.queueing_for(job.name)
        active = SubmittedJobInfo(job, aux={"failures": queueing.failures})
        outputs = [Path(str(path)) for path in job.output]
        try:
            if step:
                submission = queueing.submit(step.name, job.shellcmd, outputs, gpu=queueing.needs_gpu(step))
            else:
                # A user's rule runs as under any other executor.
                name, gpu = f"{job.name}.{job.jobid}", bool(job.resources.get("gpu"))
                submission = queueing.submit(name, self.format_job_exec(job), outputs, gpu=gpu)
        except (KorchError, OSError) as error:
            self._fail(active, error)
        else:
            active.aux["submission"] = submission
            self.report_job_submission(active)

    async def check_active_jobs(self, active_jobs: list[Any]) -> AsyncIterator[Any]:
        for active in active_jobs:
            try:
                done = self.wait and active.aux["submission"].is_done()
            except (KorchError, OSError) as error:
                self._fail(active, error)
                continue
            if done:
                self.report_job_success(active)
            elif self._is_lost_cause() and active.aux["submission"].job.host is None:
                # Snakemake lets jobs finish before it reports a failure, and this one might wait for hours.
                self.report_job_error(active)
            else:
                yield active

    async def sleep(self) -> None:
        await asyncio.sleep(_LOOK_SECONDS)

    def cancel_jobs(self, active_jobs: list[Any]) -> None:
        """The driver cancels by name, which also finds the workers, and a job being submitted."""

    def _is_lost_cause(self) -> bool:
        return bool(self.workflow.scheduler.failed) and not self.workflow.execution_settings.keep_going

    def _fail(self, active: Any, error: KorchError | OSError) -> None:
        active.aux["failures"].append(explain(error))
        self.report_job_error(active, msg=f"{explain(error)}\n")
