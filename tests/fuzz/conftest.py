import gc

import pytest

from .tally import Tally


def pytest_configure(config):
    config.pluginmanager.register(Tally())


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Tracing makes much garbage, and each collection would otherwise go through all that the imports left."""
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(100_000)
    yield
    gc.set_threshold(*thresholds)
    gc.unfreeze()
