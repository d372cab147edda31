import pytest

from tests.slots.processes import Launcher
from tests.slots.standin import StandIn


@pytest.fixture
def host(tmp_path):
    """Call it with the cards; it gives a Launcher whose processes see them, as `.gpus`."""
    launchers = []

    def make(cards=2, **options):
        gpus = StandIn(tmp_path, cards, **options)
        launchers.append(Launcher(tmp_path, gpus.environment(TOY_STATE=str(tmp_path))))
        launchers[-1].gpus = gpus
        return launchers[-1]

    yield make
    for launcher in launchers:
        launcher.close()
