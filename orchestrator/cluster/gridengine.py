"""GridEngine, by way of qsub, qstat and qdel. qacct is not used: it hears of a job's end too late."""

import contextlib
import itertools
import os
import pwd
from collections.abc import Sequence
from xml.etree import ElementTree

from orchestrator.cluster.scheduler import Entry, Scheduler, SchedulerError, State

# `qsub -w v` ignores what hosts report, and so takes these for unknown unless the site counts them.
_REPORTED_BY_HOSTS = ("mem_free", "mf", "mem_total", "mt", "virtual_free", "vf", "swap_free", "sf")


class GridEngine(Scheduler):
    def submit_line(self, name: str, request: Sequence[str]) -> list[str]:
        # The script opens its own log, since qsub reads $ , and : in a file's name. -C '' keeps qsub from
        # looking for options in the script.
        fixed = [
            "-terse",
            "-V",
            "-b",
            "n",
            "-C",
            "",
            "-S",
            "/bin/sh",
            "-r",
            "n",
            "-j",
            "y",
            "-o",
            "/dev/null",
        ]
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
        answer = self.ask(["qstat", "-f", "-ne", "-xml", "-u", pwd.getpwuid(os.getuid()).pw_name])
        try:
            root = ElementTree.fromstring(answer)
        except ElementTree.ParseError:
            raise SchedulerError(f"qstat -xml says: {answer[:200]}") from None
        return [
            # A queue's state has a `u` while its host does not answer.
            self._entry(job, unreachable="u" in holder.findtext("state", ""))
            for holder in root.iter()
            for job in holder.findall("job_list")
        ]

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
