# The targets of one experiment. The rules of its steps, in steps.smk, follow once the workflow is parsed.
from orchestrator.options import STAGES as _STAGES
from orchestrator.workflow.hooks import add_experiment as _add_experiment

_korch = _add_experiment(workflow, config)


rule all:
    """Every stage, up to the scores and the report."""
    input:
        _korch.through(_STAGES[-1]),
    localrule: True


for _stage in _STAGES:

    rule:
        """This stage and those before it."""
        name:
            _stage
        input:
            _korch.through(_stage),
        localrule: True
