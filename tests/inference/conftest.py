import pytest

from tests.workflow.project import Project

OPTIONS = {
    **dict.fromkeys(["lexicon", "lm", "dev", "lm_weights"]),
    "hidden_dim": 64,
    "num_hidden_layers": 3,
    "num_epochs": 8,
    "minibatch_size": 8,
    "wer_every": 8,
    "num_jobs_initial": 1,
    "num_jobs_final": 1,
    "samples_per_iter": 20000,
    "initial_effective_lrate": 0.02,
}


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A small CTC model of characters that does recognise digits. Change none of its files."""
    project = Project.create(tmp_path_factory.mktemp("trained"), train=slice(0, 260), test=slice(0, 26))
    project.options |= OPTIONS
    project.run_here()
    return project
