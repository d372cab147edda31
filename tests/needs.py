import os

import pytest


def require(present, reason):
    """Skip a test that lacks something, except under `.ci/run`, which provides it all."""
    if not present:
        (pytest.fail if os.environ.get("KORCH_TEST_REQUIRE_ALL") else pytest.skip)(reason)
