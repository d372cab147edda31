import itertools
import sys
import textwrap

import pytest

_NUMBERS = itertools.count()


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Writes a package into the working directory, under a name that this process has yet to import."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(source, folder=tmp_path, **others):
        package = folder / f"own{next(_NUMBERS)}"
        package.mkdir()
        header = "import random, numpy, torch\nfrom torch import nn\n"
        for name, text in {"net": header + textwrap.dedent(source), **others}.items():
            (package / f"{name}.py").write_text(text)
        return f"{package.name}.net:Net"

    return write
