"""Composites that reach Thunder as symbols of ours, and those with several results."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.frontend.support import assert_matches_eager, fx, jit, randn, work
from thunder_fuser import why_unfused

pytestmark = pytest.mark.usefixtures("eager_for_inductor")


def backend(fn):
    return torch.compile(fn, backend="thunder_fuser", fullgraph=True)


@pytest.mark.parametrize("wrap", [jit, fx, backend])
def test_several_results_come_as_torchs_named_tuple(wrap, device):
    def fn(x):
        low, where = torch.min(input=x, dim=0, keepdim=True)
        with torch.no_grad():
            constant = x.max(-1).values
        recomputed = checkpoint(lambda x: x.sin().max(0).values * 2, x, use_reentrant=False)
        return x.max(1).values * constant, x.max(0).indices, low, where, recomputed, (x > 0).min(1), x.max(1)

    ties = torch.tensor([[1.0, 3, 3], [1, 0, 0]], device=device, requires_grad=True)
    compiled = assert_matches_eager(fn, ties, wrap=wrap)
    assert why_unfused(compiled) == []
    assert compiled(ties)[-1][1].tolist() == [1, 0]


def test_the_call_and_its_gradient_are_one_fusion_each(device):
    jitted = assert_matches_eager(lambda x: x.max(1).values, randn(device, 2, 5, 4))
    assert work(jitted) == work(jitted, backward=True) == ["fusion"]


def test_other_calls_are_left_to_thunder(device):
    x = randn(device, 3, 4)
    assert_matches_eager(lambda x: (x.max(), torch.min(x, x.cos()), x.sort().values, x.double().topk(2).indices), x)
    with pytest.raises(IndexError):
        jit(lambda x: x.max(2))(x)
    symbolic = jit(lambda x, dim: x.max(dim)[0], cache="symbolic values")
    torch.testing.assert_close(symbolic(x.detach(), 1), x.max(1)[0])
