import os
import shutil
from pathlib import Path

import pytest


def require(present, reason):
    """Skip a test that lacks something, except under `.ci/run`, which provides it all."""
    if not present:
        (pytest.fail if os.environ.get("KORCH_TEST_REQUIRE_ALL") else pytest.skip)(reason)


def data_folder(having="kaldi-an4"):
    """The folder with real speech (`corpora/`) and real Kaldi output (`kaldi-an4/`), or None."""
    path = Path(os.environ.get("KORCH_TEST_DATA", Path(__file__).parents[2] / "shared")).resolve()
    return path if (path / having).is_dir() else None


def kaldi_path():
    """A PATH that has Kaldi's programs, or None. The last place to look is where `.ci/run` installs them."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    named = os.environ.get("KORCH_TEST_KALDI") or cache / "korch-ci/kaldi/bin"
    path = f"{os.environ['PATH']}{os.pathsep}{os.path.abspath(named)}"
    return path if shutil.which("copy-feats", path=path) else None
