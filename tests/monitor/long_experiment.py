"""The records of a made-up run of Kaldi's length: 2,500 iterations that ramp from 3 to 18 jobs, on GPUs."""

import random
from collections import Counter

import yaml

from orchestrator.base.records import write_records
from orchestrator.experiment.checkpoints import Checkpoints
from orchestrator.experiment.paths import Experiment
from orchestrator.experiment.timings import account_for
from orchestrator.options import Options
from orchestrator.train.schedule import format_schedule, make_schedule

JOB_SECONDS = 30


def fabricate(root, slots=4, pieces=4375, done=1.0, busy=0.99):
    """`done` is the share of the iterations that have run, and `busy` that of the steps' time on the card."""
    experiment, chance = Experiment(root), random.Random(0)
    options = Options(num_jobs_initial=3, num_jobs_final=18, num_epochs=6)
    schedule = make_schedule(options, pieces)
    jobs, accounts, evaluations, now = [], [], [], 1.8e9
    for row in schedule[: int(len(schedule) * done)]:
        objective = -0.3 - 2 / (1 + row.iteration / 40) + chance.gauss(0, 0.02)
        free, seconds, ran = [now] * slots, {slot: Counter() for slot in range(slots)}, []
        for job in range(1, row.jobs + 1):
            slot = free.index(min(free))
            phases = {"compute": chance.gauss(JOB_SECONDS, 0.5), "input": chance.expovariate(1), "save": 0.3}
            ran.append(_job(row.iteration, job, slot, free[slot], phases, objective))
            ran[-1] |= {"fast_paths": ["graph", "kernel"], "device_seconds": busy * phases["compute"]}
            free[slot] = ran[-1]["end"]
            seconds[slot].update(phases)
        merge = 0.2 * row.jobs
        for slot, spent in seconds.items():
            spent.update(idle=max(free) - free[slot], merge=merge)
        account = account_for(row.iteration, now, max(free) + merge, objective, ran, seconds)
        accounts.append({**account, "opens_block": not accounts, "obstacles": []})
        jobs += ran
        now = account["end"]
        if (row.iteration + 1) % 5 == 0:
            wer = round(-25 * objective, 2)
            found = {"wer": wer, "errors": int(100 * wer), "objective": objective - 0.1, "conditions": ""}
            evaluations.append({"iteration": row.iteration + 1, "end": now, **found})
    write_records(experiment.jobs, jobs)
    write_records(experiment.iterations, accounts)
    write_records(experiment.evaluations, evaluations)
    experiment.schedule.write_text(format_schedule(schedule))
    experiment.config.write_text(yaml.safe_dump(options.model_dump(mode="json"), sort_keys=False))
    experiment.models.mkdir()
    Checkpoints(experiment.models).model(len(accounts)).touch()
    return experiment


def _job(iteration, job, slot, start, phases, objective):
    place = {"slot": slot, "device": f"GPU-{slot:036}", "host": f"node{slot // 4}"}
    times = {"start": start, "end": start + sum(phases.values()), "seconds": phases}
    gauges = {
        "host_cpu": 12.5,
        "host_iowait": 0.1,
        "disk_bytes": 1000,
        "gpu_utilisation": 91.0,
        "gpu_memory": 2**33,
    }
    rest = {"threads": 1, "splits": 1, "peak_memory": 2**33, "attempts": 1, "precision": "bf16"}
    rest |= {"frames": 400_000, "objective": objective, "checksum": "0" * 32, "parent": "0" * 32}
    return {"iteration": iteration, "job": job, **place, **times, "gauges": gauges, **rest}
