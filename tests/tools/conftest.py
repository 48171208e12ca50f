import os

import pytest
import torch
import torch._inductor
from functorch.compile import aot_module, nop

from tests.backend.support import backend
from tests.frontend.support import fx, jit

from .support import ROOT


@pytest.fixture(autouse=True)
def importable_from_any_folder(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


@pytest.fixture(params=[jit, fx, backend])
def way(request, device, monkeypatch):
    """Each way in. On the CPU, where Inductor takes up to a minute over a piece, AOTAutograd alone stands in for it."""
    if device == "cpu":
        monkeypatch.setattr(torch._inductor, "compile", lambda piece, args: aot_module(piece, nop))
    torch._dynamo.reset()
    return request.param
