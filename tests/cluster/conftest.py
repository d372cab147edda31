import pytest

from tests.cluster.throwaway import throwaway


@pytest.fixture
def slurm(monkeypatch):
    with throwaway("slurm", monkeypatch) as cluster:
        yield cluster


@pytest.fixture
def gridengine(monkeypatch):
    with throwaway("gridengine", monkeypatch) as cluster:
        yield cluster


@pytest.fixture(params=["slurm", "gridengine"])
def cluster(request, monkeypatch):
    with throwaway(request.param, monkeypatch) as either:
        yield either
