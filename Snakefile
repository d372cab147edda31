from orchestrator.workflow import RULES


include: RULES


workflow.default_target = "all"
