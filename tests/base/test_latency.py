import os
from pathlib import Path

from orchestrator.base import latency


def test_a_remembered_miss_does_not_hide_a_file(tmp_path, monkeypatch):
    """As nfs(5) has it: a failed look-up stands until the directory in which it failed is opened."""
    wanted, real_open = tmp_path / "new/file", os.open
    wanted.parent.mkdir()
    wanted.touch()
    missed = {wanted.parent, wanted}

    def is_hidden(path):
        return not missed.isdisjoint([path, *path.parents])

    def open_directory(path, flags):
        if is_hidden(path):
            raise FileNotFoundError
        missed.difference_update([each for each in missed if each.parent == path])
        return real_open(path, flags)

    monkeypatch.setenv(latency.VARIABLE, "30")
    monkeypatch.setattr(Path, "exists", lambda path: not is_hidden(path))
    monkeypatch.setattr(os, "open", open_directory)
    assert not wanted.exists() and latency.appears(wanted)
