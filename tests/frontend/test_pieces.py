"""What passes between the pieces of a graph that thunderfx cuts, and what `why_unfused` says of them."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from thunder.dynamo import thunderfx
from torch.utils.checkpoint import checkpoint

from tests.frontend.support import assert_matches_eager, copies, fx, observe, randn
from thunder_fuser import fusions, why_unfused

pytestmark = pytest.mark.usefixtures("eager_for_inductor")
cut = torch.special.i0e  # Thunder has no decomposition for it.


def a_shape(x):
    h = x.sin()
    shape = h.shape
    return cut(h).reshape(shape[::-1]), h.new_ones(shape) * h


def a_size_and_strides(x):
    h = torch.cat([x, x]).sin()
    return h.as_strided(h.size(), h.stride()) * h.shape[0]


def a_tuple_of_tensors(x):
    halves = x.sin().split(2, 1)
    return cut(x) * torch.cat(halves[::-1], 1)


@pytest.mark.parametrize("fn", [a_shape, a_size_and_strides, a_tuple_of_tensors])
def test_only_tensors_and_numbers_cross_a_cut(fn, device):
    compiled = fx(fn)
    for rows in (3, 5):  # At the second size, dynamo makes it symbolic.
        args = [randn(device, rows, 4)]
        torch.testing.assert_close(observe(compiled, copies(args)), observe(fn, copies(args)))
    assert fusions(compiled)
    for info in compiled._backend.subgraph_infos:
        assert len(info.split_reasons) == 1
        for piece in info.original_split_graph_module.split_graph_module.children():
            given = [node.meta["example_value"] for node in piece.graph.find_nodes(op="placeholder")]
            assert all(isinstance(value, torch.Tensor | torch.SymInt) for value in given)


def reasons(fn, device):
    (compiled := fx(fn))(torch.ones(4, 4, device=device))
    return why_unfused(compiled)


def test_each_piece_is_named_with_its_op_and_line(device):
    def fn(x):
        h = cut(x).sin()
        return torch.kaiser_window(4, device=x.device) * h

    first, second = reasons(fn, device)
    line = fn.__code__.co_firstlineno + 1
    assert first.startswith(f"piece 0 of graph 0 went to Inductor: special_i0e at {__file__}:{line} (`h = cut(x).sin")
    assert second.startswith(f"piece 2 of graph 0 went to Inductor: kaiser_window at {__file__}:{line + 1} ")


def test_a_single_call_of_a_library_cuts_nothing(device):
    def fn(x):
        return torch.histc(x.detach().sin(), 4, -1, 1) * torch.linalg.matrix_exp(x.cos()).sum()

    compiled = assert_matches_eager(fn, randn(device, 3, 3), wrap=fx, rtol=1e-3, atol=1e-3)
    assert not any("Inductor" in reason for reason in why_unfused(compiled))


def test_a_checkpoint_is_named_with_the_op_inside_it_though_nothing_was_fused(device):
    def body(x):
        return cut(x.sin())

    (reason,) = reasons(lambda x: checkpoint(body, x, use_reentrant=False), device)
    assert "all of a checkpoint, since it holds special_i0e" in reason and "return cut(x.sin())" in reason


def test_there_is_a_reason_without_any_piece_of_thunders(device):
    assert "captured no graph" in reasons(lambda x: x, device)[0]
    (compiled := thunderfx(lambda x: cut(x), executors=[]))(torch.ones(4, device=device))
    assert why_unfused(compiled) == ["fuser_ex is not among the executors"]


def test_a_write_after_a_no_grad_block_stays_in_its_piece(device):
    def fn(x):
        with torch.no_grad():
            frozen = x * 2
        total = torch.zeros_like(x)
        total += x.sin()
        return total * frozen

    assert why_unfused(assert_matches_eager(fn, randn(device, 4), wrap=fx)) == []


def test_nll_loss_with_its_defaults_stays_in_the_graph(device):
    labels = torch.tensor([0, 3, 1], device=device)
    compiled = assert_matches_eager(lambda x, y: F.nll_loss(x.log_softmax(1), y), randn(device, 3, 4), labels, wrap=fx)
    assert why_unfused(compiled) == []


@pytest.mark.parametrize(
    "transform",
    [
        torch.vmap,
        torch.func.grad,
        pytest.param(lambda fn: lambda x: torch.func.jvp(fn, (x,), (x,))[1], marks=pytest.mark.slow),
    ],
    ids=["vmap", "grad", "jvp"],
)
def test_a_transform_is_one_piece_between_ours(transform, device):
    def fn(x):
        return transform(lambda row: row.sin().sum())(x.cos()).exp()

    compiled = assert_matches_eager(fn, randn(device, 3, 4, grad=False), wrap=fx)
    (reason,) = why_unfused(compiled)
    assert f"a transform of torch.func at {__file__}:" in reason and len(fusions(compiled)) == 2


def test_a_question_that_dynamo_has_answered_is_no_cut(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: SimpleNamespace(major=9, minor=0))

    def fn(x):
        h = x.sin()
        is_new = torch.cuda.get_device_capability(0) >= (8, 0) and torch._C._get_math_sdp_enabled()
        return h.cos() if is_new else h

    compiled = assert_matches_eager(fn, randn(device, 4), wrap=fx)
    assert len(fusions(compiled)) == 2 and not why_unfused(compiled)


def test_stochastic_depth_is_no_cut(device):
    def fn(x):
        return x.exp() * x.new_empty((x.shape[0], 1)).bernoulli_(0.5).div_(0.5)

    compiled = fx(fn)
    first, second = (compiled(torch.zeros(256, 2, device=device)) for _ in range(2))
    assert set(first.flatten().tolist()) == {0, 2} and first[:, 0].equal(first[:, 1]) and not first.equal(second)
    assert len(fusions(compiled)) == 1 and not compiled._backend.subgraph_infos[0].split_reasons
