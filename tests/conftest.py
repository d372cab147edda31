import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from tests.needs import require

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def shared():
    """The folder with real speech (`corpora/`) and real Kaldi output (`kaldi-an4/`)."""
    path = Path(os.environ.get("KORCH_TEST_DATA", ROOT.parent / "shared")).resolve()
    require((path / "kaldi-an4").is_dir(), "needs the test data; set KORCH_TEST_DATA")
    return path


@pytest.fixture(scope="session")
def kaldi_env():
    """An environment with Kaldi's programs on its PATH."""
    folders = [os.environ["PATH"], *filter(None, [os.environ.get("KORCH_TEST_KALDI")])]
    path = os.pathsep.join(folders)
    require(shutil.which("copy-feats", path=path), "needs Kaldi's programs; set KORCH_TEST_KALDI")
    return {**os.environ, "PATH": path}
