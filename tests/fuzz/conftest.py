import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Tracing makes much garbage, and each collection would otherwise go through all that the imports left."""
    gc.freeze()
    yield
    gc.unfreeze()
