from orchestrator.workflow import RULES


include: RULES


workflow.default_target = "all"

# Rules of your own go here. They can name korch's files, such as exp/digits/final.safetensors.
