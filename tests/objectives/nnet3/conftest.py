import pytest

from tests.needs import data_folder, require


@pytest.fixture(scope="session")
def chain_an4():
    """What Kaldi's chain pipeline wrote for AN4."""
    require(path := data_folder("kaldi-chain-an4"), "needs kaldi-chain-an4 in the test data")
    return path / "kaldi-chain-an4"


@pytest.fixture(scope="session")
def tdnn(chain_an4):
    return chain_an4 / "exp/chain/tdnn"
