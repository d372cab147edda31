import os
import subprocess

import pytest
from hypothesis import settings

# Before numpy loads: a step that runs in a test's own process must sum as a worker does.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

from tests.needs import data_folder, kaldi_path, require
from tests.workflow.kaldi_project import KaldiProject
from tests.workflow.project import Project, cleaning_up
from tests.workflow.real_gpu import why_no_gpu

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """A GPU host lacks packages that the other tests import."""
    if config.getoption("markexpr") == "gpu" and collection_path.match("test_*.py"):
        return "mark.gpu" not in collection_path.read_text() or None
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        pytest.skip(reason)


@pytest.fixture(autouse=True)
def share_a_held_card(request):
    """Inside `korch run --gpu 1` the card is ours, so its tests need not take turns."""
    if request.node.get_closest_marker("gpu") and "KORCH_HELD_GPUS" in os.environ:
        patch = request.getfixturevalue("monkeypatch")
        patch.setenv("KORCH_LOCK_DIR", str(request.getfixturevalue("tmp_path") / "gpu-locks"))
        patch.setenv("KORCH_IGNORE_OTHER_PROGRAMS", "1")


@pytest.fixture(scope="session")
def shared():
    """The folder with real speech (`corpora/`) and real Kaldi output (`kaldi-an4/`)."""
    require(path := data_folder(), "needs the test data; set KORCH_TEST_DATA")
    return path


@pytest.fixture(scope="session")
def kaldi_env():
    """An environment with Kaldi's programs on its PATH."""
    require(path := kaldi_path(), "needs Kaldi's programs; set KORCH_TEST_KALDI")
    return {**os.environ, "PATH": path}


@pytest.fixture
def project(tmp_path):
    """A working directory with a tiny corpus, in which nothing has run."""
    with cleaning_up(Project.create(tmp_path / "project")) as fresh:
        yield fresh


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """The tiny project after an unbroken run. Read it only."""
    unbroken = Project.create(tmp_path_factory.mktemp("reference") / "project")
    unbroken.output = unbroken.run()
    return unbroken


@pytest.fixture
def finished(reference, tmp_path):
    """A copy of the reference, to change."""
    with cleaning_up(reference.copy(tmp_path / "project")) as copy:
        yield copy


@pytest.fixture(scope="session")
def an4(shared):
    """What real Kaldi wrote for AN4."""
    return shared / "kaldi-an4"


@pytest.fixture
def kaldi_project(an4, tmp_path, monkeypatch):
    """A Kaldi recipe's directory with a little of AN4, as the working directory."""
    made = KaldiProject(an4, tmp_path / "recipe")
    monkeypatch.chdir(made.directory)
    return made


@pytest.fixture
def kaldi(kaldi_env, tmp_path):
    """Runs a line of Kaldi's programs in `tmp_path`, and returns its output."""

    def run(line):
        command = ["bash", "-o", "pipefail", "-c", line]
        done = subprocess.run(command, cwd=tmp_path, env=kaldi_env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
