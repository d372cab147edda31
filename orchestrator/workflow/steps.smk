for _step in _korch.steps.values():

    rule:
        name:
            _step.name
        input:
            _korch.inputs(_step),
        output:
            _korch.outputs(_step),
        log:
            _korch.driver.experiment.step_log(_step.name),
        localrule: _step.light
        container:
            None
        threads: _korch.threads(_step)
        resources:
            gpu=(_korch.driver.gpus or 0) if _step.on_slots else 0,
        params:
            job=_korch.job(_step),
        # Until a job has its own handler, Ctrl-C would show a traceback. It notices the run's end anyway.
        shell:
            "trap '' INT; exec {params.job} {threads}"


if not _korch.driver.run:

    # Which test sets there are is known only once the corpus is read.
    rule test_sets:
        input:
            _korch.through("report"),
        output:
            _korch.any_output(),
