"""SLURM, by way of sbatch, squeue and scancel. It needs no accounting database."""

import os
import re
from collections.abc import Sequence

from orchestrator.cluster.scheduler import Entry, Scheduler, State

_ENDINGS = {
    "COMPLETED": (State.ENDED, "left the queue as COMPLETED"),
    "FAILED": (State.ENDED, "left the queue as FAILED"),
    "TIMEOUT": (State.INTERRUPTED, "reached its time limit"),
    "PREEMPTED": (State.INTERRUPTED, "was pre-empted"),
    "NODE_FAIL": (State.INTERRUPTED, "lost its node"),
    "BOOT_FAIL": (State.INTERRUPTED, "lost its node"),
    "CANCELLED": (State.STOPPED, "was cancelled"),
    "DEADLINE": (State.STOPPED, "missed its deadline"),
    "OUT_OF_MEMORY": (State.STOPPED, "ran out of memory; raise --mem in the profile"),
}
# sbatch accepts such a job, which then waits for ever.
_HOPELESS = re.compile(r"PartitionTimeLimit|BadConstraints|(QOS|Assoc)Max\w*Per(Job|Node)\w*")
# What describes the job that we may be running in, and the user's defaults for what squeue and scancel see.
_NOT_PASSED_ON = re.compile(r"SLURM_(?!CONF|JWT$|CLUSTERS$)|SLURMD_|SQUEUE_|SCANCEL_|GPU_DEVICE_ORDINAL$")


class Slurm(Scheduler):
    def submit_line(self, name: str, request: Sequence[str]) -> list[str]:
        # The script opens its own log, since SLURM reads % and \ in a file's name.
        fixed = ["--parsable", "--no-requeue", "--output=/dev/null", "--export=ALL"]
        return ["sbatch", *fixed, f"--job-name={name}", *request]

    def check(self, request: Sequence[str]) -> None:
        self.ask(["sbatch", "--test-only", *request], "#!/bin/sh\n")

    def entries(self) -> list[Entry]:
        columns = "--format=%i|%T|%r|%j"
        lines = self.ask(["squeue", "--noheader", "--all", "--states=all", f"--user={os.getuid()}", columns])
        rows = (line.split("|", 3) for line in lines.splitlines())
        return [_entry(*row) for row in rows if len(row) == 4]

    def cancel(self, ids: Sequence[str]) -> None:
        self.ask(["scancel", "--quiet", *ids])

    def environment(self) -> dict[str, str]:
        return {
            name: value for name, value in super().environment().items() if not _NOT_PASSED_ON.match(name)
        }


def _entry(job_id: str, state: str, reason: str, name: str) -> Entry:
    if state in _ENDINGS:
        return Entry(job_id, name, *_ENDINGS[state], in_queue=False)
    if state != "PENDING":
        return Entry(job_id, name, State.RUNNING, "runs")
    if _HOPELESS.fullmatch(reason):
        return Entry(job_id, name, State.STOPPED, f"can never start ({reason}); change the profile's request")
    return Entry(job_id, name, State.WAITING, f"waits in the queue ({reason})")
