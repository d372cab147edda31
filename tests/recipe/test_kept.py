from orchestrator.experiment.migrate import DEFAULTS
from orchestrator.experiment.paths import Experiment
from orchestrator.experiment.stamps import read_facts, write_facts
from orchestrator.recipe.config_file import read_config


def test_an_experiment_keeps_a_default_that_has_changed_and_forgets_an_option_that_is_gone(project):
    project.run_here(target="data")
    facts = read_facts(experiment := Experiment(project.exp))
    facts["time_mask"] = 0.2
    facts[DEFAULTS]["options"] |= {"time_mask": 0.2, "gone": 1}
    write_facts(experiment, facts)
    project.run_here(target="data", stage="data")
    assert read_config(experiment.config)["time_mask"] == 0.2
