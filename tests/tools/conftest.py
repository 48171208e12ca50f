import os

import pytest

from .support import ROOT


@pytest.fixture(autouse=True)
def importable_from_any_folder(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
