"""SLURM, by way of sbatch, squeue and scancel. It needs no accounting database."""

import argparse
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from orchestrator.cluster.scheduler import Entry, Scheduler, SchedulerError, State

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
_HOPELESS = re.compile(
    r"Partition(TimeLimit|Config)|BadConstraints|MaxMemPerLimit|(QOS|Account)NotAllowed|QOSMin\w+"
    r"|(QOS|Assoc)Max\w*Per(Job|Node)\w*"
)
_EMPTY_SCRIPT = "#!/bin/sh\n"
_COLUMNS = "--Format=JobID:|,Cluster:|,State:|,Reason:|,Partition:|,NodeList:|,Name:"
# What describes the job that we may be running in, and the user's defaults for what squeue and scancel see.
_NOT_PASSED_ON = re.compile(r"SLURM_(?!CONF|JWT$|CLUSTERS$)|SLURMD_|SQUEUE_|SCANCEL_|GPU_DEVICE_ORDINAL$")


class Slurm(Scheduler):
    def __init__(self, *requests: Sequence[str]) -> None:
        self._clusters = set(map(_clusters_of, requests or [()]))
        """Each is asked for its jobs. The empty name is the default cluster."""

    def submit_line(self, name: str, request: Sequence[str]) -> list[str]:
        # The script opens its own log, since SLURM reads % and \ in a file's name.
        fixed = ["--parsable", "--no-requeue", "--output=/dev/null", "--export=ALL"]
        return ["sbatch", *fixed, f"--job-name={name}", *request]

    def submit(self, name: str, request: Sequence[str], script: str) -> str:
        job_id = super().submit(name, request, script)
        if not _clusters_of(request) and (cluster := job_id.partition(";")[2]):
            self._clusters.add(cluster)  # a site's wrapper has chosen it
        return job_id

    def check(self, request: Sequence[str]) -> None:
        try:
            self.ask(["sbatch", "--test-only", *request], _EMPTY_SCRIPT)
        except SchedulerError:
            # That also fails while the nodes are drained, so an empty job is submitted, in each partition.
            partitions = self._try(request).split(",")
            refusals = []
            for partition in partitions if len(partitions) > 1 else ():
                try:
                    self._try([*request, f"--partition={partition}"])
                    return
                except SchedulerError as error:
                    refusals.append(f"in partition {partition}, {error}")
            if refusals:
                raise SchedulerError("\n".join(refusals)) from None

    def entries(self) -> list[Entry]:
        return [_entry(*row) for row in self._rows()]

    def cancel(self, ids: Sequence[str]) -> None:
        by_cluster = defaultdict(list)
        for number, _, cluster in (each.partition(";") for each in ids):
            by_cluster[cluster].append(number)
        for cluster, numbers in by_cluster.items():
            self.ask(["scancel", "--quiet", *_on(cluster), *numbers])

    def environment(self) -> dict[str, str]:
        return {
            name: value for name, value in super().environment().items() if not _NOT_PASSED_ON.match(name)
        }

    def _rows(self) -> Iterator[list[str]]:
        """The id as sbatch prints it, and the other columns."""
        for clusters in list(self._clusters):
            command = ["squeue", "--noheader", "--all", "--states=all", f"--user={os.getuid()}", _COLUMNS]
            for line in self.ask([*command, *_on(clusters)]).splitlines():
                if len(row := line.split("|", 6)) == 7:
                    yield [f"{row[0]};{row[1]}" if clusters else row[0], *row[2:]]

    def _try(self, request: Sequence[str]) -> str:
        """The partitions in which such a job waits."""
        job_id = self.submit("korch-check", request, _EMPTY_SCRIPT)
        try:
            row = next((row for row in self._rows() if row[0] == job_id), None)
        finally:
            self.cancel([job_id])
        if row and (entry := _entry(*row)).in_queue and entry.state == State.STOPPED:
            raise SchedulerError(f"a job with `{shlex.join(request)}` {entry.words}.")
        return row[3] if row else ""


def _clusters_of(request: Sequence[str]) -> str:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-M", "--clusters", "--cluster", nargs="?")
    given = parser.parse_known_args(request)[0].clusters
    return str(given or os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS", ""))


def _on(clusters: str) -> list[str]:
    return [f"--clusters={clusters}"] if clusters else []


def _entry(job_id: str, state: str, reason: str, partitions: str, nodes: str, name: str) -> Entry:
    if state in _ENDINGS:
        # A failed prolog cancels a job that may not be requeued.
        was_placed = state == "CANCELLED" and bool(nodes)
        return Entry(job_id, name, *_ENDINGS[state], in_queue=False, may_be_failed_start=was_placed)
    if state != "PENDING":
        return Entry(job_id, name, State.RUNNING, "runs")
    # With several partitions, the reason is that of only one.
    if _HOPELESS.fullmatch(reason) and "," not in partitions:
        return Entry(job_id, name, State.STOPPED, f"can never start ({reason}); change the profile's request")
    return Entry(job_id, name, State.WAITING, f"waits in the queue ({reason})")
