import os

from orchestrator.base.memory_file import open_memory_file


def test_a_python_without_memfd_create_gets_the_same_kind_of_file(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(open_memory_file("label"), "w+b", buffering=0) as file:
        file.write(b"text")
        assert os.pread(file.fileno(), 9, 0) == b"text" and not os.get_inheritable(file.fileno())
        assert "memfd:label" in os.readlink(f"/proc/self/fd/{file.fileno()}")
