import sys
from functools import partial

from orchestrator.options import STAGES
from orchestrator.workflow.driver import Driver

korch = Driver(workflow, config)


onstart:
    korch.take_over_signals()


rule all:
    input:
        partial(korch.target_inputs, STAGES[-1]),
    localrule: True


for stage in STAGES:

    rule:
        name:
            stage
        input:
            partial(korch.target_inputs, stage),
        localrule: True


for step in korch.steps:

    rule:
        name:
            step.name
        input:
            partial(korch.step_inputs, step),
        output:
            korch.stamp(step),
        localrule: step.light
        threads: korch.threads(step)
        resources:
            gpu=korch.gpus(step),
        params:
            python=sys.executable,
            exp=korch.exp,
        # Until a job has its own handler, Ctrl-C would show a traceback. It notices the run's end anyway.
        shell:
            "trap '' INT; exec {params.python:q} -P -m orchestrator.workflow.job {params.exp:q} {rule:q} {threads}"
