"""GridEngine, by way of qsub, qstat and qdel. qacct is not used: it hears of a job's end too late."""

import contextlib
import itertools
import os
import pwd
import shlex
import time
from collections.abc import Sequence
from xml.etree import ElementTree

from orchestrator.cluster.scheduler import Entry, Scheduler, SchedulerError, State

# `qsub -w v` ignores what hosts report, and so takes these for unknown unless the site counts them.
_REPORTED_BY_HOSTS = ("mem_free", "mf", "mem_total", "mt", "virtual_free", "vf", "swap_free", "sf")
# A master that restarts marks every queue `u` until its host has reported, which takes up to a few minutes.
_UNREACHABLE_SECONDS = 300


class GridEngine(Scheduler):
    def __init__(self, *_: Sequence[str]) -> None:
        self._unreachable_since: dict[str, float] = {}

    def submit_line(self, name: str, request: Sequence[str]) -> list[str]:
        # The script opens its own log, since qsub reads $ , and : in a file's name. -C '' keeps qsub from
        # looking for options in the script.
        fixed = shlex.split("-terse -V -b n -C '' -S /bin/sh -r n -j y -o /dev/null")
        return ["qsub", *fixed, "-N", name, *request]

    def check(self, request: Sequence[str]) -> None:
        if "-w" in request:
            return
        verifiable: list[str] = []
        for previous, word in itertools.pairwise(["", *request]):
            if previous != "-l":
                verifiable.append(word)
            elif kept := [each for each in word.split(",") if each.split("=")[0] not in _REPORTED_BY_HOSTS]:
                verifiable.append(",".join(kept))
            else:
                verifiable.pop()
        self.ask(["qsub", "-w", "v", *verifiable], "true\n")

    def entries(self) -> list[Entry]:
        # If the master does not answer, the hosts get their time anew.
        earlier, self._unreachable_since, now = self._unreachable_since, {}, time.monotonic()
        entries: dict[str | None, tuple[ElementTree.Element, bool]] = {}
        # A user's ~/.sge_qstat may narrow the queues. But to name them all hides the jobs that fit none.
        for holder in (*self._listing().iter(), *self._listing("-q", "*").iter()):
            queue = holder.findtext("name", "")
            # A queue's state has a `u` while its host does not answer.
            if holder.tag == "Queue-List" and "u" in holder.findtext("state", ""):
                self._unreachable_since[queue] = earlier.get(queue, now)
            is_lost = now - self._unreachable_since.get(queue, now) > _UNREACHABLE_SECONDS
            entries |= {job.findtext("JB_job_number"): (job, is_lost) for job in holder.findall("job_list")}
        return [self._entry(job, unreachable=is_lost) for job, is_lost in entries.values()]

    def cancel(self, ids: Sequence[str]) -> None:
        try:
            self.ask(["qdel", *ids])
        except SchedulerError:
            # qdel also complains of jobs that have ended meanwhile, or that it is deleting already.
            if any(entry.id in ids and entry.in_queue for entry in self.entries()):
                raise

    def time_limit(self, request: Sequence[str]) -> float | None:
        lists = [word for previous, word in itertools.pairwise(request) if previous == "-l"]
        resources = dict(each.partition("=")[::2] for each in ",".join(lists).split(","))
        with contextlib.suppress(KeyError, ValueError):
            parts = reversed(resources["h_rt"].split(":"))
            return float(sum(float(part or 0) * 60**place for place, part in enumerate(parts)))
        return None

    def _listing(self, *options: str) -> ElementTree.Element:
        user = pwd.getpwuid(os.getuid()).pw_name
        answer = self.ask(["qstat", "-f", "-ne", "-xml", "-s", "prs", "-u", user, *options])
        try:
            return ElementTree.fromstring(answer)
        except ElementTree.ParseError:
            raise SchedulerError(f"qstat -xml says: {answer[:200]}") from None

    def _entry(self, job: ElementTree.Element, *, unreachable: bool) -> Entry:
        job_id, name, state = (job.findtext(tag, "") for tag in ("JB_job_number", "JB_name", "state"))
        in_queue = "d" not in state
        if "E" in state:
            return Entry(job_id, name, State.INTERRUPTED, f"was in state {state}{self._error_reason(job_id)}")
        if unreachable:
            return Entry(job_id, name, State.INTERRUPTED, "lost its node", in_queue)
        if "q" in state:
            return Entry(job_id, name, State.WAITING, f"waits in the queue ({state})")
        return Entry(job_id, name, State.RUNNING, "runs", in_queue)

    def _error_reason(self, job_id: str) -> str:
        with contextlib.suppress(SchedulerError):
            for line in self.ask(["qstat", "-j", job_id]).splitlines():
                if line.startswith("error reason"):
                    return f" ({line.partition(':')[2].strip()})"
        return ""
