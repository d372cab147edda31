"""The main job through Snakemake: `python -m tests.gpu.training PART DIR`, on the bundle's card."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

from orchestrator.slots.cpus import usable_cores
from orchestrator.slots.inventory import Inventory
from tests.gpu.speech import CORPUS, cut_corpus
from tests.objectives.nnet3.recipe import TDNN, TINY, arguments, bring
from tests.slots.processes import KORCH
from tests.workflow.project import Project, kill

ON_GPU = "KORCH_HELD_GPUS" in os.environ
FRAME_SECONDS = 0.01
KILLED_AFTER = 3  # iterations
SAMPLE_SECONDS = 0.1
# The large model trains for so long, or until so long after its start, and is then stopped.
TRAINING_SECONDS, LONGEST_RUN = (40, 80) if ON_GPU else (1, float("inf"))

CPU_BYTES = {"train-clean-5": 500_000, "dev-tune": 60_000, "dev-clean-2": 60_000}
CPU_OPTIONS = {
    "speeds": 1,
    "hidden_dim": 32,
    "num_hidden_layers": 2,
    "num_epochs": 5,
    "samples_per_iter": 2500,
    "minibatch_size": 2,
    "max_models_combine": 2,
    "lm_order": 1,
    "max_active": 200,
    "lm_weights": 1,
    "word_insertion_penalties": 0,
}


def open_project(directory, **options):
    project, corpus = Project(directory), Path(os.environ["KORCH_TEST_DATA"], CORPUS)
    if not directory.exists():
        subprocess.run([*KORCH, "init", directory], check=True, stdout=subprocess.DEVNULL)
    if ON_GPU:
        project.env["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"]
    else:
        whole, corpus = corpus, directory / "corpus"
        if not corpus.exists():
            cut_corpus(whole, corpus, CPU_BYTES)
    small = {"use_gpu": "yes"} if ON_GPU else CPU_OPTIONS
    project.options = {"corpus": corpus, "exp": "exp/main", **options, **small}
    return project


def start(project, *targets):
    resources = ["--resources", "gpu=1"] if ON_GPU else []
    return project.start(*targets, *resources, cores=usable_cores() if ON_GPU else 1)


def require(condition, problem, driver=None):
    """The summary shows the last lines, so the cause goes after Snakemake's own account of a failure."""
    if not condition:
        output = driver.output.read_text() if driver else ""
        causes = re.findall(r"^(?:korch: error|[\w.]+Error): .*", output, re.MULTILINE)
        sys.exit("\n".join([output, *causes[:3], problem]))


def finish(project, *targets):
    driver = start(project, *targets)
    require(driver.wait() == 0, f"the run ended with status {driver.returncode}", driver)
    require("Traceback" not in driver.output.read_text(), "the run printed a traceback", driver)


def kill_all(project, driver):
    while processes := project.processes():
        kill(processes)
    driver.wait()


def lacking_fast_paths(records, fused=True):
    """Those that a job on a card should have run by, and did not."""
    lacking = set()
    for record in records:
        due = {"kernel", "graph", *["fused"] * (fused and record["precision"] in ("bf16", "fp16"))}
        lacking |= due - set(record["fast_paths"])
    return sorted(lacking)


def check_devices(project, records, fused=True):
    paths = sorted({", ".join(record["fast_paths"]) or "none" for record in records})
    print(f"fast paths of {len(records)} jobs in {records[-1]['precision']}: {'; '.join(paths)}")
    if ON_GPU:
        require(all(record["device"] != "cpu" for record in records), "some jobs ran on the CPU")
        if lacking := lacking_fast_paths(records, fused):
            logs = "".join(path.read_text() for path in project.exp.glob("log/train.*.log"))
            reasons = sorted(set(re.findall("the plain path .*", logs)))
            sys.exit("\n".join([*reasons, f"some jobs ran without these fast paths: {', '.join(lacking)}"]))


class ChainProject(Project):
    """`korch chain`, on Kaldi's egs for a little of AN4."""

    def __init__(self, directory):
        super().__init__(directory)
        self.options = {"exp": TINY["dir"]}
        bring(Path(os.environ["KORCH_TEST_DATA"], TDNN), self.exp, chunks=100 if ON_GPU else 20)
        if ON_GPU:
            self.env["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"]

    def command(self, *flags, cores):
        changes = (
            {"use-gpu": "yes", "precision": None, "wer-every": None, "trainer.num-epochs": 8}
            if ON_GPU
            else {}
        )
        changes = {"trainer.num-epochs": 3, "stage": None if self.records() else 0} | changes
        return [*KORCH, "chain", *arguments(changes), *flags, f"--cores={cores}"]


def open_recipe(directory, objective):
    # Short jobs, so that there are enough iterations to kill one in the middle.
    options = {"objective": objective, "num_epochs": 9, "samples_per_iter": 200_000}
    return open_project(directory, recipe="mini_librispeech", **options)


def kill_and_resume(project, result, pattern, fused=True):
    """It prints the line of the file `result` that has the `pattern`."""
    driver = start(project)
    while not any(record["iteration"] >= KILLED_AFTER for record in project.records()):
        require(driver.poll() is None, "the run ended before it could be killed", driver)
        time.sleep(0.05)
    kill_all(project, driver)
    killed, reached = time.time(), max(record["iteration"] for record in project.records())
    finish(project)
    records = project.records()
    later = [record["iteration"] for record in records if record["start"] > killed]
    require(later, "the training was over when it was killed")
    print(f"killed in iteration {reached}, resumed at {min(later)}, ended with {max(later)}")
    first, last = (
        fmean(each["objective"] for each in records if each["iteration"] == x) for x in (0, max(later))
    )
    print(f"the objective went from {first:.3f} to {last:.3f}")
    print(f"{result}:", re.findall(f"{pattern}.*", (project.exp / result).read_text())[0])
    require(min(later) >= reached - 1, "the kill lost more than one iteration")
    require(last > first, "the model learnt nothing")
    check_devices(project, records, fused)


def open_large(directory):
    """With more epochs than any card gets through, so that time ends the run."""
    # A job is at most an epoch over the number of jobs. Nine speeds make it as long as on a large corpus.
    speeds = ",".join(f"{0.9 + 0.025 * step:g}" for step in range(9))
    jobs = {"speeds": speeds, "num_jobs_initial": 2, "num_jobs_final": 2, "samples_per_iter": 4_000_000}
    return open_project(directory, recipe="mini_librispeech_large", num_epochs=100, num_blocks=1, **jobs)


def pace(jobs, samples):
    """From the first job's start to the last one's end. `samples` are NVML's, as (Unix seconds, percent)."""
    begin, end = min(job["start"] for job in jobs), max(job["end"] for job in jobs)
    seconds, frames = end - begin, sum(job["frames"] for job in jobs)
    busy = [percent for when, percent in samples if begin <= when <= end and percent is not None]
    computing = [job["device_seconds"] for job in jobs]
    return {
        "seconds": seconds,
        "% busy, by NVML": fmean(busy) if busy else None,
        "% busy, by device_seconds": None if None in computing else 100 * sum(computing) / seconds,
        "frames a second": frames / seconds,
        f"hours of audio per {'GPU' if ON_GPU else 'core'}-hour": frames * FRAME_SECONDS / seconds,
    }


def measure_large(directory):
    project, inventory, samples = open_large(directory), Inventory(), []
    driver, started, records = start(project, "train"), time.time(), []
    while driver.poll() is None and time.time() < started + LONGEST_RUN:
        if ON_GPU:
            samples.append((time.time(), inventory.utilisation(inventory.visible[0])))
        records = project.records()
        if records and records[-1]["iteration"] > 1 and time.time() > records[0]["start"] + TRAINING_SECONDS:
            break
        time.sleep(SAMPLE_SECONDS)
    require(not driver.poll(), f"the run ended with status {driver.returncode}", driver)
    kill_all(project, driver)
    later = [record for record in records if record["iteration"] > 0]
    require(later, "the first iteration did not end in time", driver)

    print(*re.findall(r"[\d,]+ parameters", driver.output.read_text())[:1])
    print(f"the first job began {records[0]['start'] - started:.0f} s after the command")
    print(f"{len(records)} jobs of {fmean(record['frames'] for record in records):,.0f} frames")
    whole, warm = pace(records, samples), pace(later, samples)
    print(f"{'':<30}{'all iterations':>16}{'after the first':>18}")
    for name in whole:
        one, other = ("-" if each[name] is None else f"{each[name]:,.1f}" for each in (whole, warm))
        print(f"{name:<30}{one:>16}{other:>18}")
    print(f"peak memory on the card: {max(record['peak_memory'] for record in records) / 2**30:.1f} GiB")
    subprocess.run([*KORCH, "status", project.exp], stdout=sys.stderr)
    check_devices(project, records)
    require(not ON_GPU or whole["% busy, by device_seconds"], "the jobs gave no device_seconds")


def main(part, directory):
    if part == "large-egs":
        finish(open_large(directory), "egs")
    elif part == "large":
        measure_large(directory)
    elif part == "chain":
        # Its network runs under autocast, so no weights are cast in one launch.
        kill_and_resume(
            ChainProject(directory), "log/compute_prob_valid.final.log", "'output' is", fused=False
        )
    else:
        kill_and_resume(open_recipe(directory, part), "decode_dev-clean-2/wer", "%WER")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
