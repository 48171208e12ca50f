import pytest
import torch
import torch._inductor


@pytest.fixture
def eager_for_inductor(monkeypatch):
    """For tests of where thunderfx cuts a graph. Inductor takes many seconds over each piece on the CPU."""
    monkeypatch.setattr(torch._inductor, "compile", lambda piece, args: piece)
    torch._dynamo.reset()


@pytest.fixture
def fresh_dynamo():
    torch._dynamo.reset()
