import pytest

from tests.workflow.project import Project

# 4 iterations.
QUICK = {"num_epochs": 2, "lm_weights": "1", "conv_channels": 0}


@pytest.fixture
def fresh(project, monkeypatch):
    """The tiny project as the working directory."""
    monkeypatch.chdir(project.directory)
    project.options |= QUICK
    return project


@pytest.fixture(scope="package")
def _trained(tmp_path_factory):
    project = Project.create(tmp_path_factory.mktemp("trained") / "project")
    project.run_here(**QUICK)
    return project


@pytest.fixture
def trained(_trained, tmp_path, monkeypatch):
    project = _trained.copy(tmp_path / "project")
    monkeypatch.chdir(project.directory)
    project.options |= QUICK
    return project
