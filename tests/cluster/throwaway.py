"""A real scheduler for one test, which joins the namespaces that `with-cluster` has made for it."""

import ctypes
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from orchestrator.cluster.queue import SCHEDULERS, Site
from tests.needs import require

WITH_CLUSTER = Path(__file__).with_name("with-cluster")
ONE_GPU = {"slurm": "--gres=gpu:1", "gridengine": "-l gpu=1"}
HELD = {"slurm": "--hold", "gridengine": "-h"}


class Cluster:
    def __init__(self, name, env, unshare):
        self.name, self.env, self._unshare = name, env, unshare
        self.scheduler = SCHEDULERS[name]()

    def site(self, **settings):
        return Site(self.name, **{"gpu_jobs": ONE_GPU[self.name], "poll_seconds": 0.3, **settings})

    def profile(self, project, *arguments):
        """Snakemake's arguments for the profile as it ships, with a quicker look at the queue."""
        project.env |= self.env
        return [*arguments, "--profile", f"conf/{self.name}", "--seconds-between-status-checks=1"]

    def do(self, *command):
        return self.scheduler.ask(command)

    def jobs(self, prefix=""):
        """The ids of the jobs in the queue, by name."""
        entries = self.scheduler.entries()
        return {each.name: each.id for each in entries if each.in_queue and each.name.startswith(prefix)}

    def job(self, prefix):
        (job_id,) = self.jobs(prefix).values()
        return job_id

    def submit(self, name, *request, command="true"):
        self.scheduler.ask(self.scheduler.submit_line(name, request), f"#!/bin/sh\n{command}\n")

    def daemon(self, name):
        """Its process id. The first process of the cluster's namespace has adopted it."""
        adopted = _children(_children(self._unshare)[0])
        return next(pid for pid in adopted if Path(f"/proc/{pid}/comm").read_text().strip() == name)

    def preempt(self, node):
        self.submit("urgent", "--partition=urgent", f"--nodelist={node}", "--cpus-per-task=4")


def why_no_cluster(name):
    daemon = {"slurm": "slurmctld", "gridengine": "sge_qmaster"}[name]
    if not shutil.which(daemon, path=f"{os.environ['PATH']}:/usr/sbin"):
        return f"needs {name}; see .ci/run"
    probe = subprocess.run("unshare --net --mount true", shell=True, capture_output=True)
    return "needs root, to give a scheduler namespaces of its own" if probe.returncode else None


@contextmanager
def throwaway(name, monkeypatch):
    reason = why_no_cluster(name)
    require(not reason, reason)
    command = [WITH_CLUSTER, name, "sh", "-c", "env | grep -E '^(SLURM_CONF|SGE_|CLUSTER_DIR)'; echo; cat"]
    with ExitStack() as stack:
        holder = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        env = dict(line.split("=", 1) for line in iter(lambda: holder.stdout.readline().strip(), ""))
        assert env, f"{name} did not start"
        unshare = _children(holder.pid)[0]
        for kind in ("net", "uts"):
            stack.callback(_join, stack.enter_context(open(f"/proc/thread-self/ns/{kind}")))
            _join(stack.enter_context(open(f"/proc/{unshare}/ns/{kind}")))
        for variable, value in env.items():
            monkeypatch.setenv(variable, value)
        yield Cluster(name, env, unshare)


def _children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def _join(namespace):
    """It holds for this thread, and for the threads and processes that it starts."""
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), "setns")
