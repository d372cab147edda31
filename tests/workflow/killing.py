"""Kills a run again and again, in every stage and in every way, and lets the same command finish it."""

import os
import signal
import time

from orchestrator.experiment.checkpoints import Checkpoints
from tests.waiting import wait_until
from tests.workflow.project import kill

# How the steps of each stage are named. Training is aimed at three times, since it has the most state.
AIMS = [
    ("data", "data."),
    ("features", "features."),
    ("egs", "egs."),
    *[("train", "train.last")] * 3,
    ("combine", "combine."),
    ("decode", "forward."),
    ("decode", "search."),
    ("score", "score.test"),
    ("report", "report."),
]
WAYS = ["driver", "all", "sigterm", "ctrl-c", "power", "job"]


def run_with_kills(project, random, aims=AIMS):
    """Returns the stage and the way of each kill that hit a live run."""
    kills = []
    ways = random.sample(WAYS * 2, len(aims))
    for (stage, step), way in zip(aims, ways, strict=True):
        driver = project.start()
        if _reach(project, driver, step, random):
            _kill(project, driver, way, random)
        status = driver.wait(timeout=120)
        output = driver.output.read_text()
        if status != 0:
            kills.append((stage, way))
        assert "Traceback" not in output and "korch: error" not in output, output
        # Half of the time the next run starts at once, among the dying jobs of this one.
        if random.random() < 0.5:
            wait_until(lambda: not project.processes(), 30)
    project.run()
    return kills


def _jobs(project, step=""):
    mark = f"workflow.job {project.options['exp']} {step}"
    return [pid for pid, command in project.processes().items() if mark in command]


def _reach(project, driver, step, random):
    earlier = set(_jobs(project))
    records = len(project.records()) + random.randrange(9)
    while driver.poll() is None:
        if set(_jobs(project, step)) - earlier and (
            step != "train.last" or len(project.records()) >= records
        ):
            longest = {"train.last": 0.02, "combine.": 3.0, "forward.": 2.0, "features.": 0.7}.get(step, 0.3)
            time.sleep(random.uniform(0, longest))
            return driver.poll() is None
        time.sleep(0.02)
    return False


def _kill(project, driver, way, random):
    if way == "ctrl-c":
        os.killpg(driver.pid, signal.SIGINT)
    elif way == "sigterm":
        driver.terminate()
    elif way == "driver":
        driver.kill()
    elif way == "job":
        kill(_jobs(project) or [driver.pid])
    else:
        while processes := project.processes():
            kill(processes)
    if way == "power":
        _lose_unsynced_files(project, random)


def _lose_unsynced_files(project, random):
    """What a power loss can do to the files that korch has not forced onto the disk."""
    checkpoints = Checkpoints(project.exp / "train")
    unsynced = [*checkpoints.directory.glob("jobs/*"), *project.exp.glob("jobs.jsonl")]
    if checkpoints.kept() and not (project.exp / "stamps/train.last.done").exists():
        unsynced.append(checkpoints.model(checkpoints.kept()[-1]))
    for path in unsynced:
        size = path.stat().st_size
        os.truncate(path, random.randrange(size + 1))
        if random.random() < 0.5:
            os.truncate(path, size)
